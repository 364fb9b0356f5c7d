"""The one Ray actor class. It hosts a service: an engine, a scorer, a remote model or a rollout worker."""

import os
from importlib import import_module
from typing import Any

import ray

from raylrl.cluster.jobs import leave_uploaded_folder
from raylrl.imports import quick_imports
from raylrl.liveness import signs_of_work

MAX_CALLS_AT_ONCE = 100_000  # Requests that wait for weights must never crowd out the sync that brings them.


@ray.remote(max_concurrency=MAX_CALLS_AT_ONCE, concurrency_groups={"beside_loading": 1})
class Replica:
    """Services are named by import path, so that whoever starts one need not import torch or vLLM."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._service: Any = None
        self._calls_ended = 0

    def __repr__(self) -> str:
        return getattr(self, "_label", "Replica")

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    async def start(self, service: str, keys: dict[str, str], *arguments: Any) -> None:
        os.environ.update(keys)
        leave_uploaded_folder()
        module, _, name = service.partition(":")
        with quick_imports():
            self._service = getattr(import_module(module), name)(*arguments)
        await self._service.start()

    @ray.method(concurrency_group="beside_loading")
    async def loading_progress(self) -> object:
        """It has a thread of its own, as loading blocks the other one."""
        return signs_of_work()

    async def progress(self) -> object:
        """It changes while the calls in its queue get their turns, or while the service waits for another role."""
        return self._calls_ended, self._service.progress() if hasattr(self._service, "progress") else None

    async def health(self) -> str | None:
        """Raises or hangs unless the service is well. It may tell of a trouble that is not its own."""
        return await self._service.health() if hasattr(self._service, "health") else None

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            answer = await getattr(self._service, method)(*arguments)
        except Exception as error:  # A model's text may hold half a character, and Ray dies of sending one.
            error.args = tuple(
                it.encode(errors="backslashreplace").decode() if isinstance(it, str) else it for it in error.args
            )
            raise
        self._calls_ended += 1
        return answer
