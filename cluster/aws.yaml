# For `ray up`: a head without GPUs, and up to 64 H100s that scale from zero.
# Replace the image, the bucket, the AMI and the workers' instance profile. See README.md.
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
    - --env RAYLRL_STORAGE=s3://my-bucket/raylrl
  worker_run_options: [--gpus all]

auth: {ssh_user: ubuntu}

# Ray's own security group admits SSH from outside, and nothing else.
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # One zone, as weights and gradients cross between nodes.
  cache_stopped_nodes: false

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &ami ami-00000000000000000  # Ubuntu with Docker, NVIDIA's container toolkit and a driver for CUDA 13.
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeType: gp3, VolumeSize: 500, Throughput: 750}}
  on-demand:
    min_workers: 0
    max_workers: 4
    labels: {raylrl/capacity: on-demand}
    resources: &gpu_node {CPU: 192, GPU: 8, "accelerator_type:H100": 1}
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
      IamInstanceProfile: &profile {Name: raylrl-worker}  # May read and write the bucket.
  spot:
    min_workers: 0
    max_workers: 4
    labels: {raylrl/capacity: spot}
    resources: *gpu_node
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile
      InstanceMarketOptions: {MarketType: spot}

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
