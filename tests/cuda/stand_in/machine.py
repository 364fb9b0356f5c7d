"""A machine with stand-in cards, on which a test runs its commands. The test's own process sees no card."""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from raylrl.cluster.connection import end_processes
from tests.cuda.stand_in.build import BUILT, CUDA, LIBRARY
from tests.cuda.stand_in.ledger import Ledger

ROOT = Path(__file__).parents[3]
CACHE = BUILT / "cache"  # What the compilers have made is kept with the environment, and speeds up the next run.
SHOWN_CHARACTERS = 12_000


@dataclass(frozen=True)
class Card:
    name: str
    mib: int
    capability: int
    multiprocessors: int
    shared_memory_kib: int

    def __str__(self):
        return self.name

    @property
    def gb(self):
        return self.mib / 1024


H100 = Card("NVIDIA H100 80GB HBM3", 81079, 90, 132, 227)
A100 = Card("NVIDIA A100-SXM4-80GB", 81152, 80, 108, 163)
RTX_4090 = Card("NVIDIA GeForce RTX 4090", 24110, 89, 128, 99)


class Machine:
    def __init__(self, folder, card, count=1):
        self.folder = Path(folder)
        self.card = card
        self.count = count
        self.folder.mkdir(parents=True, exist_ok=True)
        Ledger.create(self.folder / "ledger")

    @property
    def ledger(self):
        return Ledger.read(self.folder / "ledger")

    @property
    def environment(self):
        variables = os.environ.copy()
        for name in ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR"):  # By these, the other tests keep off any GPU.
            variables.pop(name, None)
        variables.update(
            STAND_IN_LEDGER=self.folder / "ledger",
            STAND_IN_CARDS=self.count,
            STAND_IN_CARD_NAME=self.card.name,
            STAND_IN_CARD_MIB=self.card.mib,
            STAND_IN_CAPABILITY=self.card.capability,
            STAND_IN_MULTIPROCESSORS=self.card.multiprocessors,
            STAND_IN_SHARED_MEMORY_KIB=self.card.shared_memory_kib,
            LD_PRELOAD=LIBRARY,
            LD_LIBRARY_PATH=BUILT,
            TRITON_LIBCUDA_PATH=BUILT,
            VLLM_NCCL_SO_PATH=BUILT / "libstand-in-nccl.so",
            PATH=os.pathsep.join([str(BUILT), str(Path(sys.executable).parent), variables["PATH"]]),
            PYTHONPATH=os.pathsep.join([str(Path(__file__).with_name("site")), str(ROOT)]),
            CUDA_HOME=CUDA,  # The wheels' toolkit, whether or not this machine has one of its own.
            TRITON_HOME=CACHE,
            TRITON_CACHE_DIR=CACHE / "triton",
            DISABLE_PTXAS_OPT=1,  # The machine code never runs.
            TORCHINDUCTOR_CACHE_DIR=CACHE / "inductor",
            TORCHINDUCTOR_COMPILE_THREADS=1,
            VLLM_CACHE_ROOT=CACHE / "vllm",
            VLLM_CONFIG_ROOT=CACHE / "vllm-config",
            FLASHINFER_WORKSPACE_BASE=CACHE,
            FLASHINFER_DISABLE_JIT=1,  # It would compile with nvcc for many minutes.
            RAY_worker_niceness=0,
            RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": self.count + 2}),  # Each role reserves a core for each card.
        )
        return {name: str(value) for name, value in variables.items()}

    def run(self, *command, status=0, environment=None):
        """Returns all that the command has printed. It must end with `status`, unless that is None."""
        log = self.folder / "output.log"
        with log.open("w") as stream:
            words = [str(word) for word in command]
            variables = self.environment | (environment or {})
            process = psutil.Popen(words, env=variables, cwd=self.folder, stdout=stream, stderr=subprocess.STDOUT)
            try:
                process.wait()
            except BaseException:  # Such as the test's timeout.
                end_processes([*process.children(recursive=True), process], timeout_s=10)
                raise
        output = log.read_text(errors="replace")
        assert status in (None, process.returncode), (
            f"It ended with {process.returncode}:\n{output[-SHOWN_CHARACTERS:]}"
        )
        return output

    def call(self, function, *arguments, **options):
        """Calls a function of a module in a new process on this machine, and returns its result."""
        call_file = self.folder / "call.pickle"
        result_file = self.folder / "result.pickle"
        call_file.write_bytes(pickle.dumps((function, arguments, options)))
        self.run(sys.executable, "-m", "tests.cuda.stand_in.call", call_file, result_file)
        return pickle.loads(result_file.read_bytes())
