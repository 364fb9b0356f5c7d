cpu:
  steps: 10
  data: {train: ./problems.jsonl, eval_fraction: 0.32}
  # Step by step, a model this small is almost never right, and so would have nothing to learn from.
  prompts: {instruction: ./short_instruction.txt}
  batch: {prompts: 6, group_size: 8}
  eval: {max_rows: 48, samples: 4}
  models:
    policy:
      lr: 2.0e-3
      lr_schedule: linear
      betas: [0.6, 0.999]
      lora: {rank: 16, layers: 8}
      sampling: {max_tokens: 24, temperature: 0.8}

gpu:
  data: &gsm8k
    train: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
    eval: hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet
  batch: {group_size: 8}
  eval: &whole_test_set {max_rows: null, sampling: {temperature: 0.0}}

# There is no one published set-up. This is a common one.
paper:
  epochs: 2
  data: *gsm8k
  batch: {prompts: 128, group_size: 8}
  eval: {<<: *whole_test_set, every: 20}
  models:
    policy:
      sampling: {max_tokens: 1024}
