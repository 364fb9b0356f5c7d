"""Do memory, open files and the object store level off over a long run?

    scripts/loopback python benchmarks/soak.py [--steps 1000]

A tiny model trains with overlap, checkpoints and evaluations. Its learner is slower than its engine, so replies would
pile up if nothing bounded them. Exits 1 if the last fifth of the run holds more than its second fifth did.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))

from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.commands import Command, descendants, live_actors, state_of
from tests.support.local import PLAIN_TASK, write_lines
from tests.support.processes import local_cluster
from tests.support.runs import lines_of, tiny

READINGS = 50
# The growth that is allowed, in each process or in the store.
SLACK = {"memory_mb": 15, "open_files": 5, "objects": 5, "object_kb": 200}


def reading(run):
    found, processes = Counter(), descendants()
    roles = {it["pid"]: it["name"] for it in live_actors(run.environment)} | {run.process.pid: "The driver"}
    for pid in roles.keys() & processes.keys():
        with suppress(psutil.NoSuchProcess):
            found["memory_mb", roles[pid]] += processes[pid].memory_info().rss / 2**20
            found["open_files", roles[pid]] += processes[pid].num_fds()
    objects = state_of(run.environment, "objects")
    found["objects", "Ray"] = len({it["object_id"] for it in objects if it["object_size"] > 0})
    found["object_kb", "Ray"] = sum({it["object_id"]: max(it["object_size"], 0) for it in objects}.values()) / 2**10
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    steps, readings = parser.parse_args().steps, []
    with tempfile.TemporaryDirectory() as name, local_cluster("--nodes=0", "--head-cpus=2") as environment:
        folder = Path(name)
        rows = write_lines(folder / "rows.jsonl", [{"messages": f"question {n} " * 20} for n in range(100)])
        words = [f"task={PLAIN_TASK}", f"data.train={rows}", *tiny(save(tiny_model(), folder / "model")), "profile=cpu"]
        words += [f"steps={steps + 10}", "staleness=2", "batch.prompts=4", "batch.passes=2", "eval.every=50"]
        run = Command(environment, folder / "run", folder / "log", *words, "models.policy.lr=1e-6").start()
        for number in range(1, READINGS + 1):
            run.wait_until(lambda number=number: run.step >= steps * number / READINGS)
            readings.append(reading(run))
        run.finish()
        times = {key: median(it[f"time/{key}"] for it in lines_of(run.output)[1]) for key in ("wait_s", "learn_s")}

    fifth, grown = READINGS // 5, []
    for kind, role in sorted(readings[fifth]):
        levels = [round(median(it[kind, role] for it in readings[at : at + fifth])) for at in range(0, READINGS, fifth)]
        print(json.dumps({"of": role, kind: levels}))
        grown += [(kind, role)] * (levels[-1] - levels[1] > SLACK[kind])
    print(json.dumps({"steps": steps, "median": times}))
    assert times["learn_s"] > 2 * times["wait_s"], "The learner was not the slow one."
    assert not grown, grown


if __name__ == "__main__":
    main()
