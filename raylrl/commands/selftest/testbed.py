"""The checks' model, and their settings for the cluster at hand."""

import asyncio
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raylrl.cluster.nodes import Node, live_nodes
from raylrl.cluster.placement import wait_for_room
from raylrl.cluster.resources import Resources
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.commands.arguments import load_job
from raylrl.commands.selftest.tiny import save, tiny_model
from raylrl.tasks.job import Job
from raylrl.tasks.loading import MAIN_TASK

NODE_BOOT_S, ANSWER_S = 1800, 120
DEADLINES = "timeouts.start_s=240", "timeouts.step_s=120", "timeouts.sync_s=90", "timeouts.episode_s=120"
SHARED_GPU = 0.3


@dataclass(frozen=True)
class Testbed:
    folder: Path
    """It lies at the same path on every node."""
    gpus: int

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def dtype(self) -> str:
        """What a run would compute in on a GPU, and on a CPU what allows the tightest comparison."""
        return "auto" if self.gpus else "float32"

    @property
    def max_gap(self) -> float:
        """The mean gap between sampler and learner that rounding explains in the tiny model."""
        return 0.05 if self.gpus else 1e-4

    @property
    def usual_engine(self) -> str:
        return "vllm" if self.gpus and not why_no_vllm(self.gpus) else "transformers"

    def write_model(self) -> None:
        """Stored in bf16, as published models are. Every attention kernel takes heads of this size."""
        save(tiny_model(head_dim=64).bfloat16(), self.model)

    def model_words(self, name: str, engine: str, gpus: float) -> list[str]:
        words = [f"path={self.model}", f"dtype={self.dtype}", f"engine={engine}", f"gpus={gpus}", "max_model_len=2048"]
        if engine == "vllm":
            words += ["gpu_memory_utilization=0.1", "engine_kwargs={kv_cache_memory_bytes: 64000000, max_num_seqs: 32}"]
        return [f"models.{name}.{it}" for it in words]

    def words(self, engine: str, gpus: float) -> list[str]:
        """For the main task's policy, with this share of a GPU for its engine and for each of its learner's workers."""
        run = f"task={MAIN_TASK}", "profile=cpu", f"sync.max_gap={self.max_gap}", "sync.bucket_mb=0.03", *DEADLINES
        return [*run, *self.model_words("policy", engine, gpus), f"models.policy.learner.gpus={gpus}"]

    def job(self, engine: str, gpus: float, *words: str) -> Job:
        return load_job([*self.words(engine, gpus), *words], lambda: self.gpus)

    def two_nodes(self) -> list[Node]:
        """Two nodes that are up and can host the roles, or none."""
        nodes = [it for it in live_nodes(only_free=True) if it.resources.get("GPU" if self.gpus else "CPU", 0) >= 1]
        return nodes[:2] if len(nodes) > 1 else []

    async def make_room(self, resources: Sequence[Resources]) -> None:
        """Brings any nodes that the roles need, and gives each node the model."""
        await wait_for_room(resources, NODE_BOOT_S)
        await on_every_node(_write_missing, self.model, {it.name: it.read_bytes() for it in self.model.iterdir()})


async def on_every_node(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    task = ray.remote(num_cpus=0)(function)
    places = (NodeAffinitySchedulingStrategy(it.id, soft=False) for it in live_nodes())
    calls = gather_or_cancel(task.options(scheduling_strategy=it).remote(*arguments) for it in places)
    return await asyncio.wait_for(calls, ANSWER_S)


def why_no_vllm(gpus: int) -> str | None:
    if not util.find_spec("vllm"):
        return "vLLM is not installed"
    is_for_cpus = "cpu" in (version_of("vllm") or "cpu")  # Another CPU build goes by a name of its own.
    return None if is_for_cpus != bool(gpus) else "this build of vLLM is for other hardware"


def version_of(package: str) -> str | None:
    return next((it.version for it in metadata.distributions(name=package)), None)


def describe_node() -> dict[str, Any]:
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    cards = (
        subprocess.run(command, capture_output=True, text=True, check=False).stdout if shutil.which(command[0]) else ""
    )
    return {"cores": os.cpu_count(), "cards": cards.splitlines()}


def _write_missing(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in files.keys() - {it.name for it in folder.iterdir()}:
        (folder / name).write_bytes(files[name])
