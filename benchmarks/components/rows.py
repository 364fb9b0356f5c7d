"""Do time and memory grow no faster than the rows? python -m benchmarks.rows [ROWS] [--tokenizer]

Validates, splits and shuffles a tenth of ROWS (a million) synthetic consultations and then all, each in a new process:
first with an empty cache, and then again. Lengths are checked as `raylrl rows` does, or with --tokenizer as a run does.
Memory is the peak of private pages, with those of any workers: the kernel can drop mapped ones.
Fails if the first time or memory grows more than tenfold, beyond a tenth for noise.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

from raylrl.commands.arguments import load_job
from raylrl.commands.rows import LengthCheck
from raylrl.data.order import shuffled_batches
from raylrl.rows.dataset import split
from raylrl.rows.sources import check_length, read_source

JOB = load_job(["task=learn2ask", "profile=cpu"], lambda: 0)


def measured(count, folder, options):
    samples, file = map(json.loads, Path(JOB.settings.data.train).read_text().splitlines()), folder / "rows.jsonl"
    with file.open("w") as stream:
        for number, row in enumerate(islice(cycle(samples), count)):
            stream.write(json.dumps(row | {"cid": f"{number}_1", "session_id": number}) + "\n")
    (seconds, memory_mb), (again_s, again_mb) = (timed(count, file, options) for _ in range(2))
    sizes = {"file_mb": round(file.stat().st_size / 1e6), "memory_mb": memory_mb}
    return {"rows": count, "seconds": seconds, **sizes, "seconds_again": again_s, "memory_mb_again": again_mb}


def timed(count, file, options):
    command = [sys.executable, "-m", "benchmarks.rows", "--read", file, *options]
    environment = os.environ | {"RAYLRL_CACHE": str(file.parent / "cache")}
    started, peak = time.monotonic(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # A worker has just ended.
                peak = max(peak, private_bytes(process))
            time.sleep(0.1)
        assert int(process.stdout.read()) == count
    return round(time.monotonic() - started, 1), round(peak / 1e6)


def private_bytes(process):
    """The pages that a worker still shares with its parent are counted twice."""
    each = (it.memory_info() for it in (process, *process.children()))
    return sum(it.rss - getattr(it, "shared", 0) for it in each)


def read(file, measure):
    source = read_source(JOB.changed({"data": {"train": file}}), "data.train", measure=measure)
    next(shuffled_batches(split(JOB, source).train, 8, 8, seed=0))
    print(len(source.items))


def main(count, options):
    with tempfile.TemporaryDirectory() as folder:
        few, many = (measured(it, Path(folder), options) for it in (count // 10, count))
    print(json.dumps(few), json.dumps(many), sep="\n")
    sys.exit(any(many[it] > 11 * few[it] for it in ("seconds", "memory_mb")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--tokenizer", action="store_true")
    parser.add_argument("--read", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.read:
        read(given.read, check_length if given.tokenizer else LengthCheck())
    else:
        main(given.rows, ["--tokenizer"] * given.tokenizer)
