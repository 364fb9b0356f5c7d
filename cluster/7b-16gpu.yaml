# Learn2Ask with a 7B policy, on at most two nodes of eight 80 GB GPUs.
#   on-demand: the learner, 8
#   spot:      policy engines, 2 to 4; the judge, 2 to 4
task: learn2ask
profile: paper
models:
  policy:
    path: Qwen/Qwen2.5-7B-Instruct
    replicas: [2, 4]
    labels: {raylrl/capacity: spot}
    learner: {workers: 8, zero: 3, offload: false, labels: {raylrl/capacity: on-demand}}
  judge:
    path: Qwen/Qwen2.5-32B-Instruct
    tensor_parallel: 2
    replicas: [1, 2]
    labels: {raylrl/capacity: spot}
