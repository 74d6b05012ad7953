# Four pods with eight GPUs each, without an operator. Substitute your image and script, and add a checkpoint volume.
# After a failure, `kubectl describe pod` shows the diagnosis as the container's termination message.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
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
  completions: 4
  parallelism: 4
  # rankrun restarts the workers. But with cgroup v2, an OOM kill ends every process of the container, rankrun included.
  # Kubernetes must then replace the pod, while the other pods wait for it. The kubelet setting singleProcessOOMKill
  # limits the kill to one process, so that rankrun can diagnose it.
  backoffLimit: 12  # 4 pods x --max-restarts
  podFailurePolicy:
    rules:
      - action: Ignore  # a preemption or a node drain does not count toward backoffLimit
        onPodConditions:
          - type: DisruptionTarget
      - action: FailJob  # unless it got SIGKILL or SIGTERM, rankrun exits only when the job cannot continue
        onExitCodes: {containerName: trainer, operator: NotIn, values: [137, 143]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 45  # longer than --shutdown-timeout
      containers:
        - name: trainer
          image: registry.example.com/trainer:latest
          command: [rankrun, --nproc-per-node=gpu, --max-restarts=3, train.py]
          env:
            - {name: PET_NNODES, value: "4"}
            - {name: PET_MASTER_ADDR, value: train-0.train}
            - {name: PET_MASTER_PORT, value: "29500"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory  # the default 64 MB is too small for DataLoader workers and NCCL
          emptyDir: {medium: Memory}
