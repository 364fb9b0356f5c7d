"""Does speed cost learning? The reward of examples/brevity.py, by step and by time, with overlap and under TRL."""

import json
from itertools import accumulate, cycle, islice
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from benchmarks.speed.bench import ROOT

PROMPTS, GROUP_SIZE, NEW_TOKENS, STEPS, LR, LAST_STEPS = 4, 4, 16, 20, 2e-5, 5
TASK, QUESTIONS = ROOT / "examples/brevity.py", ROOT / "examples/questions.jsonl"


def measure(bench):
    curves = {}
    for system, run in _runs(bench):
        rewards = [line["policy/reward"] for line in run.steps]
        curves[system] = {"reward": rewards, "seconds": list(accumulate(run.seconds()))}
        (bench.output / "curves.json").write_text(json.dumps(curves))
        plot(curves, bench.output / "curves.png")
        ends = {"first_reward": rewards[0], "last_rewards": fmean(rewards[-LAST_STEPS:])}
        yield {"system": system, **ends, "seconds": sum(run.seconds())}


def questions():
    return list(islice(cycle(map(json.loads, QUESTIONS.read_text().splitlines())), STEPS * PROMPTS))


def train(bench, *words):
    own = [f"batch.prompts={PROMPTS}", f"batch.group_size={GROUP_SIZE}", f"steps={STEPS}", f"models.policy.lr={LR}"]
    return bench.run(questions(), *own, f"models.policy.sampling.max_tokens={NEW_TOKENS}", *words, task=TASK)


def _runs(bench):
    # In fp32, as TRL keeps no master weights on a CPU, and would round most of each update away.
    for staleness in (0, 1, 2):
        yield f"staleness {staleness}", train(bench, "models.policy.dtype=float32", f"staleness={staleness}")
    if not bench.gpus():
        work = {"prompts": PROMPTS, "group_size": GROUP_SIZE, "new_tokens": NEW_TOKENS}
        work["seed"] = bench.job().settings.seed
        yield "TRL", bench.peer("trl_peer.py", questions(), dtype="float32", lr=LR, **work)


def plot(curves, file):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for system, curve in curves.items():
        by_step.plot(range(1, len(curve["reward"]) + 1), curve["reward"], label=system)
        by_time.plot(curve["seconds"], curve["reward"])
    by_step.set(xlabel="step", ylabel="mean reward of the step's replies")
    by_step.xaxis.set_major_locator(MaxNLocator(integer=True))
    by_time.set(xlabel="seconds of training")
    by_step.legend()
    figure.savefig(file)
