# `all` lies under each profile.
all:
  data: {train: ./consultations.jsonl}
  batch: {group_size: 5}
  kl: {coef: 0.001, estimator: k2}
  eval:
    samples: 3
    sampling: {temperature: 1.0, top_p: 0.95, repetition_penalty: 1.2}
  extraction:
    sampling: {temperature: 0.7, top_p: 0.9, repetition_penalty: 1.1, max_tokens: 512}
  models:
    judge:
      sampling: {temperature: 0.7, max_tokens: 1024}

cpu:
  steps: 9
  warmup: {steps: 8, rows: 3, lr_schedule: linear}
  kl: {coef: 0.0}
  advantage: {std: none}
  data: {eval_fraction: 0.15}
  eval:
    samples: 1
    max_rows: 48
    sampling: {repetition_penalty: 1.0}
  models:
    policy:
      lr: 2.5e-5
      lr_schedule: linear
      betas: [0.6, 0.999]
      sampling: {max_tokens: 16}
    encoder: {path: sentence-transformers/all-MiniLM-L6-v2}

gpu:
  steps: 200
  data: &real_med_conv
    train: hf://datasets/datajuicer/RealMedConv/train_origin.jsonl
    eval: hf://datasets/datajuicer/RealMedConv/test_origin.jsonl
  warmup: {steps: 8, lr: 1.0e-4}
  models:
    policy:
      max_model_len: 3072
      sampling: {max_tokens: 128}
    judge: {path: Qwen/Qwen3-4B-Instruct-2507, max_model_len: 4096, chat_template_kwargs: {enable_thinking: false}}

paper:
  epochs: 4
  data: *real_med_conv
  batch: {prompts: 64}
  sync: {every: 10}
  eval:
    every: 90
    sampling: {max_tokens: 512}
  models:
    policy:
      path: Qwen/Qwen2.5-7B-Instruct
      lr: 5.0e-7
      sampling: {temperature: 1.0, max_tokens: 1024}
    judge: {path: Qwen/Qwen2.5-32B-Instruct}
