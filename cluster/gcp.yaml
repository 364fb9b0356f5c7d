# For `ray up`: a head without GPUs, and up to 64 H100s that scale from zero.
# Replace the image, the bucket, the project, the boot image and the workers' service account. See README.md.
cluster_name: raylrl
auth_mode: token  # `ray up` copies your ~/.ray/auth_token to the nodes, and makes one if there is none.
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

docker:
  image: registry.example.com/raylrl:0.2.0
  container_name: raylrl
  run_options:
    - --ulimit nofile=65536:65536
    - --ulimit memlock=-1
    - --env RAYLRL_PROFILE=paper
    - --env RAYLRL_STORAGE=gs://my-bucket/raylrl
  worker_run_options: [--gpus all]

auth: {ssh_user: ubuntu}

# Ray adds no firewall rule. The project's network must admit SSH, and all traffic between the nodes.
provider:
  type: gcp
  project_id: my-project
  region: us-central1
  availability_zone: us-central1-a

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskType: zones/us-central1-a/diskTypes/pd-ssd
            diskSizeGb: 500
            # Ubuntu with Docker, NVIDIA's container toolkit and a driver for CUDA 13.
            sourceImage: projects/my-project/global/images/family/my-gpu-image
  on-demand:
    min_workers: 0
    max_workers: 4
    labels: {raylrl/capacity: on-demand}
    resources: &gpu_node {CPU: 208, GPU: 8, "accelerator_type:H100": 1}
    node_config:
      machineType: a3-highgpu-8g
      disks: *disk
      serviceAccounts: &account  # May read and write the bucket.
        - email: raylrl-worker@my-project.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]
      scheduling: {onHostMaintenance: TERMINATE}
  spot:
    min_workers: 0
    max_workers: 4
    labels: {raylrl/capacity: spot}
    resources: *gpu_node
    node_config:
      machineType: a3-highgpu-8g
      disks: *disk
      serviceAccounts: *account
      scheduling: {onHostMaintenance: TERMINATE, provisioningModel: SPOT, instanceTerminationAction: DELETE}

# The image has everything. Empty lists keep Ray's default commands from running.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=1 RAY_worker_maximum_startup_concurrency=8
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
