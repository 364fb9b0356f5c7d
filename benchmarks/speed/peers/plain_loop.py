"""A peer: GRPO steps with transformers alone. Its one argument is a JSON object, from `Bench.peer`."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

asked = SimpleNamespace(**json.loads(sys.argv[1]))
rows = [json.loads(line)["messages"] for line in Path(asked.rows).read_text().splitlines()]
dtype, group_size, new_tokens = getattr(torch, asked.dtype), asked.group_size, asked.new_tokens
encode = AutoTokenizer.from_pretrained(asked.model).apply_chat_template
learner = AutoModelForCausalLM.from_pretrained(asked.model, dtype=torch.float32)
sampler = learner if dtype == torch.float32 else AutoModelForCausalLM.from_pretrained(asked.model, dtype=dtype)
optimizer = torch.optim.AdamW(learner.parameters(), lr=1e-6, fused=True)
lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}

steps = []
for first in range(0, len(rows), asked.prompts):
    started = time.monotonic()
    ids = encode(rows[first : first + asked.prompts], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = ids.repeat_interleave(group_size, 0)
    ids = sampler.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, pad_token_id=0, **lengths)
    for group in ids.split(group_size):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = learner(input_ids=group, logits_to_keep=new_tokens + 1, use_cache=False).logits[:, :-1]
        logprobs = logits.float().log_softmax(-1).gather(-1, group[:, -new_tokens:, None])[..., 0]
        (logprobs * torch.randn(group_size, 1)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if sampler is not learner:
        sampler.load_state_dict(learner.state_dict())
    steps.append({"time/step_s": time.monotonic() - started})
Path(asked.result).write_text(json.dumps(steps))
