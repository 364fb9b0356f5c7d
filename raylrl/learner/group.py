"""`LearnerGroup`: the driver's handle on the learner of one model, which is a group of Ray Train workers.

Ray Train's `fit()` blocks for as long as the workers live, so it runs in a background thread. Commands and answers pass
through a `Mailbox` actor, one command at a time. Every wait has a deadline, and ends early if a worker dies or hangs.

A learner may *take turns* on its GPUs with other parts of the run, such as the engines that sample. It then *sleeps*
between its turns, with its tensors in host memory, and may be sent commands only within `turn()`.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

import ray
from ray.exceptions import RayError

from raylrl.cluster.replica import SharedGpu, reserved_gpu
from raylrl.cluster.resources import learner_resources
from raylrl.cluster.turn_gpus import TurnGpus
from raylrl.cluster.waiting import PendingRequest, first_to_finish, gather_or_cancel, until_unhealthy, with_deadline
from raylrl.config.settings import Settings
from raylrl.errors import DamagedCheckpoint, RoleException, RoleFailure, RoleTimeout, RunError
from raylrl.learner.mailbox import RECOVERABLE_ERRORS, Mailbox
from raylrl.learner.ray_train import NODE_ID_LABEL, LearnerJob, configure_ray_train
from raylrl.liveness import STORAGE_WORK, process_activity, progress_count
from raylrl.records import Batch, Example, ForwardOutput
from raylrl.store.checkpoints import SavedModel
from raylrl.tasks.user_code import UserFunction

STOP_TIMEOUT_S = 10


class LearnerGroup:
    """The learner of the model `name`. As an async context manager, it stops the workers on leaving.

    Without `stop_ids` (the tokens that end a reply), the model is a reward model. `loss` is the user's own loss, if
    any. `turn_gpus` holds the GPUs that are used in turns, and is ignored unless this learner takes turns.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        stop_ids: list[int] | None,
        loss: UserFunction | None = None,
        turn_gpus: TurnGpus | None = None,
    ) -> None:
        self.role = f"The learner of {name}"
        """What error messages call this learner."""
        self.is_idle = False
        """Whether all workers have answered the last command, and can take another."""
        self._name = name
        # This copy lacks the task's own settings, because the workers do not load the task's code.
        self._settings = settings.without_task_settings()
        self._stop_ids = stop_ids
        self._custom_loss = loss

        # `learner=True` asks whether the model's learner takes turns, rather than its engines.
        self._turn_gpus = turn_gpus if settings.is_colocated(name, learner=True) else None
        self._shared_gpus: list[SharedGpu] = []  # If the learner takes turns, this identifies each worker's GPU.
        self._switch_lock = asyncio.Lock()  # It is held while the learner falls asleep, wakes up or begins to stop.
        self._may_be_asleep = False

        self._mailbox: Any = None
        self._workers: dict[Any, str] = {}  # This maps each worker's actor handle to the id of its node.
        self._fit: Future[None] = Future()  # It is done once Ray Train's `fit()` has ended, whether or not it failed.
        self._fit_error: BaseException | None = None
        # This task ends, with the failure as its result, when a worker dies or hangs. It is None if no worker runs.
        self._failure_watch: asyncio.Task[RunError] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    @property
    def nodes(self) -> list[str]:
        """The ids of the nodes that the workers are on, without repeats."""
        return list(dict.fromkeys(self._workers.values()))

    @property
    def gpus(self) -> float:
        """How many GPUs Ray has reserved for the workers."""
        return len(self._workers) * learner_resources(self._settings, self._name).gpus_per_process

    @property
    def failure(self) -> RunError | None:
        """The error for a worker that has died or hung, if one has. It is known even if no command is in progress."""
        if self._failure_watch is not None and self._failure_watch.done():
            return self._failure_watch.result()
        return None

    @property
    def is_ready(self) -> bool:
        """Whether the learner is healthy, and no command is in progress."""
        return self.is_idle and not self.failure

    # Starting and stopping.

    async def start(self) -> list[str]:
        """Starts the workers, waits until each has loaded the model, and returns the learner's notes for the user."""
        async with self.turn():
            await self.place()
            try:  # The workers send their first answer unasked, once they have loaded the model.
                return list(await self._answer("start_s", "loading"))
            except RoleException as error:
                # A run restarts after a RoleException, but that would only load everything again, and fail alike.
                raise RunError(str(error)) from None

    async def place(self) -> None:
        """Starts the workers if they are not running, and returns once each is on a node. They then load the model."""
        if self._turn_gpus:
            all_shared_gpus = await self._turn_gpus.wait_until_reserved()  # This waits until Ray has reserved them.
            self._shared_gpus = all_shared_gpus[: self._worker_count]
        if self._mailbox is None:
            self._launch()
        self._workers = await self._wait(self._mailbox.wait_for_workers.remote(), "start_s", "waiting for nodes")

    @property
    def _worker_count(self) -> int:
        return self._settings.models[self._name].learner.workers

    def _launch(self) -> None:
        """Starts the mailbox, the thread that runs Ray Train, and the watch over the workers."""
        configure_ray_train(self._settings)
        on_drivers_node = {NODE_ID_LABEL: ray.get_runtime_context().get_node_id()}
        mailbox_class = Mailbox.options(label_selector=on_drivers_node)  # type: ignore[attr-defined]
        self._mailbox = mailbox_class.remote(self._worker_count)

        self._fit.set_running_or_notify_cancel()  # A running future is not cancelled along with a task that awaits it.
        threading.Thread(target=self._run_fit, name=f"fit-{self._name}", daemon=True).start()
        self._save_timeout = asyncio.Future[RunError]()  # It is set if writing a checkpoint times out.
        self._failure_watch = asyncio.create_task(self._first_failure())

    def _run_fit(self) -> None:
        """Runs Ray Train until the workers have ended. This is the body of the background thread."""
        try:
            self._job().run()
        except BaseException as error:
            self._fit_error = error
        self._fit.set_result(None)

    def _job(self) -> LearnerJob:
        return LearnerJob(
            self._name, self._settings, self._mailbox, self._stop_ids, self._custom_loss, self._shared_gpus
        )

    def _fit_ended(self) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._fit)

    async def stop(self) -> None:
        """Ends the workers. An idle learner is asked to stop first, and one that is busy or has failed is killed."""
        async with self._switch_lock:
            if self._mailbox is None or self._failure_watch is None:
                return
            was_ready = self.is_ready
            workers = list(self._workers)
            self._failure_watch.cancel()
            self._failure_watch = None
            self._workers = {}

        with contextlib.suppress(TimeoutError, RayError):
            async with asyncio.timeout(STOP_TIMEOUT_S):
                if not workers:  # The group was never complete, but some of its workers may have started.
                    workers = await self._mailbox.registered_workers.remote()
                if was_ready:
                    await self._mailbox.send.remote(("stop", ()))
                    await asyncio.wait([self._fit_ended()])
        for actor in [*workers, self._mailbox]:
            ray.kill(actor)
        self._mailbox = None
        if workers:  # Ray Train holds the workers' GPUs until `fit()` has ended.
            await asyncio.wait([self._fit_ended()], timeout=STOP_TIMEOUT_S)

    # Taking turns on GPUs.

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Returns a context that waits for the learner's turn. Within it, the learner is awake and takes commands."""
        if self._turn_gpus:
            return self._turn_gpus.turns.turn_of(self)
        return contextlib.nullcontext()

    async def sleep(self, *, keeps_weights: bool = False) -> None:
        """Frees the learner's GPUs. With `keeps_weights`, the weights stay there, to be handed to the engines."""
        self._may_be_asleep = True
        await self._sleep_or_wake("sleep", keeps_weights)

    async def wake(self) -> None:
        """Moves the learner back to its GPUs, if it was put to sleep."""
        if self._may_be_asleep:
            await self._sleep_or_wake("wake")
            self._may_be_asleep = False

    async def _sleep_or_wake(self, command: str, *arguments: Any) -> None:
        """Sends "sleep" or "wake". The learner counts as idle meanwhile, so that a run that stops now still saves."""
        async with self._switch_lock:
            if self._failure_watch is None:  # The learner is not running.
                return
            if not self.is_idle:
                raise self.failure or RoleFailure(f"{self.role} cannot {command}, as its last command broke off.")
            self._mailbox.send.remote((command, arguments))
            await self._answer("step_s", command)

    async def reserved_gpus(self) -> list[SharedGpu]:
        """Returns the GPUs that Ray has reserved for the workers, in whole or in part."""
        # `__ray_call__` runs a function in an actor's process, and passes it the actor.
        calls = [worker.__ray_call__.remote(lambda actor: reserved_gpu()) for worker in self._workers]
        gpu_of_each_worker = await self._wait(gather_or_cancel(calls), "sync_s", "naming its GPUs")
        return [gpu for gpu in gpu_of_each_worker if gpu]

    # Commands.

    async def step(self, batch: Batch) -> dict[str, float]:
        """Trains on the batch, and returns the step's metrics."""
        return dict(await self.call("step", ray.put(batch)))

    async def compute_logprobs(
        self, examples: list[Example], *, minibatches: int, with_reference: bool
    ) -> list[ForwardOutput]:
        """Returns a forward pass over `examples`, packed as a step with that many `minibatches` would pack them."""
        return list(await self.call("compute_logprobs", ray.put(examples), minibatches, with_reference))

    async def restore(self, checkpoint_folder: str, saved: SavedModel, with_reference: bool) -> None:
        """Loads a checkpoint, and with `with_reference` also the reference weights of the KL penalty."""
        await self.call("restore", checkpoint_folder, saved, with_reference, timeout_key="start_s")

    async def begin_save(self, checkpoint_folder: str, learner_count: int) -> None:
        """Begins a checkpoint, and returns once each worker has copied its part. Call `wait_until_saved` next.

        `learner_count` is how many learners are saving at this moment, and so may share a node's free memory.
        """
        await self.call("save", checkpoint_folder, learner_count)

    async def wait_until_saved(self) -> SavedModel:
        """Waits until the workers have written what `begin_save` copied, and returns a description of the files.

        Call this once after each `begin_save`. The writing is in the background, so other commands may run meanwhile.
        """
        try:
            outcomes = await self._wait(
                self._mailbox.wait_for_background_outcomes.remote(), "storage_s", "writing a checkpoint"
            )
        except RoleTimeout as error:
            # The learner now counts as hung. Otherwise its late outcomes would be taken for the next checkpoint's.
            if not self._save_timeout.done():
                self._save_timeout.set_result(error)
            raise
        for outcome in outcomes:
            self._raise_if_error(outcome, "save")
        return SavedModel.merge_ranks(outcomes)

    async def call(self, command: str, *arguments: Any, timeout_key: str = "step_s") -> Any:
        """Waits for the learner's turn, has every worker run a command, and returns the first worker's answer.

        `command` names a method of `Learner` or `RewardLearner` in `raylrl.learner.worker`. `timeout_key` names the
        deadline among the `timeouts` settings.
        """
        async with self.turn():
            return await self.call_within_turn(command, *arguments, timeout_key=timeout_key)

    async def call_within_turn(
        self, command: str, *arguments: Any, timeout_key: str = "step_s", request: str | None = None
    ) -> Any:
        """Does what `call` does, for a caller that is already within `turn()`.

        `request` is what error messages call the work. By default, they use the command's name.
        """
        self.is_idle = False
        self._mailbox.send.remote((command, arguments))
        return await self._answer(timeout_key, request or command)

    async def _answer(self, timeout_key: str, request: str) -> Any:
        """Waits for the workers' answer to the last command, and returns it. An answer that is an error is raised."""
        answer = await self._wait(self._mailbox.wait_for_answer.remote(), timeout_key, request)
        # A failed weight transfer or a storage error is recoverable. After any other error, some workers may still be
        # waiting for the worker that failed.
        self.is_idle = isinstance(answer, RECOVERABLE_ERRORS) or not isinstance(answer, Exception)
        self._raise_if_error(answer, request)
        return answer

    def _raise_if_error(self, answer: Any, request: str) -> None:
        if isinstance(answer, DamagedCheckpoint):  # The caller builds its own sentence around this error's message.
            raise type(answer)(answer)
        if isinstance(answer, RunError):
            raise type(answer)(f"{self.role}: {answer}")
        if isinstance(answer, Exception):
            # When one worker dies, the others raise errors too. So this is a RoleException, after which a run restarts.
            failed_request = PendingRequest(self.role, request, self.nodes)  # This words the error.
            failure = failed_request.make_error(RoleException, "failed", f":\n{answer}")
            failure.happened_in_learner = True
            raise failure

    async def _wait(self, call: Any, timeout_key: str, request: str) -> Any:
        """Returns the result of `call`. Raises if a worker fails first, or if none makes progress within the deadline.

        `timeout_key` names the deadline among the `timeouts` settings, and errors describe the work as `request`.
        """

        async def raise_on_failure() -> None:  # A call to the mailbox does not fail by itself when a worker dies.
            assert self._failure_watch is not None
            raise await asyncio.shield(self._failure_watch)

        # The deadline starts anew whenever this function returns a new value in any worker.
        sign_of_progress: Callable[[], object] = process_activity
        if timeout_key == "storage_s":
            # A checkpoint is written while later steps run. Their activity must not pass for progress in the writing,
            # so only the count of the worker's reads and writes is watched.
            sign_of_progress = partial(progress_count, STORAGE_WORK)
        progress = partial(self._progress, sign_of_progress) if self._workers else None
        timeout_s = getattr(self._settings.timeouts, timeout_key)
        try:
            return await with_deadline(
                timeout_s,
                first_to_finish([call, raise_on_failure()]),
                role=self.role,
                setting=f"timeouts.{timeout_key}",
                request=request,
                nodes=self.nodes,
                progress=progress,
            )
        except RoleFailure as failure:
            failure.happened_in_learner = True
            raise

    async def _progress(self, sign_of_progress: Callable[[], object]) -> object:
        """Returns a value that changes when any worker makes progress. One is enough, as the rest may wait for it."""
        calls = [worker.__ray_call__.remote(lambda actor: sign_of_progress()) for worker in self._workers]
        return await gather_or_cancel(calls)

    # Watching the workers.

    async def _first_failure(self) -> RunError:
        """Waits until a worker dies, hangs or gets stuck writing a checkpoint, and returns that failure."""
        failure: RunError = await first_to_finish(
            [self._wait_for_death(), until_unhealthy(self._check_health), self._save_timeout]
        )
        if isinstance(failure, RoleFailure):
            failure.happened_in_learner = True
        return failure

    async def _wait_for_death(self) -> RunError:
        """Waits until Ray Train's `fit()` ends, as it does when a worker dies, and returns the error for that."""
        await self._fit_ended()
        return PendingRequest(self.role, nodes=self.nodes).death_error(self._fit_error)

    async def _check_health(self) -> None:
        """Pings every worker's process, and raises if one does not answer within `timeouts.health_s`."""
        checks = []
        for worker, node in self._workers.items():
            check = with_deadline(
                self._settings.timeouts.health_s,
                worker.__ray_ready__.remote(),
                role=self.role,
                setting="timeouts.health_s",
                request="a health check",
                nodes=[node],
            )
            checks.append(check)
        await gather_or_cancel(checks)
