"""Real ranks of one process group. They are forked from their test's process, as imports cost more than cases do."""

import gc
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import torch


def fork_ranks(function, size, folder, results):
    """Keeps what `function(folder, results)` returns on each rank, as `results`/SIZE-RANK.pt."""

    def run(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        torch.distributed.init_process_group("gloo", f"file://{results}/store{size}", rank=rank, world_size=size)
        torch.save(function(folder, results), results / f"{size}-{rank}.pt")

    gc.freeze()  # As in conftest.py.
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=[number], daemon=True) for number in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
        assert rank.exitcode == 0


def found_by_ranks(module, folder, results):
    """Runs `module` as a program, which must call `fork_ranks`. Returns what they kept, by SIZE-RANK."""
    command = [sys.executable, "-m", module, folder, results]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=500)
    return {file.stem: torch.load(file) for file in results.glob("*.pt")}
