# raylrl run config=examples/distill.yaml
task: prompts
algo: distill
steps: 12
system_prompt: Answer with only a number.
data: {train: examples/sums.jsonl, eval_fraction: 0.2}
batch: {prompts: 8, group_size: 2}
eval: {every: 12}
models:
  teacher: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
  policy:
    lr: 3.0e-5
    lr_schedule: linear
    sampling: {max_tokens: 8}
