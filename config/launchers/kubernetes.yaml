# A torchrun job of two pods, each with a daemon in a sidecar. It needs Kubernetes 1.29 or later.
# Set the image, which has ringfeed and torch, and the claim, which has train.py, job.toml and data/.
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
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # The trainer's time to save a checkpoint. The sidecar is stopped only after it.
      terminationGracePeriodSeconds: 120
      # A daemon serves only its own user, so both containers are the same one.
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
      volumes:
        - { name: socket, emptyDir: {} }
        - { name: cache, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory } }
        - { name: work, persistentVolumeClaim: { claimName: training } }
      initContainers:
        - name: ringfeed
          # This makes it a sidecar: it starts first, is restarted if it dies, and ends with the job.
          restartPolicy: Always
          image: &image registry.example.com/trainer:1.0
          command: [ringfeed, serve]
          env:
            - &socket { name: RINGFEED_SOCKET, value: /run/ringfeed/socket }
            - { name: XDG_CACHE_HOME, value: /cache }
          # The daemon's workers open the data, so it has the same path in both containers.
          volumeMounts:
            - { name: socket, mountPath: /run/ringfeed }
            - { name: cache, mountPath: /cache }
            - { name: work, mountPath: /work, readOnly: true }
          startupProbe:
            exec:
              command: [ringfeed, status]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          # The workers and the budget follow these. The rings count against this container.
          resources:
            limits: { cpu: "32", memory: 32Gi }
      containers:
        - name: trainer
          image: *image
          workingDir: /work
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --nproc-per-node=gpu
            - --master-addr=train-0.train
            - train.py
            - job.toml
          env:
            - *socket
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          volumeMounts:
            - { name: socket, mountPath: /run/ringfeed }
            - { name: work, mountPath: /work, readOnly: true }
            # This is for NCCL. The rings are not in /dev/shm.
            - { name: shm, mountPath: /dev/shm }
          resources:
            limits: { nvidia.com/gpu: 8 }
