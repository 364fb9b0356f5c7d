"""The driver's hold on one model's learner: a Ray Train `fit()` in a background thread, commanded by mailbox."""

import asyncio
import contextlib
import logging
import os
import tempfile
import threading
import uuid
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from raylrl.actors.placement import role_resources
from raylrl.config.settings import Settings
from raylrl.errors import RunError, UsageError
from raylrl.learner.mailbox import Mailbox
from raylrl.records import Batch, Example
from raylrl.waiting import within

STOP_TIMEOUT_S = 10


class LearnerGroup:
    def __init__(self, name: str, settings: Settings, stop_ids: list[int] | None) -> None:
        """Without `stop_ids`, the model is a reward model."""
        self.role = f"The learner of {name}"
        self._name, self._settings, self._stop_ids = name, settings.shared(), stop_ids
        self._mailbox: Any = None
        self._fit: Future[None] = Future()
        self._failure: BaseException | None = None
        self.is_idle = False

    async def start(self) -> list[str]:
        """Returns the learner's notes once every worker has loaded the model."""
        self._mailbox = Mailbox.remote(self._settings.models[self._name].learner.workers)  # type: ignore[attr-defined]
        self._fit.set_running_or_notify_cancel()
        threading.Thread(target=self._run_fit, name=f"fit-{self._name}", daemon=True).start()
        return list(await self._answer("start_s"))

    async def step(self, batch: Batch) -> dict[str, float]:
        return dict(await self.call("step", ray.put(batch)))

    async def reply_kl(self, examples: list[Example]) -> list[float]:
        return list(await self.call("reply_kl", ray.put(examples)))

    async def check_can_write(self, marker: Path) -> None:
        """Beside `marker`. Or the trained model would go to a disk that goes away with the learner's node."""
        if not await self.call("can_see", str(marker)):
            raise UsageError(
                f"{self.role} runs on a node that cannot see {marker.parent}. "
                "Set output, or RAYLRL_STORAGE, to a folder that all nodes share."
            )

    async def call(self, command: str, *arguments: Any, deadline: str = "step_s") -> Any:
        """Runs a method of `worker.Learner` on every rank. `deadline` names one of the `timeouts` settings."""
        self.is_idle = False
        self._mailbox.send.remote((command, arguments))
        return await self._answer(deadline)

    async def stop(self) -> None:
        if self._mailbox is None:
            return
        with contextlib.suppress(TimeoutError, RayError):  # What is left ends with the driver.
            await asyncio.wait_for(self._end_workers(), STOP_TIMEOUT_S)
        ray.kill(self._mailbox)
        self._mailbox = None

    async def _end_workers(self) -> None:
        if self.is_idle:
            self._mailbox.send.remote(("stop", ()))
        else:
            handles = await self._mailbox.handles.remote()
            for handle in handles:
                ray.kill(handle)
            if not handles:
                return
        await asyncio.wait([self._fit_ended()])

    async def _answer(self, deadline: str) -> Any:
        timeout_s = getattr(self._settings.timeouts, deadline)
        answer = await within(timeout_s, self._answer_or_crash(), role=self.role, setting=f"timeouts.{deadline}")
        if isinstance(answer, RunError):
            raise type(answer)(f"{self.role}: {answer}")
        if isinstance(answer, Exception):
            raise RunError(f"{self.role} failed:\n{answer}")
        self.is_idle = True
        return answer

    async def _answer_or_crash(self) -> Any:
        # A call to the mailbox does not fail when a worker dies, but fit() does.
        answer, ended = asyncio.ensure_future(self._mailbox.answer.remote()), self._fit_ended()
        try:
            await asyncio.wait([answer, ended], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            raise RunError(f"{self.role} died. Check its node for lack of memory, and Ray's logs.\n{self._failure}")
        finally:
            answer.cancel()
            ended.cancel()

    def _fit_ended(self) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._fit)

    def _run_fit(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="raylrl-train-") as storage:
                self._trainer(storage).fit()
        except BaseException as error:
            self._failure = error
        self._fit.set_result(None)

    def _trainer(self, storage: str) -> Any:
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchConfig, TorchTrainer

        logging.getLogger("ray.train").setLevel(logging.CRITICAL)  # Its errors reach the user through ours.
        learner = self._settings.models[self._name].learner
        resources = role_resources(learner.gpus)
        arguments = self._mailbox, self._name, self._settings, self._stop_ids

        def loop() -> None:
            if not learner.gpus:
                os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed chooses its device when it is imported.
            from raylrl.learner.worker import serve

            serve(*arguments)

        return TorchTrainer(
            loop,
            torch_config=TorchConfig(timeout_s=int(self._settings.timeouts.step_s)),
            scaling_config=ScalingConfig(
                num_workers=learner.workers,
                use_gpu=learner.gpus > 0,
                resources_per_worker={name: amount for name, amount in resources.items() if amount},
            ),
            run_config=RunConfig(
                name=f"{self._name}-{uuid.uuid4().hex[:8]}",
                storage_path=storage,  # Ray Train wants one; nothing of ours goes there.
                failure_config=FailureConfig(max_failures=0),
            ),
        )
