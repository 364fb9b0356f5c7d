"""The driver's hold on one model's learner: a Ray Train `fit()` in a background thread, commanded by mailbox."""

import asyncio
import contextlib
import logging
import os
import tempfile
import threading
import uuid
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError

from raylrl.cluster.claims import learner_claim
from raylrl.cluster.keys import keys_for_models
from raylrl.config.settings import Settings
from raylrl.errors import RunError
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

    async def place(self) -> None:
        """Returns once every worker has its node. They go on to load."""
        self._launch()
        placed = self._unless_it_dies(self._mailbox.enrolled.remote())
        await within(self._settings.timeouts.start_s, placed, role=self.role, setting="timeouts.start_s")

    async def start(self) -> list[str]:
        """Returns the learner's notes once every worker has loaded the model."""
        self._launch()
        return list(await self._answer("start_s"))

    def _launch(self) -> None:
        if self._mailbox is not None:
            return
        # Ray Train withdraws its placement group after a minute by default, which is less than a node's boot.
        os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(self._settings.timeouts.start_s))
        beside_us = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        mailbox = Mailbox.options(label_selector=beside_us)  # type: ignore[attr-defined]
        self._mailbox = mailbox.remote(self._settings.models[self._name].learner.workers)
        self._fit.set_running_or_notify_cancel()
        threading.Thread(target=self._run_fit, name=f"fit-{self._name}", daemon=True).start()

    async def step(self, batch: Batch) -> dict[str, float]:
        return dict(await self.call("step", ray.put(batch)))

    async def reply_kl(self, examples: list[Example]) -> list[float]:
        return list(await self.call("reply_kl", ray.put(examples)))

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
        work = self._unless_it_dies(self._mailbox.answer.remote())
        answer = await within(timeout_s, work, role=self.role, setting=f"timeouts.{deadline}")
        if isinstance(answer, RunError):
            raise type(answer)(f"{self.role}: {answer}")
        if isinstance(answer, Exception):
            raise RunError(f"{self.role} failed:\n{answer}")
        self.is_idle = True
        return answer

    async def _unless_it_dies(self, call: Any) -> Any:
        # A call to the mailbox does not fail when a worker dies, but fit() does.
        answer, ended = asyncio.ensure_future(call), self._fit_ended()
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
        from ray.train import FailureConfig, RunConfig
        from ray.train.torch import TorchConfig, TorchTrainer

        logging.getLogger("ray.train").setLevel(logging.CRITICAL)  # Its errors reach the user through ours.
        learner = self._settings.models[self._name].learner
        arguments = self._mailbox, self._name, self._settings, self._stop_ids, keys_for_models(self._settings)

        def loop() -> None:
            if not learner.gpus:
                os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed chooses its device when it is imported.
            from raylrl.learner.worker import serve

            serve(*arguments)

        return TorchTrainer(
            loop,
            torch_config=TorchConfig(timeout_s=int(self._settings.timeouts.step_s)),
            scaling_config=self._scaling(),
            run_config=RunConfig(
                name=f"{self._name}-{uuid.uuid4().hex[:8]}",
                storage_path=storage,  # Ray Train wants one; nothing of ours goes there.
                failure_config=FailureConfig(max_failures=0),
            ),
        )

    def _scaling(self) -> Any:
        """Ray Train makes this into one placement group, packed onto as few nodes as it can."""
        from ray.train import ScalingConfig

        claim = learner_claim(self._settings, self._name)
        return ScalingConfig(
            num_workers=claim.count,
            use_gpu=claim.gpus > 0,
            resources_per_worker=claim.resources,
            label_selector=claim.labels or None,
        )
