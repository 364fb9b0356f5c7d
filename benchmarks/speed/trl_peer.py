"""A peer: TRL's GRPOTrainer. Its one argument is a JSON object, from `Bench.peer`.

With an `lr`, it learns examples/brevity.py's reward. Otherwise replies have a fixed length and random rewards.
Its weights are in the dtype of the arithmetic, which in bf16 spares it the fp32 master copy that raylrl keeps.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

asked = SimpleNamespace(**{"lr": None, "turns": 1, "result_ids": []} | json.loads(sys.argv[1]))
rows = [{"prompt": json.loads(line)["messages"]} for line in Path(asked.rows).read_text().splitlines()]
steps = []


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *arguments, **others):
        self.read_at = time.monotonic()

    def on_step_end(self, *arguments, **others):
        steps[-1]["time/step_s"] = time.monotonic() - self.read_at
        self.read_at += steps[-1]["time/step_s"]


def take_turns(prompts, trainer):
    """What TRL's own tool loop does, less the parsing of calls: one batch for each turn, over all tokens so far."""
    prompt_ids = trainer._tokenize_prompts(prompts)[0]
    completions, mask = [[] for _ in prompts], []
    for turn in range(asked.turns):
        result = asked.result_ids if turn else []
        so_far = [prompt + completion + result for prompt, completion in zip(prompt_ids, completions, strict=True)]
        sampled = trainer._generate_single_turn(so_far, None, {}, 1 if turn else asked.group_size)[0]
        completions = [completion + result + new for completion, new in zip(completions, sampled, strict=True)]
        mask += [0] * len(result) + [1] * asked.new_tokens
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": completions,
        "logprobs": None,
        "env_mask": [mask] * len(prompts),
    }


def reward(completions, completion_ids, **columns):
    tokens = asked.turns * asked.new_tokens + (asked.turns - 1) * len(asked.result_ids)
    assert asked.lr or {len(it) for it in completion_ids} == {tokens}
    rewards = [-len(it[0]["content"]) / 100 if asked.lr else random.random() for it in completions]
    steps.append({"policy/reward": fmean(rewards)})
    return rewards


work = {"num_generations": asked.group_size, "max_completion_length": asked.new_tokens, "beta": 0.0}
work |= {"per_device_train_batch_size": asked.group_size, "gradient_accumulation_steps": asked.prompts}
if asked.lr:
    work |= {"learning_rate": asked.lr, "lr_scheduler_type": "constant", "seed": asked.seed}
else:
    work |= {"generation_kwargs": {"min_new_tokens": asked.new_tokens}}
speed = {
    "bf16": asked.dtype == "bfloat16",
    "model_init_kwargs": {"dtype": asked.dtype},
    "gradient_checkpointing": False,
}
quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(folder, use_cpu=True, max_steps=len(rows) // asked.prompts, **work, **speed, **quiet)
    hooks = {"callbacks": [Stopwatch()], "rollout_func": take_turns if asked.turns > 1 else None}
    GRPOTrainer(asked.model, reward, config, Dataset.from_list(rows), **hooks).train()
Path(asked.result).write_text(json.dumps(steps))
