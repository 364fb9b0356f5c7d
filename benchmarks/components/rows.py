"""Checks that the time and the memory for reading rows grow no faster than the number of rows.

    python -m benchmarks.rows [ROWS] [--tokenizer]

It validates, splits and shuffles a tenth of ROWS synthetic consultations, and then all of them, by default a million.
Each file is read twice, each time in a new process: first with an empty cache, and then again. Lengths are checked as
`raylrl rows` checks them, or with --tokenizer as a run does.

Memory is the peak of the private pages of the process and its workers, since the kernel can drop pages that are mapped
from files. The exit status is 1 if the first reading's time or memory grows more than elevenfold.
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
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import check_prompt_length, read_source

MAX_GROWTH = 11  # For ten times the rows, with a tenth more for noise.
POLL_S = 0.1
BYTES_PER_MB = 1e6


def learn2ask_job():
    return load_job(["task=learn2ask", "profile=cpu"], count_gpus=lambda: 0)


def write_rows(file, row_count):
    """Writes Learn2Ask's synthetic consultations over and over, each time with ids of its own."""
    consultations_file = Path(learn2ask_job().settings.data.train)
    consultations = [json.loads(line) for line in consultations_file.read_text().splitlines()]
    with file.open("w") as stream:
        for number, row in enumerate(islice(cycle(consultations), row_count)):
            stream.write(json.dumps(row | {"cid": f"{number}_1", "session_id": number}) + "\n")


def measure(row_count, folder, with_tokenizer):
    """Writes a file of so many rows, has it read twice, and returns the figures."""
    file = folder / "rows.jsonl"
    write_rows(file, row_count)
    seconds, memory_mb = read_in_new_process(file, row_count, with_tokenizer)
    seconds_again, memory_mb_again = read_in_new_process(file, row_count, with_tokenizer)
    return {
        "rows": row_count,
        "seconds": seconds,
        "file_mb": round(file.stat().st_size / BYTES_PER_MB),
        "memory_mb": memory_mb,
        "seconds_again": seconds_again,
        "memory_mb_again": memory_mb_again,
    }


def read_in_new_process(file, row_count, with_tokenizer):
    """Runs `read` in a new process, with a cache beside the file. Returns its seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "benchmarks.components.rows", "--read", file]
    if with_tokenizer:
        command.append("--tokenizer")
    environment = os.environ | {"RAYLRL_CACHE": str(file.parent / "cache")}

    started_at = time.monotonic()
    peak_bytes = 0
    with psutil.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # A worker has just ended.
                peak_bytes = max(peak_bytes, private_bytes(process))
            time.sleep(POLL_S)
        assert int(process.stdout.read()) == row_count
    return round(time.monotonic() - started_at, 1), round(peak_bytes / BYTES_PER_MB)


def private_bytes(parent):
    """Returns the private memory of a process and its workers. Pages that a worker has inherited are counted twice."""
    total = 0
    for process in [parent, *parent.children()]:
        usage = process.memory_info()
        total += usage.rss - getattr(usage, "shared", 0)  # Only Linux reports the shared pages.
    return total


def read(file, with_tokenizer):
    """Validates, splits and shuffles the file's rows, up to a run's first batch. Prints how many rows there are."""
    job = learn2ask_job().with_settings({"data": {"train": file}})
    length_check = check_prompt_length if with_tokenizer else LengthCheck()
    source = read_source(job, "data.train", length_check=length_check)
    dataset = build_dataset(job, source)
    next(shuffled_batches(dataset.train, size=8, total=8, seed=0))
    print(len(source.items))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--tokenizer", action="store_true")
    parser.add_argument("--read", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        read(arguments.read, arguments.tokenizer)
        return 0

    with tempfile.TemporaryDirectory() as folder:
        of_a_tenth = measure(arguments.rows // 10, Path(folder), arguments.tokenizer)
        of_all = measure(arguments.rows, Path(folder), arguments.tokenizer)
    print(json.dumps(of_a_tenth))
    print(json.dumps(of_all))
    grows_too_fast = any(of_all[figure] > MAX_GROWTH * of_a_tenth[figure] for figure in ("seconds", "memory_mb"))
    return 1 if grows_too_fast else 0


if __name__ == "__main__":
    sys.exit(main())
