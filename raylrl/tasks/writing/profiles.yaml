# What both writing tasks share. tldr.yaml and arxiv.yaml go on top.
all:
  algo: magrpo
  batch: {group_size: 4}
  models:
    agent_0: &agent
      chat_template_kwargs: {enable_thinking: false}
      weight_decay: 0.01
      max_grad_norm: 0
      sampling: &sampling {max_tokens: 256, temperature: 0.7, top_p: 0.9}
    agent_1: *agent
    untrained_0: {chat_template_kwargs: {enable_thinking: false}, sampling: *sampling}
    untrained_1: {alias: untrained_0, chat_template_kwargs: {enable_thinking: false}, sampling: *sampling}
    single: {chat_template_kwargs: {enable_thinking: false}, sampling: {<<: *sampling, max_tokens: 512}}
  when:
    command=eval:
      baselines: [single, parallel, sequential, discussion]

cpu:
  steps: 10
  batch: {prompts: 4}
  data: {eval_fraction: 0.32}
  eval: {max_rows: 48}
  models:
    agent_0: &small_agent
      lr: 2.0e-3
      lr_schedule: linear
      betas: [0.6, 0.999]
      lora: {rank: 16, layers: 8}
      sampling: &short {max_tokens: 48}
    agent_1: *small_agent
    untrained_0: {path: HuggingFaceTB/SmolLM2-135M-Instruct, sampling: *short}
    untrained_1: {sampling: *short}
    single: {alias: untrained_0, sampling: {max_tokens: 96}}

gpu:
  batch: {prompts: 8}
  eval: {every: 20, max_rows: 64}
  models:
    agent_0: &adapted_agent {path: Qwen/Qwen3-0.6B, max_model_len: 4096}
    agent_1: *adapted_agent
    untrained_0: {path: Qwen/Qwen3-0.6B, max_model_len: 4096}
    single: {alias: untrained_0}

paper:
  epochs: 2
  staleness: 0
  batch: {prompts: 1}
  eval: {every: 20, max_rows: 4}
  models:
    agent_0: &published_agent
      path: Qwen/Qwen3-1.7B
      lr: 5.0e-6
    agent_1: *published_agent
    untrained_0: {path: Qwen/Qwen3-1.7B}
    single: {path: Qwen/Qwen3-4B}
  when:
    command=eval:
      eval: {max_rows: null}
