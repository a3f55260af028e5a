# Three pods under Kubeflow's older training operator, v1. For Trainer v2, see kubeflow-trainjob.yaml.
# NOT RUN ON A CLUSTER: only its variables have been tried.
# The operator sets PET_NNODES, PET_NODE_RANK, PET_NPROC_PER_NODE, PET_MASTER_ADDR and PET_MASTER_PORT,
# which ddplaunch reads as torchrun does. The RANK and WORLD_SIZE that it also sets are replaced.
# With the range in --nnodes, the job goes on with two pods while one is replaced.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: auto
  runPolicy:
    backoffLimit: 12 # The restarts of all pods together. With no limit, an error repeats for ever.
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          terminationGracePeriodSeconds: 300
          containers:
            - name: pytorch # The operator looks for this name.
              image: YOUR_IMAGE
              command: [ddplaunch, --nnodes, "2:3", --max-restarts, "10", --rdzv-id, train,
                        --shutdown-timeout, 4m, /app/train.so]
              resources:
                limits:
                  nvidia.com/gpu: 8
                  # Without an RDMA device, NCCL uses TCP. kubectl describe node shows its name there.
                  rdma/YOUR_DEVICE: 1
              securityContext:
                capabilities: {add: [IPC_LOCK]} # RDMA pins memory.
              volumeMounts:
                - {name: runs, mountPath: /runs}
                - {name: shm, mountPath: /dev/shm} # For NCCL.
          volumes:
            - name: runs # For checkpoints. It must be ReadWriteMany.
              persistentVolumeClaim: {claimName: runs}
            - name: shm
              emptyDir: {medium: Memory}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
