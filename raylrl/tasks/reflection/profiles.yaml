# `all` lies under each profile.
all:
  data: {train: ./reflections.jsonl, on_long_row: skip, max_prompt_tokens: 2048}
  problems: ./problems.jsonl
  batch: {prompts: 8, group_size: 4}
  advantage: {eps: 1.0e-4}
  loss: {dual_clip: null}
  models:
    policy: {lr_schedule: linear}
    judge: {concurrency: 20, sampling: {temperature: 0.0, max_tokens: 2048}}
    teacher: {sampling: {max_tokens: 2048}}
    user: {sampling: {max_tokens: 1024}}
    agent: {sampling: {max_tokens: 2048}}
  when:
    command=eval:
      benchmark: true
      data: {eval: ./users.jsonl}

cpu:
  steps: 18
  max_rounds: 3
  max_field_characters: 80
  data: {eval_fraction: 0.2}
  batch: {prompts: 8}
  advantage: {std: none}
  warmup: {steps: 22, rows: 6, lr: 3.0e-3}
  eval: {every: 50, max_rows: 48}
  models:
    policy:
      lr: 1.0e-3
      betas: [0.6, 0.999]
      lora: {rank: 16, layers: 8}
      sampling: {max_tokens: 48}
    judge: {sampling: {max_tokens: 1024}}
    teacher: {sampling: {max_tokens: 512}}
    user: {sampling: {max_tokens: 768}}
    agent: {sampling: {max_tokens: 256}}
    stand_in: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
    encoder: {path: sentence-transformers/all-MiniLM-L6-v2}

gpu:
  steps: 200
  warmup: {epochs: 1, lr: 1.0e-4}
  models:
    policy: {path: Qwen/Qwen2.5-0.5B-Instruct, max_model_len: 4096, sampling: {max_tokens: 1024}}
    judge: {path: Qwen/Qwen3-4B-Instruct-2507, max_model_len: 26624, chat_template_kwargs: {enable_thinking: false}}
  when:
    command=eval:  # The policy plays whole conversations, and no learner needs room for them.
      models: {policy: {max_model_len: 32768}}

# The SFT recipe is our own.
paper:
  steps: 2000
  staleness: 0
  warmup: {epochs: 1, lr: 1.0e-5, lr_schedule: linear}
  models:
    policy:
      path: meta-llama/Llama-3.1-8B-Instruct
      lr: 5.0e-6
      max_model_len: 32768
      sampling: {max_tokens: 1024}
    judge: {path: meta-llama/Llama-3.3-70B-Instruct, max_model_len: 32768}
