# `all` lies under each profile.
all:
  data: {on_long_row: skip}
  batch: {group_size: 2, refills: 9}
  advantage: {std: population, eps: 0.0, min_std: 1.0e-8}
  loss: {aggregate: sequence_mean, dual_clip: null}
  models:
    judge: &judging {timeout_s: 600, sampling: {max_tokens: 1024}}
    # It takes the judge's place in evaluations, if that is an alias of the policy.
    frozen_judge: {<<: *judging, alias: policy@start}
  when:
    command=rows: {preference: unused}

cpu:
  preference: "It speaks of the sea: waves, tides, ships and sailors."
  steer_probability: 0.5
  steps: 30
  staleness: 1
  data: {train: ./chats.jsonl, eval_fraction: 0.18}
  batch: {prompts: 16, refills: 1}
  # The stand-in is blind to grammar, so a list of the right words would satisfy it. The KL term resists that.
  kl: {coef: 0.1}
  eval: {every: 50, max_rows: 48, samples: 8}
  models:
    policy:
      lr: 3.0e-3
      lr_schedule: linear
      betas: [0.6, 0.999]
      lora: {rank: 16, layers: 8}
      sampling: {max_tokens: 24, temperature: 0.8}
    encoder: {path: sentence-transformers/all-MiniLM-L6-v2}

gpu:
  steps: 200
  data: {train: "allenai/WildChat:train[:20000]", max_prompt_tokens: 2048}
  batch: {prompts: 32}
  models:
    policy: {path: Qwen/Qwen2.5-0.5B-Instruct, sampling: {max_tokens: 1024}}
    judge: {path: Qwen/Qwen2.5-3B-Instruct}

# A judgement needs room for the prompt, both replies and itself.
paper:
  steps: 1000
  staleness: 3
  data: {train: allenai/WildChat, eval_fraction: 0.001, max_prompt_tokens: 5462}
  batch: {prompts: 512}
  eval: {max_rows: 256}
  rollout: {concurrency: 2048}
  models:
    policy:
      path: &deep_hermes NousResearch/DeepHermes-3-Llama-3-8B-Preview
      lr: 1.0e-5
      max_model_len: 20480
      sampling: {max_tokens: 2730}
    judge: {path: *deep_hermes, max_model_len: 20480, sampling: {max_tokens: 8192}}
    frozen_judge: {sampling: {max_tokens: 8192}}
