"""The one thread that does all work on a transformers model, which leaves the actor's event loop free to answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")
POLL_S = 0.5


class ModelThread:
    """Runs functions on one model, one at a time and in order, and can tell whether the model has hung."""

    def __init__(self, model: Any, torch_threads: int) -> None:
        """`torch_threads` is how many threads torch may use within one operation."""
        self._executor = ThreadPoolExecutor(max_workers=1, initializer=torch.set_num_threads, initargs=(torch_threads,))
        self._device = model.device
        self._forward_passes = 0
        # Every forward pass begins in the embedding.
        model.get_input_embeddings().register_forward_hook(self._count_forward_pass)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Returns `work(*arguments)`, which runs on the thread, without gradients, after all earlier work."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, _without_gradients, work, arguments)

    async def check_alive(self) -> None:
        """Returns once the thread has shown that it is not hung. If it is hung, this never returns.

        The thread shows that by doing a trivial task on the device. As the task may wait behind a long queue of work,
        beginning another forward pass counts too.
        """
        passes_before = self._forward_passes
        trivial_task = asyncio.ensure_future(self.run(self._touch_device))
        try:
            while not trivial_task.done() and self._forward_passes == passes_before:
                await asyncio.wait([trivial_task], timeout=POLL_S)
            if trivial_task.done():
                trivial_task.result()  # This raises if the task failed.
        finally:
            trivial_task.cancel()

    def _touch_device(self) -> None:
        torch.zeros((), device=self._device).item()  # This waits for the device, and raises after a CUDA fault.

    def _count_forward_pass(self, *hook_arguments: Any) -> None:
        self._forward_passes += 1


@torch.no_grad()
def _without_gradients(work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return work(*arguments)
