task: brevity.py
profile: cpu
output: run
seed: 0
steps: 2
epochs: null
algo: ppo
staleness: 0
on_judge_failure: exclude
deterministic: false
judge_outage_s: 1800.0
judge_outage_steps: 5
verdicts: run/verdicts
replies: null
data:
  train: rows.jsonl
  eval: null
  eval_fraction: 0.3
  on_bad_row: error
  on_long_row: null
  max_prompt_tokens: null
batch:
  prompts: 2
  group_size: 2
  passes: 4
  minibatches: 1
  refills: 0
  max_empty_steps: 5
advantage:
  baseline: mean
  std: sample
  eps: 1.0e-06
  min_std: 0.0
overlong:
  share: 0.0
  penalty: 1.0
loss:
  aggregate: token_mean
  objective: clipped
  ratio: token
  clip: 0.2
  clip_high: null
  dual_clip: null
  importance_cap: 2.0
  mask_truncated: false
  entropy_coef: 0.0
kl:
  coef: 0.1
  estimator: k1
  in_reward: true
  target: null
  horizon: 10000
ppo:
  gamma: 1.0
  lam: 0.95
  value_coef: 0.1
  value_clip: 0.2
  value_lr_factor: 1.0
  max_ratio: 10.0
warmup:
  steps: 0
  epochs: 0.0
  rows: 16
  max_tokens: null
  lr: 0.0001
  lr_schedule: constant
  max_grad_norm: null
  lora_dropout: 0.0
  separate: false
reward_model:
  max_rows: null
  pairs: 16
  epochs: 1.0
sandbox:
  cpus: null
  accelerator: null
  labels: {}
  replicas: 1
  concurrency: 2
  timeout_s: 30.0
  memory_mb: 1024
  output_kb: 256
  files_mb: 32.0
  processes: 16
  unconfined: false
eval:
  every: 15
  samples: 1
  max_rows: 64
  before_warmup: false
  sampling:
    max_tokens: null
    min_tokens: null
    temperature: null
    top_p: null
    top_k: null
    repetition_penalty: null
sync:
  every: 1
  bucket_mb: 32.0
  max_gap: null
checkpoint:
  every: 15
  keep: 2
recovery:
  retries: 3
  node_retries: 20
  max_set_aside: 0.1
guards:
  warn_steps: 5
  stop_steps: 25
  max_logprob_gap: 0.2
  min_entropy_share: 0.02
budget:
  hours: null
  gpu_hours: null
  judge_tokens: null
rollout:
  cpus: null
  accelerator: null
  labels: {}
  workers: 1
  concurrency: 64
cluster:
  wait_for_nodes: false
  grow_after_s: 30.0
  shrink_after_s: 120.0
timeouts:
  start_s: 1800.0
  episode_s: 3600.0
  prepare_s: 86400.0
  step_s: 3600.0
  sync_s: 600.0
  health_s: 300.0
  stall_s: 600.0
  storage_s: 1800.0
models:
  policy:
    cpus: null
    accelerator: null
    labels: {}
    replicas: 1
    path: model
    adapter: null
    merge_folder: null
    url: null
    alias: null
    sampling:
      max_tokens: 4
      min_tokens: 0
      temperature: 1.0
      top_p: 1.0
      top_k: 0
      repetition_penalty: 1.0
    chat_template: null
    chat_template_kwargs: {}
    attempts: 3
    engine: null
    gpus: 0.0
    cpu_share: 1.0
    tensor_parallel: 1
    dtype: float32
    max_model_len: 4096
    gpu_memory_utilization: 0.85
    engine_kwargs: {}
    api_key_env: null
    concurrency: 32
    requests_per_minute: null
    tokens_per_minute: null
    structured_output: auto
    timeout_s: 120.0
    retries: 5
    extra_body: {}
    warmup: null
    lr: 0.01
    lr_schedule: constant
    lr_ramp_steps: 0
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.0
    max_grad_norm: 1.0
    lora:
      rank: 0
      alpha: null
      targets: null
      layers: null
    learner:
      cpus: null
      accelerator: null
      labels: {}
      workers: 2
      gpus: 0.0
      zero: 2
      offload: false
      gradient_checkpointing: false
      micro_batch_tokens: 768
      deepspeed: {}
  judge:
    cpus: null
    accelerator: null
    labels: {}
    replicas: 1
    path: null
    adapter: null
    merge_folder: null
    url: null
    alias: null
    sampling:
      max_tokens: 1024
      min_tokens: 0
      temperature: 1.0
      top_p: 1.0
      top_k: 0
      repetition_penalty: 1.0
    chat_template: null
    chat_template_kwargs: {}
    attempts: 3
    engine: null
    gpus: 0.0
    cpu_share: 1.0
    tensor_parallel: 1
    dtype: auto
    max_model_len: 4096
    gpu_memory_utilization: 0.85
    engine_kwargs: {}
    api_key_env: null
    concurrency: 32
    requests_per_minute: null
    tokens_per_minute: null
    structured_output: auto
    timeout_s: 120.0
    retries: 5
    extra_body: {}
    warmup: null
    lr: 1.0e-06
    lr_schedule: constant
    lr_ramp_steps: 0
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.0
    max_grad_norm: 1.0
    lora:
      rank: 0
      alpha: null
      targets: null
      layers: null
    learner:
      cpus: null
      accelerator: null
      labels: {}
      workers: 1
      gpus: 0.0
      zero: 0
      offload: false
      gradient_checkpointing: false
      micro_batch_tokens: 8192
      deepspeed: {}
prompts: {}
