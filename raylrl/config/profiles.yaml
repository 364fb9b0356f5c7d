# What each profile gives any task. A task's own profiles, a config file and key=value words go on top, in that order.
# `each_model` lies under every model that a task names, and `each_policy` under the policies.
# Here `gpus: 1` only puts a role on GPUs. How many it gets, or what share of one, and its other sizes, come from the
# plan (raylrl/sizing), unless the task or the user sets them.

cpu:
  steps: 30
  eval: {every: 15, max_rows: 64}
  warmup: {lr: 1.0e-4}
  checkpoint: {every: 15}
  sync: {bucket_mb: 32}
  rollout: {concurrency: 64}
  each_model: {max_model_len: 4096}
  each_policy:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    lr: 2.0e-5
    sampling: {max_tokens: 64}
    # A group that does not fit one pack has its prompt computed again for each. This holds a few turns of a group.
    learner: {micro_batch_tokens: 2048}

# Models that fit one GPU of 24 GB together.
gpu:
  epochs: 1
  staleness: 1
  batch: {prompts: 16}
  eval: {max_rows: 256}
  each_model: {gpus: 1, max_model_len: 8192, learner: {gpus: 1}}
  each_policy:
    path: Qwen/Qwen2.5-1.5B-Instruct
    lr: 2.0e-5
    lora: {rank: 16}
    sampling: {max_tokens: 512}

# Models that fit eight GPUs of 80 GB, with all weights trained.
paper:
  epochs: 1
  staleness: 1
  batch: {prompts: 64}
  rollout: {workers: 2, concurrency: 512}
  each_model: {gpus: 1, max_model_len: 8192, learner: {gpus: 1}}
  each_policy:
    path: Qwen/Qwen2.5-7B-Instruct
