# A standing cluster for KubeRay 1.6 or later: a head without GPUs, and up to 64 H100s that scale from zero.
# Replace the image and the bucket. See ../README.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raylrl
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}  # The operator makes the token, and keeps it in a Secret.
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    enableIngress: false
    rayStartParams: {num-cpus: "0", metrics-export-port: "8080"}
    template:
      spec:
        containers:
          - name: ray-head
            image: &image registry.example.com/raylrl:0.2.0
            resources:
              requests: {cpu: "8", memory: 32Gi}
              limits: {memory: 32Gi}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: metrics, containerPort: 8080}
            env:
              - {name: RAYLRL_PROFILE, value: paper}
              - {name: RAY_worker_maximum_startup_concurrency, value: "8"}  # The default follows its CPUs.
              - {name: RAYLRL_STORAGE, value: "s3://my-bucket/raylrl"}
              # With these two, the driver reads which nodes the autoscaler can add.
              - name: RAY_CLUSTER_NAME
                valueFrom: {fieldRef: {fieldPath: "metadata.labels['ray.io/cluster']"}}
              - name: RAY_CLUSTER_NAMESPACE
                valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            envFrom:  # On the head alone: the driver passes each key to the actors that need it.
              - secretRef: {name: raylrl-keys, optional: true}
            volumeMounts: &mounts
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - {name: shm, emptyDir: {medium: Memory}}
  # The autoscaler reads a group's own `labels` and `resources`, so it knows them while the group has no pod.
  workerGroupSpecs:
    - groupName: on-demand
      minReplicas: 0
      maxReplicas: 4
      labels: {raylrl/capacity: on-demand}
      resources: {"accelerator_type:H100": "1"}
      rayStartParams: {metrics-export-port: "8080"}
      template:
        spec:
          nodeSelector: {raylrl/capacity: on-demand}
          tolerations: &tolerations
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers: &worker
            - name: ray-worker
              image: *image
              resources:
                limits: {cpu: "88", memory: 900Gi, nvidia.com/gpu: "8"}
              ports:
                - {name: metrics, containerPort: 8080}
              volumeMounts: *mounts
          volumes: *volumes
    - groupName: spot
      minReplicas: 0
      maxReplicas: 4
      labels: {raylrl/capacity: spot}
      resources: {"accelerator_type:H100": "1"}
      rayStartParams: {metrics-export-port: "8080"}
      template:
        spec:
          nodeSelector: {raylrl/capacity: spot}
          tolerations: *tolerations
          containers: *worker
          volumes: *volumes
