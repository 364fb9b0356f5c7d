"""The baseline: GRPO steps with transformers alone, on random prompts. Prints each step's seconds as a JSON list.

python benchmarks/plain_loop.py MODEL DTYPE STEPS PROMPTS GROUP_SIZE PROMPT_TOKENS NEW_TOKENS
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM

name, dtype = sys.argv[1], getattr(torch, sys.argv[2])
steps, prompts, group_size, prompt_tokens, new_tokens = map(int, sys.argv[3:])
learner = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
sampler = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
optimizer = torch.optim.AdamW(learner.parameters(), lr=1e-6, fused=True)
lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}

seconds = []
for _ in range(steps):
    started = time.monotonic()
    ids = torch.randint(10, 9000, (prompts, prompt_tokens)).repeat_interleave(group_size, 0)
    ids = sampler.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, pad_token_id=0, **lengths)
    for group in ids.split(group_size):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = learner(input_ids=group, logits_to_keep=new_tokens + 1, use_cache=False).logits[:, :-1]
        logprobs = logits.float().log_softmax(-1).gather(-1, group[:, prompt_tokens:, None])[..., 0]
        (logprobs * torch.randn(group_size, 1)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    sampler.load_state_dict(learner.state_dict())
    seconds.append(time.monotonic() - started)
print(json.dumps(seconds))
