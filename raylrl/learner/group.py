"""The driver's handle on one model's learner: a Ray Train `fit()` in a background thread, commanded by mailbox."""

import asyncio
import contextlib
import logging
import os
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

import ray
from ray.exceptions import RayError

from raylrl.actors.cpu import KEEP_FREED_MEMORY
from raylrl.cluster.jobs import model_credentials
from raylrl.cluster.replica import SharedGpu, reserved_gpu
from raylrl.cluster.resources import learner_resources
from raylrl.cluster.turn_gpus import TurnGpus
from raylrl.cluster.waiting import Wait, gather_or_cancel, race, until_unhealthy, with_deadline
from raylrl.config.settings import Settings
from raylrl.errors import DamagedCheckpoint, RoleException, RoleFailure, RoleTimeout, RunError
from raylrl.imports import quick_imports
from raylrl.learner.mailbox import RECOVERABLE, Mailbox
from raylrl.liveness import STORAGE, process_activity, ticks
from raylrl.records import Batch, Example, ForwardOutput
from raylrl.store.checkpoints import SavedModel
from raylrl.tasks.user_code import UserFunction

STOP_TIMEOUT_S = 10


class LearnerGroup:
    def __init__(
        self,
        name: str,
        settings: Settings,
        stop_ids: list[int] | None,
        loss: UserFunction | None = None,
        turn_gpus: TurnGpus | None = None,
    ) -> None:
        """Without `stop_ids`, the model is a reward model. It needs `turn_gpus` only if it takes turns."""
        self._turn_gpus = turn_gpus if settings.takes_turns(name, learner=True) else None
        self._own_cards: list[SharedGpu] = []
        self._switching = asyncio.Lock()
        self._may_be_asleep = False
        self.role = f"The learner of {name}"
        self._name, self._settings, self._stop_ids = name, settings.shared(), stop_ids
        self._custom_loss = loss
        self._mailbox: Any = None
        self._fit: Future[None] = Future()
        self._fit_error: BaseException | None = None
        self._workers: dict[Any, str] = {}
        self._failure: asyncio.Task[RunError] | None = None
        self.is_idle = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(self._workers.values()))

    @property
    def gpus(self) -> float:
        return len(self._workers) * learner_resources(self._settings, self._name).gpus

    @property
    def failure(self) -> RunError | None:
        """Set once a worker has died or hung, even if nothing is waiting for it."""
        return self._failure.result() if self._failure and self._failure.done() else None

    @property
    def is_ready(self) -> bool:
        """Whether it is healthy, and no command is in progress."""
        return self.is_idle and not self.failure

    async def place(self) -> None:
        """Returns once every worker has its node. They go on to load."""
        if self._turn_gpus:
            self._own_cards = (await self._turn_gpus.held())[: self._settings.models[self._name].learner.workers]
        self._launch()
        self._workers = await self._wait(self._mailbox.registered.remote(), "start_s", "waiting for nodes")

    async def start(self) -> list[str]:
        """Returns the learner's notes once every worker has loaded the model."""
        async with self.turn():
            await self.place()
            try:
                return list(await self._answer("start_s", "loading"))
            except RoleException as error:  # Another try would only load as much again, and fail alike.
                raise RunError(str(error)) from None

    async def reserved_gpus(self) -> list[SharedGpu]:
        """The GPUs that Ray has reserved for its workers, in whole or in part."""
        calls = gather_or_cancel(worker.__ray_call__.remote(lambda _: reserved_gpu()) for worker in self._workers)
        return [card for card in await self._wait(calls, "sync_s", "naming its GPUs") if card]

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Within this it is awake, and takes `command`."""
        return self._turn_gpus.turns.of(self) if self._turn_gpus else contextlib.nullcontext()

    async def sleep(self, *, keeps_weights: bool = False) -> None:
        self._may_be_asleep = True
        await self._switch("sleep", keeps_weights)

    async def wake(self) -> None:
        if self._may_be_asleep:
            await self._switch("wake")
            self._may_be_asleep = False

    async def _switch(self, command: str, *arguments: Any) -> None:
        """It counts as idle meanwhile, so that a run that stops now still saves."""
        async with self._switching:
            if self._failure is None:  # It has stopped.
                return
            if not self.is_idle:
                raise self.failure or RoleFailure(f"{self.role} cannot {command}, as its last command broke off.")
            self._mailbox.send.remote((command, arguments))
            await self._answer("step_s", command)

    def _launch(self) -> None:
        if self._mailbox is not None:
            return
        # Ray Train withdraws its placement group after a minute by default, which is less than a node's boot.
        os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(self._settings.timeouts.start_s))
        os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # The driver watches, and saves first.
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")  # A stop or a restart waits for this poll.
        beside_us = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        mailbox = Mailbox.options(label_selector=beside_us)  # type: ignore[attr-defined]
        self._mailbox = mailbox.remote(self._settings.models[self._name].learner.workers)
        self._fit.set_running_or_notify_cancel()
        threading.Thread(target=self._run_fit, name=f"fit-{self._name}", daemon=True).start()
        self._stuck = asyncio.Future[RunError]()
        self._failure = asyncio.create_task(self._first_failure())

    async def step(self, batch: Batch) -> dict[str, float]:
        return dict(await self.call("step", ray.put(batch)))

    async def compute_logprobs(
        self, examples: list[Example], *, minibatches: int, with_reference: bool
    ) -> list[ForwardOutput]:
        """A forward pass over `examples`, packed as a step with that many `minibatches` would pack them."""
        return list(await self.call("compute_logprobs", ray.put(examples), minibatches, with_reference))

    async def restore(self, place: str, saved: SavedModel, with_reference: bool) -> None:
        await self.call("restore", place, saved, with_reference, timeout_key="start_s")

    async def save(self, place: str, learners: int) -> None:
        """Returns once each rank has copied its shard. `learners` is how many groups save at this moment."""
        await self.call("save", place, learners)

    async def saved(self) -> SavedModel:
        """Call it once after each `save`. Waits for the workers to write, which they do beside later commands."""
        try:
            outcomes = await self._wait(self._mailbox.outcomes.remote(), "storage_s", "writing a checkpoint")
        except RoleTimeout as error:  # It counts as hung, or its late outcomes would pass for the next checkpoint's.
            if not self._stuck.done():
                self._stuck.set_result(error)
            raise
        return SavedModel.joined([self._unless_failed(it, "save") for it in outcomes])

    async def call(self, command: str, *arguments: Any, timeout_key: str = "step_s") -> Any:
        """Runs a method of `worker.Learner` or `RewardLearner` on every rank. `timeout_key` is a key of `timeouts`."""
        async with self.turn():
            return await self.command(command, *arguments, timeout_key=timeout_key)

    async def command(
        self, command: str, *arguments: Any, timeout_key: str = "step_s", request: str | None = None
    ) -> Any:
        """Does what `call` does, for a caller that is within `turn`. Errors call the work `request`, or `command`."""
        self.is_idle = False
        self._mailbox.send.remote((command, arguments))
        return await self._answer(timeout_key, request or command)

    async def stop(self) -> None:
        async with self._switching:
            if self._mailbox is None or self._failure is None:
                return
            is_ready, workers = self.is_ready, list(self._workers)
            self._failure.cancel()
            self._failure, self._workers = None, {}
        with contextlib.suppress(TimeoutError, RayError):
            async with asyncio.timeout(STOP_TIMEOUT_S):
                workers = workers or await self._mailbox.handles.remote()
                if is_ready:
                    await self._mailbox.send.remote(("stop", ()))
                    await asyncio.wait([self._fit_ended()])
        for handle in [*workers, self._mailbox]:
            ray.kill(handle)
        self._mailbox = None
        if workers:  # Until then, Ray Train holds their GPUs.
            await asyncio.wait([self._fit_ended()], timeout=STOP_TIMEOUT_S)

    async def _answer(self, timeout_key: str, request: str) -> Any:
        answer = await self._wait(self._mailbox.answer.remote(), timeout_key, request)
        self.is_idle = isinstance(answer, RECOVERABLE) or not isinstance(answer, Exception)
        return self._unless_failed(answer, request)

    def _unless_failed(self, answer: Any, request: str) -> Any:
        if isinstance(answer, RunError):
            raise type(answer)(answer if isinstance(answer, DamagedCheckpoint) else f"{self.role}: {answer}")
        if isinstance(answer, Exception):  # It may be only what the others saw of one worker's death.
            failure = Wait(self.role, request, self.nodes).failure(RoleException, "failed", f":\n{answer}")
            failure.is_of_learner = True
            raise failure
        return answer

    async def _wait(self, call: Any, timeout_key: str, request: str) -> Any:
        async def failed() -> None:  # A call to the mailbox does not fail when a worker dies.
            assert self._failure is not None
            raise await asyncio.shield(self._failure)

        timeout_s, setting = getattr(self._settings.timeouts, timeout_key), f"timeouts.{timeout_key}"
        work = race([call, failed()])
        # A checkpoint is written beside later steps, whose work must not pass for its own.
        sign = partial(ticks, STORAGE) if timeout_key == "storage_s" else process_activity
        progress = partial(self._progress, sign) if self._workers else None
        try:
            return await with_deadline(
                timeout_s, work, role=self.role, setting=setting, request=request, nodes=self.nodes, progress=progress
            )
        except RoleFailure as failure:
            failure.is_of_learner = True
            raise

    async def _progress(self, sign: Callable[[], object]) -> object:
        """Progress in any worker counts, as the others may be waiting for that one."""
        return await gather_or_cancel(it.__ray_call__.remote(lambda worker: sign()) for it in self._workers)

    async def _first_failure(self) -> RunError:
        """Waits until a worker dies, hangs or gets stuck writing a checkpoint, and returns that failure."""
        failure: RunError = await race([self._death(), self._hang(), self._stuck])
        if isinstance(failure, RoleFailure):
            failure.is_of_learner = True
        return failure

    async def _death(self) -> RunError:
        await self._fit_ended()
        return Wait(self.role, nodes=self.nodes).death(self._fit_error)

    async def _hang(self) -> RunError:
        return await until_unhealthy(self._check_health)

    async def _check_health(self) -> None:
        check = partial(with_deadline, self._settings.timeouts.health_s, role=self.role, setting="timeouts.health_s")
        pings = ((handle.__ray_ready__.remote(), node) for handle, node in self._workers.items())
        await gather_or_cancel(check(ping, request="a health check", nodes=[node]) for ping, node in pings)

    def _fit_ended(self) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._fit)

    def _run_fit(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="raylrl-train-") as storage:
                self._trainer(storage).fit()
        except BaseException as error:
            self._fit_error = error
        self._fit.set_result(None)

    def _trainer(self, storage: str) -> Any:
        with quick_imports():
            from ray.train import FailureConfig, RunConfig
            from ray.train.torch import TorchConfig, TorchTrainer
            from ray.train.v2._internal.callbacks import DatasetsCallback

        class TrainerWithoutDatasets(TorchTrainer):
            """Batches come by mailbox, and Ray Train would start a process to manage data sets even for none."""

            def _create_default_callbacks(self) -> list[Any]:
                return [it for it in super()._create_default_callbacks() if not isinstance(it, DatasetsCallback)]

        logging.getLogger("ray.train").setLevel(logging.CRITICAL)  # Its errors reach the user through ours.
        learner = self._settings.models[self._name].learner
        credentials = model_credentials(self._settings)
        arguments = self._mailbox, self._name, self._settings, self._stop_ids, credentials, self._custom_loss
        cards = self._own_cards
        # Workers on shared cards reserve no GPU, so Ray must hide none from them, and Ray Train would choose gloo.
        environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} if cards else {}
        backend = "nccl" if cards and learner.gpus else None

        def loop() -> None:
            if not learner.gpus:
                os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed chooses its device when it is imported.
            with quick_imports():
                from raylrl.learner.worker import serve

            serve(*arguments, cards)

        return TrainerWithoutDatasets(
            loop,
            torch_config=TorchConfig(backend=backend, timeout_s=int(self._settings.timeouts.step_s)),
            scaling_config=self._scaling(),
            run_config=RunConfig(
                name=f"{self._name}-{uuid.uuid4().hex[:8]}",
                storage_path=storage,  # Ray Train wants one; nothing of ours goes there.
                worker_runtime_env={"env_vars": environment if learner.gpus else KEEP_FREED_MEMORY},
                failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),  # The driver alone restarts.
            ),
        )

    def _scaling(self) -> Any:
        """Ray Train makes this into one placement group, packed onto as few nodes as it can."""
        from ray.train import ScalingConfig

        required = learner_resources(self._settings, self._name)
        return ScalingConfig(
            num_workers=required.count,
            use_gpu=required.gpus > 0,
            resources_per_worker=required.bundle,
            label_selector=[{"ray.io/node-id": it.node} for it in self._own_cards] or required.labels or None,
        )
