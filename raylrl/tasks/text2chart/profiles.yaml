# `all` lies under each profile.
all:
  algo: ppo
  data: {train: ./charts.jsonl}
  batch: {prompts: 8, group_size: 4}
  warmup: {rows: 16, max_tokens: 2048, lr: 5.0e-4, max_grad_norm: 0.3, lora_dropout: 0.1, separate: true}
  eval:
    before_warmup: true
    sampling: {temperature: 0.1, top_k: 10, top_p: 0.95}
  models:
    coder: {lora: {rank: 16, targets: &attention [q_proj, k_proj, v_proj, o_proj]}, max_grad_norm: 0}
    describer: {lora: {rank: 32, targets: *attention}, max_grad_norm: 0}
    reward: {path: facebook/opt-350m, lr: 1.0e-5, lr_schedule: linear}
    encoder: {path: distilbert/distilbert-base-uncased}
  when:
    algo=ppo:
      batch: {group_size: 1}
      # Upstream's micro-batch is one reply, so its mean over tokens weighs every reply alike.
      loss: {aggregate: sequence_mean}
      kl: {coef: 0.2, target: 6}

cpu:
  steps: 13
  staleness: 1  # The describer waits for the coder, and would leave a core idle.
  batch: {prompts: 4}
  data: {eval_fraction: 0.16}
  warmup: {steps: 8, rows: 6, lr: 3.0e-3, lr_schedule: linear, max_grad_norm: 1}
  reward_model: {max_rows: 48, pairs: 8, epochs: 2}
  # A reward model this small tells the coder little, so it learns from whether its program draws.
  reward: {execution: 1.0}
  sandbox: {timeout_s: 10}
  eval:
    samples: 4  # Whether a program draws is a coin toss, whose noise would hide the gain.
    max_rows: 48
    sampling: {temperature: 1.0, top_k: 0, top_p: 1.0}
  models:
    coder: &small
      lr: 1.5e-3
      lr_schedule: linear
      betas: [0.6, 0.999]
      lora: {rank: 16, layers: 8, targets: null}
      sampling: {max_tokens: 48}
    describer: {<<: *small, lr: 2.5e-3, sampling: {max_tokens: 28}}
    reward: {path: sentence-transformers/all-MiniLM-L6-v2, lr: 1.0e-4}
  when:
    algo=ppo:
      batch: {prompts: 16, passes: 1}
      kl: {coef: 0.0}
      ppo: {lam: 1.0, value_lr_factor: 0.1}

gpu:
  steps: 63
  warmup: {epochs: 1}
  reward_model: {max_rows: 1024}
  sandbox: {concurrency: 4}
  models:
    coder: &medium
      path: Qwen/Qwen2.5-Coder-0.5B-Instruct
      lr: 1.41e-5
      max_model_len: 4096
      sampling: {max_tokens: 1024}
    describer: *medium
    reward: {path: facebook/opt-125m}

paper:
  steps: 63
  staleness: 0
  loss: {importance_cap: null}
  warmup: {epochs: 5}
  reward: {execution: 0}
  sandbox: {concurrency: 16}
  models:
    coder: &published
      path: meta-llama/Meta-Llama-3-8B-Instruct
      lr: 1.41e-5
      max_model_len: 4096
      sampling: {max_tokens: 1024}
    describer: *published
