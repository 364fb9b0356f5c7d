"""How soon raylrl and TRL reach a held-out reward, and where each stands after equal steps.

Both get the same rows, reward function, batch and optimizer, and train all weights. Their clocks count training
steps alone: start-up is given apart, and evaluations are left out.
"""

import json
import random
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, median, stdev

import numpy as np
from matplotlib.figure import Figure

from benchmarks.speed.bench import ROOT
from raylrl.models.weights import compute_dtype

PROMPTS, GROUP_SIZE, NEW_TOKENS, LR = 4, 4, 24, 2e-5
STEPS, EVAL_EVERY, HELD_OUT = 12, 3, 32
REWARDS = ROOT / "examples/rewards.py"
ROWS_BY_REWARD = {"correct": ROOT / "examples/small_sums.jsonl", "brief": ROOT / "raylrl/tasks/rlaif/chats.jsonl"}


@dataclass(frozen=True)
class Curve:
    """A run's evaluations, from step 0."""

    rewards: list[float]
    seconds: list[float]

    @staticmethod
    def of(lines, eval_every=EVAL_EVERY):
        """A step that follows an evaluation shares its time with it, so it counts as long as the next one."""
        own = [it["time/step_s"] for it in lines if "time/step_s" in it]
        steps = [own[index + (index % eval_every == 0)] for index in range(len(own))]
        rewards = [it["eval/reward"] for it in lines if "eval/reward" in it]
        return Curve(rewards, [sum(steps[: number * eval_every]) for number in range(len(rewards))])

    @staticmethod
    def mean(curves):
        return Curve(*(np.mean([getattr(it, name) for it in curves], 0).tolist() for name in ("rewards", "seconds")))

    def seconds_to(self, reward):
        """When it first reaches `reward`, on straight lines between its evaluations."""
        end = next(index for index, it in enumerate(self.rewards) if it >= reward) + 1
        last_two = slice(max(end - 2, 0), end)
        return float(np.interp(reward, self.rewards[last_two], self.seconds[last_two]))


def measure(bench):
    """TRL runs on CPUs only, so with GPUs there is nothing to compare."""
    means = {}
    for reward in () if bench.gpus() else ROWS_BY_REWARD:
        runs = [dict(_runs(bench, reward, seed)) for seed in range(bench.seeds)]
        curves = {system: [Curve.of(it[system].steps) for it in runs] for system in runs[0]}
        means[reward] = {system: Curve.mean(each) for system, each in curves.items()}
        plot(means, bench.output / "time_to_reward.png")
        for system, row in compare(curves).items():
            whole_s = median(it[system].wall_s for it in runs)
            yield {"reward": reward, "system": system, **row, "whole_run_s": whole_s}


def compare(curves):
    """The target is the highest reward that every system's mean curve reaches. `curves` has each one's, by seed."""
    means = {system: Curve.mean(each) for system, each in curves.items()}
    target, rows = min(max(it.rewards) for it in means.values()), {}
    for system, each in curves.items():
        ends = [it.rewards[-1] for it in each]
        rows[system] = {"first": means[system].rewards[0], "last": fmean(ends)}
        rows[system] |= {"last_stderr": stdev(ends) / sqrt(len(ends))} if len(ends) > 1 else {}
        rows[system] |= {"target": target, "seconds_to_target": means[system].seconds_to(target)}
    return rows


def _runs(bench, reward, seed):
    rows = [json.loads(it) for it in ROWS_BY_REWARD[reward].read_text().splitlines()]
    rows = [{"prompt": it["conversation"][0]["content"]} if "conversation" in it else it for it in rows]
    rows = random.Random(seed).sample(rows, HELD_OUT + STEPS * PROMPTS)
    held_out, train = rows[:HELD_OUT], rows[HELD_OUT:]
    words = [f"batch.prompts={PROMPTS}", f"batch.group_size={GROUP_SIZE}", f"steps={STEPS}", f"seed={seed}"]
    words += [f"models.policy.lr={LR}", f"models.policy.sampling.max_tokens={NEW_TOKENS}", f"eval.every={EVAL_EVERY}"]
    yield "raylrl", bench.run(train, *words, f"reward={REWARDS}:{reward}", task="prompts", held_out=held_out)
    dtype = str(compute_dtype(bench.job().settings.models["policy"].dtype, "cpu")).removeprefix("torch.")
    work = {"prompts": PROMPTS, "group_size": GROUP_SIZE, "new_tokens": NEW_TOKENS, "dtype": dtype}
    learning = {"file": str(REWARDS), "reward": reward, "lr": LR, "seed": seed, "eval_every": EVAL_EVERY}
    yield "TRL", bench.peer("trl_peer.py", train, learning=learning | {"held_out": held_out}, **work)


def plot(means, file):
    figure = Figure(figsize=(9, 3.2 * len(means)), layout="constrained")
    panels = figure.subplots(len(means), 2, sharey="row", squeeze=False)
    for (by_step, by_time), (reward, curves) in zip(panels, means.items(), strict=True):
        for system, curve in curves.items():
            by_step.plot(range(0, STEPS + 1, EVAL_EVERY), curve.rewards, label=system)
            by_time.plot(curve.seconds, curve.rewards)
        by_step.set(xlabel="step", ylabel=f"held-out reward: {reward}")
        by_time.set(xlabel="seconds of training")
        by_step.legend()
    figure.savefig(file)
