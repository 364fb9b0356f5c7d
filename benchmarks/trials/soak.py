"""Checks that memory, open files and Ray's object store level off over a long run.

    scripts/loopback python -m benchmarks.soak [--steps 1000]

A tiny model trains with checkpoints and evaluations, and with sampling and learning overlapped. Its learner is slower
than its engine, so replies would pile up if nothing bounded them. The exit status is 1 if the run holds more of
anything in its last fifth than in its second fifth.
"""

import argparse
import json
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.commands import Command, descendants, live_actors, state_of
from tests.support.local import PLAIN_TASK, write_lines
from tests.support.processes import local_cluster
from tests.support.runs import lines_of, tiny

READINGS = 50
READINGS_PER_FIFTH = READINGS // 5
SPARE_STEPS = 10  # They keep the run alive while the last reading is taken.
# How much each quantity may grow, in any one kind of process or in the object store.
ALLOWED_GROWTH = {"memory_mb": 15, "open_files": 5, "objects": 5, "object_kb": 200}


def run_settings(folder, steps):
    """Writes a tiny model and some rows into the folder, and returns the run's settings."""
    rows = [{"messages": f"question {number} " * 20} for number in range(100)]
    rows_file = write_lines(folder / "rows.jsonl", rows)
    model_folder = save(tiny_model(), folder / "model")
    return [
        f"task={PLAIN_TASK}",
        f"data.train={rows_file}",
        *tiny(model_folder),
        "profile=cpu",
        f"steps={steps + SPARE_STEPS}",
        "staleness=2",
        "batch.prompts=4",
        "batch.passes=2",
        "eval.every=50",
        "models.policy.lr=1e-6",
    ]


def take_reading(run):
    """Returns what the run holds now. A key is a quantity and its holder, such as ("open_files", "The driver")."""
    reading = Counter()
    process_by_pid = descendants()
    name_by_pid = {actor["pid"]: actor["name"] for actor in live_actors(run.environment)}
    name_by_pid[run.process.pid] = "The driver"
    for pid, name in name_by_pid.items():
        if pid in process_by_pid:
            with suppress(psutil.NoSuchProcess):
                reading["memory_mb", name] += process_by_pid[pid].memory_info().rss / 2**20
                reading["open_files", name] += process_by_pid[pid].num_fds()

    bytes_by_object = {}
    for entry in state_of(run.environment, "objects"):  # Ray may list an object several times, or without a size.
        if entry["object_size"] > 0:
            bytes_by_object[entry["object_id"]] = entry["object_size"]
    reading["objects", "Ray"] = len(bytes_by_object)
    reading["object_kb", "Ray"] = sum(bytes_by_object.values()) / 2**10
    return reading


def watch(run, steps):
    """Returns READINGS readings, which are spread evenly over the run's first `steps` steps."""
    readings = []
    for number in range(1, READINGS + 1):
        due_step = steps * number / READINGS
        run.wait_until(lambda due_step=due_step: run.step >= due_step)
        readings.append(take_reading(run))
    return readings


def level_in_each_fifth(readings, key):
    """Returns the median of one key's readings in each fifth of the run."""
    levels = []
    for start in range(0, READINGS, READINGS_PER_FIFTH):
        values = [reading[key] for reading in readings[start : start + READINGS_PER_FIFTH]]
        levels.append(round(median(values)))
    return levels


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps

    with tempfile.TemporaryDirectory() as folder_name, local_cluster("--nodes=0", "--head-cpus=2") as environment:
        folder = Path(folder_name)
        run = Command(environment, folder / "run", folder / "log", *run_settings(folder, steps))
        run.start()
        readings = watch(run, steps)
        run.finish()
        step_metrics = lines_of(run.output)[1]  # The lines of the RL steps in metrics.jsonl.

    growing = []
    first_reading_of_second_fifth = readings[READINGS_PER_FIFTH]  # By then, every process has started.
    for quantity, holder in sorted(first_reading_of_second_fifth):
        levels = level_in_each_fifth(readings, key=(quantity, holder))
        print(json.dumps({"of": holder, quantity: levels}))
        if levels[-1] - levels[1] > ALLOWED_GROWTH[quantity]:
            growing.append((quantity, holder))

    wait_s = median(metrics["time/wait_s"] for metrics in step_metrics)
    learn_s = median(metrics["time/learn_s"] for metrics in step_metrics)
    print(json.dumps({"steps": steps, "median": {"wait_s": wait_s, "learn_s": learn_s}}))
    assert learn_s > 2 * wait_s, "The learner was not the slow one."
    assert not growing, growing


if __name__ == "__main__":
    main()
