"""Saves a run's state together with every learner's weights, while training goes on.

between two steps    each rank copies its shard to host memory
beside later steps   the ranks write; the logs are flushed; checkpoint.json commits; older checkpoints are pruned
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from raylrl.cluster.waiting import gather_or_cancel
from raylrl.console import say
from raylrl.errors import RunError, StorageError, first_sentence
from raylrl.filesystem import retry_until_stored
from raylrl.store.checkpoints import Checkpoint, SavedModel
from raylrl.store.run import Run


class Saveable(Protocol):
    """What a checkpoint needs of a `LearnerGroup`."""

    @property
    def is_ready(self) -> bool: ...

    async def save(self, place: str, learners: int) -> None: ...

    async def saved(self) -> SavedModel: ...

    async def restore(self, place: str, saved: SavedModel, with_reference: bool) -> None: ...


class Checkpointer:
    def __init__(self, run: Run, learners: Callable[[], Mapping[str, Saveable]]) -> None:
        """`learners` gives the present ones by model name, as they change between stages."""
        self._run, self._settings, self._learners = run, run.settings, learners
        self.lock = asyncio.Lock()
        """Whoever commands the learners holds this, so that no checkpoint is taken in the middle of a step."""
        self.matches_state = False
        """Whether the learners' weights are those of `run.state`. Not while they load, or after a step broke off."""
        self._writing: asyncio.Task[None] | None = None
        self._error: RunError | None = None
        self._failing_since = 0.0
        self._saved_period: tuple[str, int] | None = self._period()
        self._saved_name = run.state.name if run.last_checkpoint else None  # It may still be being written.

    @property
    def can_save(self) -> bool:
        return self.matches_state and all(it.is_ready for it in self._learners().values())

    async def restore(self, name: str) -> None:
        """Gives a learner that has just started what the last checkpoint has for it, if anything."""
        if (last := self._run.last_checkpoint) and name in last.models:
            has_reference = last.state.stage != "warmup" and bool(self._settings.kl.coef) and name in last.policies
            place = self._run.checkpoints.folder_of(last.state.name, name)
            await self._learners()[name].restore(place, last.models[name], has_reference)

    @asynccontextmanager
    async def holding_saves(self) -> AsyncIterator[None]:
        """Around work that changes the learners. Call `run.advance` within it, once the change is whole."""
        await self.write_logs()
        async with self.lock:
            await self._wait_if_long_unsaved()
            state, matched, self.matches_state = self._run.state, self.matches_state, False
            try:
                yield
                self.matches_state = matched
            finally:
                self.matches_state |= self._run.state is not state

    async def save_if_due(self) -> None:
        """A slow store delays the next checkpoint and not training, unless the run must be repeatable."""
        is_free = self._settings.deterministic or not self._writing or self._writing.done()
        if self._period() != self._saved_period and is_free:
            async with self.lock:
                await self.begin_save()

    async def save_if_best(self, step: int, reward: float | None) -> None:
        """Adds the reward to this step's checkpoint. If the step has none and is the best so far, it gets one."""
        run = self._run
        if run.state.step != step:  # The step made no update, so the run's state is still that of an earlier one.
            return
        run.state = run.state.replace(is_evaluated=True, reward=reward)
        async with self.lock:
            is_best = reward is not None and (run.best_reward is None or reward > run.best_reward)
            if is_best or self._saved_name == run.state.name:
                await self.begin_save()

    async def begin_save(self) -> None:
        """Returns once the shards are copied, and writes them in the background. The caller holds the lock."""
        if not (self._settings.checkpoint.every and self.matches_state):
            return
        checkpoint, name = self._run.new_checkpoint(), self._run.state.name
        if self._saved_name == name:
            self._writing = asyncio.create_task(self._rewrite_state(checkpoint, after=self._writing))
            return
        await self.written()
        with suppress(StorageError):
            await asyncio.to_thread(self._run.lock.confirm)
        learners, store = self._learners(), self._run.checkpoints
        await gather_or_cancel(it.save(store.folder_of(name, model), len(learners)) for model, it in learners.items())
        self._saved_period, self._saved_name = self._period(), name
        self._writing = asyncio.create_task(self._write(checkpoint, learners))

    async def written(self) -> None:
        """Waits for the checkpoint that is being written, if there is one."""
        if self._writing:
            await asyncio.shield(self._writing)

    async def save(self) -> None:
        """Returns once the present state is committed, or raises. The caller holds the lock."""
        await self.written()
        await self.begin_save()
        await self.written()
        if self._error:
            raise self._error

    async def save_before_stop(self) -> None:
        """Raises nothing, as the cause of the stop matters more than any failure here."""
        with suppress(RunError):
            await self.written()
            if self.can_save:
                await self.save()
        if last := self._run.last_checkpoint:
            say(f"The last checkpoint is {last.state.name}.")

    async def write_logs(self) -> None:
        """Training waits for a disk that is full, as its logs would pile up in memory."""

        async def write() -> None:
            self._run.folder.write_backlog()

        await retry_until_stored(write, self._settings.timeouts.storage_s)

    def _period(self) -> tuple[str, int]:
        """A checkpoint is due whenever this changes, so one is not missed if its own step made no update."""
        return self._run.state.stage, self._run.state.step // (self._settings.checkpoint.every or 1)

    async def _wait_if_long_unsaved(self) -> None:
        """If checkpoints have failed for long, training stops until one works: more steps would be more to lose."""
        timeout_s = self._settings.timeouts.storage_s
        if isinstance(self._error, StorageError) and time.monotonic() - self._failing_since > timeout_s:
            await retry_until_stored(self.save, timeout_s)

    async def _write(self, checkpoint: Checkpoint, learners: Mapping[str, Saveable]) -> None:
        try:
            # Every learner is waited for, or a slow one would go on writing into what is cleared below.
            saved = await asyncio.gather(*(it.saved() for it in learners.values()), return_exceptions=True)
            if error := next((it for it in saved if isinstance(it, BaseException)), None):
                raise error
            await self._commit(checkpoint.replace(models=dict(zip(learners, saved, strict=True))))
        except RunError as error:
            self._note_failure(checkpoint.state.name, error)
            self._saved_period = self._saved_name = None
            with suppress(RunError):
                await asyncio.to_thread(self._run.clear_unfinished)

    async def _rewrite_state(self, checkpoint: Checkpoint, after: asyncio.Task[None] | None) -> None:
        """For a step whose weights are saved already."""
        if after:
            await after
        if (last := self._run.last_checkpoint) and last.state.name == checkpoint.state.name:
            try:
                await self._commit(checkpoint.replace(models=last.models))
            except RunError as error:
                self._note_failure(checkpoint.state.name, error)

    async def _commit(self, checkpoint: Checkpoint) -> None:
        self._run.folder.write_backlog()
        await asyncio.to_thread(self._run.commit, checkpoint)
        self._error = None

    def _note_failure(self, name: str, error: RunError) -> None:
        if not self._error:
            self._failing_since = time.monotonic()
            say(f"Checkpoint {name} was not written. {first_sentence(error)}")
        self._error = error
