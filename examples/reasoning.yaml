task: environment
environment: examples/reasoning.py:Puzzle
system_prompt: Answer with only a number.
steps: 10
batch: {prompts: 8, group_size: 6}
eval: {every: 10, max_rows: 64, samples: 2}
models:
  policy:
    sampling: {max_tokens: 12}
