# Learn2Ask with a 32B policy, on at most eight nodes of eight 80 GB GPUs.
#   on-demand: the learner, 32
#   spot:      policy engines, 4 to 16; the judge, 4 to 16
task: learn2ask
profile: paper
rollout: {workers: 4}
models:
  policy:
    path: Qwen/Qwen2.5-32B-Instruct
    tensor_parallel: 2
    replicas: [2, 8]
    labels: {raylrl/capacity: spot}
    learner: {workers: 32, zero: 3, offload: false, labels: {raylrl/capacity: on-demand}}
  judge:
    path: Qwen/Qwen2.5-32B-Instruct
    tensor_parallel: 2
    replicas: [2, 8]
    labels: {raylrl/capacity: spot}
