"""How soon raylrl and TRL reach a held-out reward, and where each stands after the same number of steps.

Both systems get the same rows, reward function, batch and optimiser, and train all weights. Their clocks count training
steps alone, without start-up and evaluations. The time of a whole run is given in a column of its own.
"""

import json
import random
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, median, stdev

import numpy as np
from matplotlib.figure import Figure

from benchmarks import ROOT
from raylrl.models.weights import compute_dtype

PROMPTS = 4
GROUP_SIZE = 4
NEW_TOKENS = 24
LEARNING_RATE = 2e-5
STEPS = 12
EVAL_EVERY = 3
HELD_OUT_ROWS = 32
REWARDS_FILE = ROOT / "examples/rewards.py"
# The rows for each of the two functions in REWARDS_FILE that are learned.
ROWS_FILE_BY_REWARD = {
    "correct": ROOT / "examples/small_sums.jsonl",
    "brief": ROOT / "raylrl/tasks/rlaif/chats.jsonl",
}


@dataclass(frozen=True)
class Curve:
    """A run's evaluations, from step 0: the held-out reward in each, and the seconds of training before each."""

    rewards: list[float]
    seconds: list[float]

    @staticmethod
    def of(metric_lines, eval_every=EVAL_EVERY):
        """Returns the curve of a run, from the lines of its metrics.jsonl."""
        logged_seconds = [line["time/step_s"] for line in metric_lines if "time/step_s" in line]
        step_seconds = []
        for index in range(len(logged_seconds)):
            # A step that follows an evaluation shares its time with it, so it counts as long as the next step.
            follows_evaluation = index % eval_every == 0
            step_seconds.append(logged_seconds[index + 1] if follows_evaluation else logged_seconds[index])
        rewards = [line["eval/reward"] for line in metric_lines if "eval/reward" in line]
        seconds = [sum(step_seconds[: evaluation * eval_every]) for evaluation in range(len(rewards))]
        return Curve(rewards, seconds)

    @staticmethod
    def mean(curves):
        """Returns the curve that has the mean reward and the mean time of each evaluation."""
        rewards = np.mean([curve.rewards for curve in curves], axis=0)
        seconds = np.mean([curve.seconds for curve in curves], axis=0)
        return Curve(rewards.tolist(), seconds.tolist())

    def seconds_to(self, target):
        """Returns when the curve first reaches the `target` reward, on straight lines between its evaluations."""
        first_reached = next(index for index, reward in enumerate(self.rewards) if reward >= target)
        with_the_one_before = slice(max(first_reached - 1, 0), first_reached + 1)
        return float(np.interp(target, self.rewards[with_the_one_before], self.seconds[with_the_one_before]))


def measure(bench):
    """Yields a row for each reward function and system, and saves a plot of their curves."""
    if bench.gpus():  # TRL is run on CPUs only, so with GPUs there is nothing to compare.
        return
    mean_curves_by_reward = {}
    for reward in ROWS_FILE_BY_REWARD:
        runs_by_system = {"raylrl": [], "TRL": []}
        for seed in range(bench.seeds):
            train_rows, held_out_rows = _draw_rows(reward, seed)
            runs_by_system["raylrl"].append(_run_raylrl(bench, reward, seed, train_rows, held_out_rows))
            runs_by_system["TRL"].append(_run_trl(bench, reward, seed, train_rows, held_out_rows))

        curves_by_system = {}
        for system, runs in runs_by_system.items():
            curves_by_system[system] = [Curve.of(run.steps) for run in runs]
        mean_curves_by_reward[reward] = _mean_curves(curves_by_system)
        plot(mean_curves_by_reward, bench.output / "time_to_reward.png")

        for system, columns in compare(curves_by_system).items():
            whole_run_s = median(run.wall_s for run in runs_by_system[system])
            yield {"reward": reward, "system": system, **columns, "whole_run_s": whole_run_s}


def _mean_curves(curves_by_system):
    return {system: Curve.mean(curves) for system, curves in curves_by_system.items()}


def compare(curves_by_system):
    """Returns each system's first and last reward, and its time to the target. Each system has a curve for each seed.

    The target is the highest reward that every system's mean curve reaches.
    """
    mean_curves = _mean_curves(curves_by_system)
    target = min(max(curve.rewards) for curve in mean_curves.values())
    columns_by_system = {}
    for system, curves in curves_by_system.items():
        last_rewards = [curve.rewards[-1] for curve in curves]
        columns = {"first": mean_curves[system].rewards[0], "last": fmean(last_rewards)}
        if len(last_rewards) > 1:
            columns["last_stderr"] = stdev(last_rewards) / sqrt(len(last_rewards))
        columns["target"] = target
        columns["seconds_to_target"] = mean_curves[system].seconds_to(target)
        columns_by_system[system] = columns
    return columns_by_system


def _draw_rows(reward, seed):
    """Returns the training rows and the held-out rows for one seed."""
    rows = []
    for line in ROWS_FILE_BY_REWARD[reward].read_text().splitlines():
        row = json.loads(line)
        if "conversation" in row:  # Of a chat, only the first message is used.
            row = {"prompt": row["conversation"][0]["content"]}
        rows.append(row)
    drawn_rows = random.Random(seed).sample(rows, HELD_OUT_ROWS + STEPS * PROMPTS)
    return drawn_rows[HELD_OUT_ROWS:], drawn_rows[:HELD_OUT_ROWS]


def _run_raylrl(bench, reward, seed, train_rows, held_out_rows):
    words = [
        f"batch.prompts={PROMPTS}",
        f"batch.group_size={GROUP_SIZE}",
        f"steps={STEPS}",
        f"seed={seed}",
        f"models.policy.lr={LEARNING_RATE}",
        f"models.policy.sampling.max_tokens={NEW_TOKENS}",
        f"eval.every={EVAL_EVERY}",
        f"reward={REWARDS_FILE}:{reward}",
    ]
    return bench.run(train_rows, *words, task="prompts", held_out=held_out_rows)


def _run_trl(bench, reward, seed, train_rows, held_out_rows):
    dtype_of_raylrl = compute_dtype(bench.job().settings.models["policy"].dtype, "cpu")
    learning = {
        "file": str(REWARDS_FILE),
        "reward": reward,
        "lr": LEARNING_RATE,
        "seed": seed,
        "eval_every": EVAL_EVERY,
        "held_out": held_out_rows,
    }
    return bench.run_peer(
        "trl_peer.py",
        train_rows,
        learning=learning,
        prompts=PROMPTS,
        group_size=GROUP_SIZE,
        new_tokens=NEW_TOKENS,
        dtype=str(dtype_of_raylrl).removeprefix("torch."),
    )


def plot(mean_curves_by_reward, file):
    """Saves a picture with two panels for each reward function: the systems' rewards by step, and by time."""
    reward_count = len(mean_curves_by_reward)
    figure = Figure(figsize=(9, 3.2 * reward_count), layout="constrained")
    panel_pairs = figure.subplots(reward_count, 2, sharey="row", squeeze=False)
    for (by_step, by_time), reward in zip(panel_pairs, mean_curves_by_reward, strict=True):
        for system, curve in mean_curves_by_reward[reward].items():
            by_step.plot(range(0, STEPS + 1, EVAL_EVERY), curve.rewards, label=system)
            by_time.plot(curve.seconds, curve.rewards)
        by_step.set(xlabel="step", ylabel=f"held-out reward: {reward}")
        by_time.set(xlabel="seconds of training")
        by_step.legend()
    figure.savefig(file)
