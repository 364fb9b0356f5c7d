# What each profile gives any task. A task's own profiles, a config file and key=value words go on top, in that order.
# `each_model` lies under every model that a task names, and `each_policy` under the policies,
# which share out its GPUs, replicas and workers.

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
    learner: {micro_batch_tokens: 768}

# One GPU of 24 GB or more, shared by fractions. Each engine gets an explicit KV cache, as none has the card to itself.
gpu:
  epochs: 1
  staleness: 1
  batch: {prompts: 16}
  eval: {max_rows: 256}
  each_model:
    gpus: 0.3
    max_model_len: 8192
    gpu_memory_utilization: 0.45
    engine_kwargs: {kv_cache_memory_bytes: 2147483648, max_num_seqs: 128}
    learner: {gpus: 0.3}
  each_policy:
    path: Qwen/Qwen2.5-1.5B-Instruct
    lr: 2.0e-5
    lora: {rank: 16}
    sampling: {max_tokens: 512}
    gpu_memory_utilization: 0.2
    engine_kwargs: {kv_cache_memory_bytes: 1073741824}
    learner: {gradient_checkpointing: true, micro_batch_tokens: 4096}

# Eight GPUs of 80 GB: six for the policy, which leaves two for a judge.
paper:
  epochs: 1
  staleness: 1
  batch: {prompts: 64}
  rollout: {workers: 2, concurrency: 512}
  each_model: {gpus: 1, max_model_len: 8192, learner: {gpus: 1}}
  each_policy:
    path: Qwen/Qwen2.5-7B-Instruct
    replicas: 4
    learner: {workers: 2, zero: 3, offload: true, gradient_checkpointing: true, micro_batch_tokens: 16384}
