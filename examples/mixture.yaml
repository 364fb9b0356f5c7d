# raylrl run config=examples/mixture.yaml
task: prompts
reward: examples/rewards.py:correct
steps: 8
data:
  train:
    sums: {path: examples/small_sums.jsonl, weight: 3}
    chat: {path: examples/questions.jsonl, weight: 1, reward: "examples/rewards.py:brief"}
  eval:
    large: {path: examples/sums.jsonl, max_rows: 16}
eval: {samples: 4}
checkpoint: {best_by: eval/large/pass@4}
