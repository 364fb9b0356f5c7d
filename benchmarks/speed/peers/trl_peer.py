"""A peer: TRL's GRPOTrainer. Its one argument is a JSON object, from `Bench.peer`.

With `learning`, it learns that reward function, and is evaluated on held-out rows. Its weights then stay in fp32, or
bf16 would round most of each update away. Otherwise replies have a fixed length and random rewards, and its weights are
in the dtype of the arithmetic, which in bf16 spares it the fp32 master copy that raylrl keeps.
"""

import json
import random
import runpy
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

asked = SimpleNamespace(**{"learning": None, "turns": 1, "result_ids": []} | json.loads(sys.argv[1]))
learning = asked.learning and SimpleNamespace(**asked.learning)
lines = []  # As in raylrl's metrics.jsonl.


def conversational(row):
    """TRL applies the chat template only to messages."""
    if "messages" in row:
        return {"prompt": row["messages"]}
    return row | {"prompt": [{"role": "user", "content": row["prompt"]}]}


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *arguments, **others):
        self.read_at = time.monotonic()

    def on_step_end(self, *arguments, **others):
        lines.append({"time/step_s": time.monotonic() - self.read_at})
        self.read_at += lines[-1]["time/step_s"]


class Evaluation(TrainerCallback):
    """One sample for each held-out row, as raylrl takes. TRL's own evaluation would also compute a loss."""

    def on_step_end(self, config, state, control, model, processing_class, **others):
        if state.global_step % learning.eval_every:
            return
        tokenizer, rows = processing_class, list(map(conversational, learning.held_out))
        prompts = [it["prompt"] for it in rows]
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        with torch.autocast("cpu", torch.bfloat16, enabled=config.bf16):
            padded = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=asked.new_tokens, use_cache=True)
        end = tokenizer.eos_token_id
        ids = [it[: [*it, end].index(end) + 1] for it in padded[:, inputs["input_ids"].shape[1] :].tolist()]
        texts, columns = tokenizer.batch_decode(ids, skip_special_tokens=True), Dataset.from_list(rows).to_dict()
        lines.append({"eval/reward": fmean(learned(completions=texts, completion_ids=ids, **columns))})

    on_train_begin = on_step_end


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


def random_reward(completion_ids, **columns):
    tokens = asked.turns * asked.new_tokens + (asked.turns - 1) * len(asked.result_ids)
    assert {len(it) for it in completion_ids} == {tokens}
    return [random.random() for _ in completion_ids]


def learned_reward(completions, **columns):
    return learned(completions=[it[0]["content"] for it in completions], **columns)


rows = [conversational(json.loads(line)) for line in Path(asked.rows).read_text().splitlines()]
work = {"num_generations": asked.group_size, "max_completion_length": asked.new_tokens, "beta": 0.0}
work |= {"per_device_train_batch_size": asked.group_size, "gradient_accumulation_steps": asked.prompts}
if learning:
    learned, reward, callbacks = runpy.run_path(learning.file)[learning.reward], learned_reward, [Evaluation()]
    work |= {"learning_rate": learning.lr, "lr_scheduler_type": "constant", "seed": learning.seed}
else:
    reward, callbacks = random_reward, []
    work |= {"generation_kwargs": {"min_new_tokens": asked.new_tokens}}
speed = {
    "bf16": asked.dtype == "bfloat16",
    "model_init_kwargs": {"dtype": "float32" if learning else asked.dtype},
    "gradient_checkpointing": False,
}
quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(folder, use_cpu=True, max_steps=len(rows) // asked.prompts, **work, **speed, **quiet)
    hooks = {"callbacks": [Stopwatch(), *callbacks], "rollout_func": take_turns if asked.turns > 1 else None}
    GRPOTrainer(asked.model, reward, config, Dataset.from_list(rows), **hooks).train()
Path(asked.result).write_text(json.dumps(lines))
