# Three pods as one job, which goes on with two while one is replaced.
# NOT RUN ON A CLUSTER: only its variables have been tried.
# First: kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # Gives each pod a name, such as train-0.train.
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # One failure can end every pod, so count each pod's failures apart. It needs Kubernetes 1.29.
  backoffLimitPerIndex: 6
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore # It has saved, so its replacement is not a failure.
        onExitCodes: {operator: In, values: [75]}
      - action: Ignore # It was evicted or preempted.
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob # Starting again would not help.
        onExitCodes: {operator: In, values: [2, 126, 127]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: YOUR_IMAGE
          command: [ddplaunch, --max-restarts, "10", --shutdown-timeout, 4m, /app/train.so]
          env:
            - {name: PET_NNODES, value: "2:3"}
            - {name: PET_RDZV_ENDPOINT, value: "train-0.train,train-1.train,train-2.train"}
            - {name: PET_RDZV_ID, value: train}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: DDPLAUNCH_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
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
