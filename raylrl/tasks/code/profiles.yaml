all:
  sandbox: {timeout_s: 10}
  when:
    command=score: {repairs: 0}

cpu:
  steps: 10
  partial_credit: true
  data: {train: ./problems.jsonl, eval_fraction: 0.28}
  batch: {prompts: 4, group_size: 4}
  eval: {max_rows: 48}
  sandbox: {timeout_s: 3}
  models:
    policy:
      sampling: {max_tokens: 64, temperature: 0.7}

gpu:
  data: &mbpp
    train: hf://datasets/google-research-datasets/mbpp/full/train-00000-of-00001.parquet
    eval: hf://datasets/google-research-datasets/mbpp/full/validation-00000-of-00001.parquet
    on_bad_row: skip  # A few of its tests compare with no literal.
  epochs: 4
  batch: {group_size: 8}
  sandbox: {concurrency: 8}

# No one set-up is published, so this is ours.
paper:
  data: *mbpp
  epochs: 8
  batch: {group_size: 8}
  sandbox: {replicas: 4, concurrency: 8}
