"""A trainer to compare raylrl with: the work of GRPO steps, done with transformers alone and with random advantages.

`Bench.run_peer` starts this script with one argument, a JSON object. That has the `model`, the `dtype`, a file of
`rows`, a file for the `result`, and the size of a step: `prompts`, `group_size` and `new_tokens`.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def sample(sampler, prompt_ids, options):
    """Returns each prompt with each of its replies, as [prompts * group size, prompt tokens + new tokens].

    prompt_ids: [prompts, prompt tokens]. All prompts are equally long, so none is padded.
    """
    repeated_ids = prompt_ids.repeat_interleave(options.group_size, dim=0)
    return sampler.generate(
        repeated_ids,
        attention_mask=torch.ones_like(repeated_ids),
        do_sample=True,
        top_k=0,
        pad_token_id=0,
        max_new_tokens=options.new_tokens,
        min_new_tokens=options.new_tokens,
    )


def learn(learner, optimizer, sequences, options):
    """Takes one step on what `sample` returned, with one group in each micro-batch."""
    for group in sequences.split(options.group_size):
        with torch.autocast("cpu", torch.bfloat16, enabled=options.dtype == "bfloat16"):
            # The logits at a position predict the next token, so those at the last position are of no use.
            logits = learner(input_ids=group, logits_to_keep=options.new_tokens + 1, use_cache=False).logits[:, :-1]
        reply_ids = group[:, -options.new_tokens :, None]  # [group size, new tokens, 1]
        logprobs = logits.float().log_softmax(-1).gather(-1, reply_ids).squeeze(-1)
        advantages = torch.randn(options.group_size, 1)
        (logprobs * advantages).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def main(options):
    conversations = [json.loads(line)["messages"] for line in Path(options.rows).read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    learner = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    sampler = learner
    if options.dtype != "float32":
        sampler = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    optimizer = torch.optim.AdamW(learner.parameters(), lr=1e-6, fused=True)

    steps = []
    for first_row in range(0, len(conversations), options.prompts):
        started_at = time.monotonic()
        batch = conversations[first_row : first_row + options.prompts]
        prompt_ids = tokenizer.apply_chat_template(batch, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        sequences = sample(sampler, prompt_ids, options)
        learn(learner, optimizer, sequences, options)
        if sampler is not learner:
            sampler.load_state_dict(learner.state_dict())
        steps.append({"time/step_s": time.monotonic() - started_at})
    Path(options.result).write_text(json.dumps(steps))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
