"""Do time and memory grow no faster than the rows? python -m benchmarks.rows [ROWS]

Validates, splits and shuffles a tenth of ROWS (a million) synthetic consultations and then all, each in a new process.
Lengths are checked as `raylrl rows` does. Memory is the peak of private pages: the kernel can drop mapped ones.
Fails if either grows more than tenfold, beyond a tenth for noise.
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

from raylrl.commands.arguments import load_job
from raylrl.commands.rows import LengthCheck
from raylrl.data.items import shuffled_batches
from raylrl.training.dataset import split
from raylrl.training.sources import read_source

JOB = load_job(["task=learn2ask", "profile=cpu"], lambda: 0)


def measured(count, folder):
    samples, file = map(json.loads, Path(JOB.settings.data.train).read_text().splitlines()), folder / "rows.jsonl"
    with file.open("w") as stream:
        for number, row in enumerate(islice(cycle(samples), count)):
            stream.write(json.dumps(row | {"cid": f"{number}_1", "session_id": number}) + "\n")
    started, peak = time.monotonic(), 0
    with psutil.Popen([sys.executable, "-m", "benchmarks.rows", "--read", file], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)
        assert int(process.stdout.read()) == count
    sizes = {"file_mb": round(file.stat().st_size / 1e6), "memory_mb": round(peak / 1e6)}
    return {"rows": count, "seconds": round(time.monotonic() - started, 1), **sizes}


def read(file):
    source = read_source(JOB.changed({"data": {"train": file}}), "data.train", measure=LengthCheck())
    next(shuffled_batches(split(JOB, source).train, 8, 8, seed=0))
    print(len(source.items))


def main(count):
    with tempfile.TemporaryDirectory() as folder:
        few, many = (measured(it, Path(folder)) for it in (count // 10, count))
    print(json.dumps(few), json.dumps(many), sep="\n")
    sys.exit(any(many[it] > 11 * few[it] for it in ("seconds", "memory_mb")))


if __name__ == "__main__":
    read(sys.argv[2]) if sys.argv[1:2] == ["--read"] else main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
