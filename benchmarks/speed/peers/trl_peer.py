"""A trainer to compare raylrl with: TRL's GRPOTrainer.

`Bench.run_peer` starts this script with one argument, a JSON object. That has the `model`, the `dtype`, a file of
`rows`, a file for the `result`, and the size of a step: `prompts`, `group_size` and `new_tokens`. It may also have:

- `turns`, the number of turns in a reply, and `result_ids`, the tokens of the tool's result between two turns.
- `learning`, which names a `reward` function in a `file`, and has the `lr`, the `seed`, the `held_out` rows and
  `eval_every`. TRL then learns that reward, and is evaluated on those rows.

With `learning`, the weights stay in fp32, as bf16 would round most of each update away. Without it, replies have a
fixed length and random rewards, and the weights are in `dtype`. In bf16 that spares TRL the fp32 master copy that
raylrl keeps.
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

DEFAULT_OPTIONS = {"learning": None, "turns": 1, "result_ids": []}


def conversational(row):
    """Returns the row with a list of messages as its prompt, since TRL applies the chat template only to messages."""
    if "messages" in row:
        return {"prompt": row["messages"]}
    return row | {"prompt": [{"role": "user", "content": row["prompt"]}]}


class Stopwatch(TrainerCallback):
    """Adds each step's time to `metric_lines`."""

    def __init__(self, metric_lines):
        self._metric_lines = metric_lines
        self._last_read_at = 0.0

    def on_train_begin(self, *arguments, **unused):
        self._last_read_at = time.monotonic()

    def on_step_end(self, *arguments, **unused):
        now = time.monotonic()
        self._metric_lines.append({"time/step_s": now - self._last_read_at})
        self._last_read_at = now


class Evaluation(TrainerCallback):
    """Adds the mean held-out reward to `metric_lines`, before training and after every `eval_every` steps.

    It takes one sample for each row, as raylrl does. TRL's own evaluation would also compute a loss.
    """

    def __init__(self, metric_lines, reward_function, options):
        self._metric_lines = metric_lines
        self._reward_function = reward_function
        self._rows = [conversational(row) for row in options.learning["held_out"]]
        self._eval_every = options.learning["eval_every"]
        self._new_tokens = options.new_tokens

    def on_step_end(self, config, state, control, model, processing_class, **unused):
        if state.global_step % self._eval_every != 0:
            return
        tokenizer = processing_class
        prompts = [row["prompt"] for row in self._rows]
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        with torch.autocast("cpu", torch.bfloat16, enabled=config.bf16):
            sequences = model.generate(
                **inputs, do_sample=True, top_k=0, max_new_tokens=self._new_tokens, use_cache=True
            )

        prompt_tokens = inputs["input_ids"].shape[1]
        padded_replies = sequences[:, prompt_tokens:].tolist()
        reply_ids = [without_padding(ids, tokenizer.eos_token_id) for ids in padded_replies]
        texts = tokenizer.batch_decode(reply_ids, skip_special_tokens=True)
        columns = Dataset.from_list(self._rows).to_dict()
        rewards = self._reward_function(completions=texts, completion_ids=reply_ids, **columns)
        self._metric_lines.append({"eval/reward": fmean(rewards)})

    on_train_begin = on_step_end


def without_padding(ids, end_id):
    """Returns the ids up to and including the first `end_id`, or all of them if the reply was cut off."""
    if end_id not in ids:
        return ids
    return ids[: ids.index(end_id) + 1]


def rollout_with_turns(options):
    """Returns a `rollout_func` for TRL that samples `options.turns` turns, with a tool's result between each two.

    It does what TRL's own tool loop does, less the parsing of calls: one batch for each turn, over all tokens so far.
    """

    def rollout(prompts, trainer):
        prompt_ids = trainer._tokenize_prompts(prompts)[0]
        completions = [[] for _ in prompts]
        is_sampled = []  # For each token of a completion: 1 if the model sampled it, and 0 if it is the tool's.
        for turn in range(options.turns):
            if turn > 0:
                completions = [completion + options.result_ids for completion in completions]
                is_sampled += [0] * len(options.result_ids)
            contexts = [prompt + completion for prompt, completion in zip(prompt_ids, completions, strict=True)]
            replies_per_context = options.group_size if turn == 0 else 1  # After the first turn, all contexts differ.
            new_ids = trainer._generate_single_turn(contexts, None, {}, replies_per_context)[0]
            completions = [completion + ids for completion, ids in zip(completions, new_ids, strict=True)]
            is_sampled += [1] * options.new_tokens
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": completions,
            "logprobs": None,
            "env_mask": [is_sampled] * len(prompts),
        }

    return rollout


def trl_config(options, folder, steps):
    """Returns TRL's settings for `steps` steps on a CPU, with one group in each micro-batch and no KL term."""
    if options.learning:
        weights_dtype = "float32"
        settings_of_mode = {
            "learning_rate": options.learning["lr"],
            "lr_scheduler_type": "constant",
            "seed": options.learning["seed"],
        }
    else:
        weights_dtype = options.dtype
        settings_of_mode = {"generation_kwargs": {"min_new_tokens": options.new_tokens}}
    return GRPOConfig(
        folder,
        use_cpu=True,
        max_steps=steps,
        num_generations=options.group_size,
        max_completion_length=options.new_tokens,
        beta=0.0,
        per_device_train_batch_size=options.group_size,
        gradient_accumulation_steps=options.prompts,
        bf16=options.dtype == "bfloat16",
        model_init_kwargs={"dtype": weights_dtype},
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **settings_of_mode,
    )


def main(options):
    rows = [conversational(json.loads(line)) for line in Path(options.rows).read_text().splitlines()]
    metric_lines = []  # They are like the lines of raylrl's metrics.jsonl.
    callbacks = [Stopwatch(metric_lines)]

    if options.learning:
        reward_of_texts = runpy.run_path(options.learning["file"])[options.learning["reward"]]
        callbacks.append(Evaluation(metric_lines, reward_of_texts, options))

    def learned_reward(completions, **columns):
        texts = [messages[0]["content"] for messages in completions]  # TRL gives each reply as a list of one message.
        return reward_of_texts(completions=texts, **columns)

    def random_reward(completion_ids, **columns):
        expected_tokens = options.turns * options.new_tokens + (options.turns - 1) * len(options.result_ids)
        assert {len(ids) for ids in completion_ids} == {expected_tokens}
        return [random.random() for _ in completion_ids]

    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            options.model,
            learned_reward if options.learning else random_reward,
            trl_config(options, folder, steps=len(rows) // options.prompts),
            Dataset.from_list(rows),
            callbacks=callbacks,
            rollout_func=rollout_with_turns(options) if options.turns > 1 else None,
        )
        trainer.train()
    Path(options.result).write_text(json.dumps(metric_lines))


if __name__ == "__main__":
    all_options = DEFAULT_OPTIONS | json.loads(sys.argv[1])
    main(SimpleNamespace(**all_options))
