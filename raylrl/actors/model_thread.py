"""The one thread that works on a transformers model, which leaves its actor free to answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")
POLL_S = 0.5


class ModelThread:
    def __init__(self, model: Any, threads: int) -> None:
        self._executor = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))
        self._device, self._passes = model.device, 0
        model.get_input_embeddings().register_forward_hook(self._count_pass)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, _without_gradients, work, arguments)

    async def respond(self) -> None:
        """Returns once the thread is free, or has begun another pass: a long queue is no hang."""
        passes, touch = self._passes, asyncio.ensure_future(self.run(self._touch_device))
        try:
            while not touch.done() and passes == self._passes:
                await asyncio.wait([touch], timeout=POLL_S)
            if touch.done():
                touch.result()
        finally:
            touch.cancel()

    def _touch_device(self) -> None:
        torch.zeros((), device=self._device).item()  # After a CUDA fault, this fails too.

    def _count_pass(self, *hook_arguments: Any) -> None:
        self._passes += 1


@torch.no_grad()
def _without_gradients(work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return work(*arguments)
