# Two pods under Kubeflow Trainer v2. NOT RUN ON A CLUSTER: only its variables have been tried.
# Its torch policy sets PET_NNODES, PET_NODE_RANK, PET_NPROC_PER_NODE, PET_MASTER_ADDR and
# PET_MASTER_PORT, which ddplaunch reads as torchrun does. A failed rank restarts from memory. A failed pod
# starts all pods again, from the disk.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: ddplaunch
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 6 # Each one starts all pods again.
        rules:
          - name: permanentFailure # The exit codes below.
            action: FailJobSet
            onJobFailureReasons: [PodFailurePolicy]
      replicatedJobs:
        - name: node # The Trainer looks for this name, and for the label.
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              podFailurePolicy:
                rules:
                  - action: Ignore # It has saved, so its replacement is not a failure.
                    onExitCodes: {operator: In, values: [75]}
                  - action: FailJob # Starting again would not help.
                    onExitCodes: {operator: In, values: [2, 126, 127]}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 300
                  containers:
                    - name: node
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
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {kind: TrainingRuntime, name: ddplaunch}
  trainer:
    image: YOUR_IMAGE
    command: [ddplaunch, --max-restarts, "10", --rdzv-id, train, --shutdown-timeout, 4m, /app/train.so]
    numNodes: 2
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
        # Without an RDMA device, NCCL uses TCP. kubectl describe node shows its name there.
        rdma/YOUR_DEVICE: 1
