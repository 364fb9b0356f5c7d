"""Keeps the run's state, and commits it with every learner's shards.

between two steps    each rank copies its shard to host memory
beside later steps   the ranks write; the logs are flushed; the manifest commits; older checkpoints are pruned
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from raylrl.checkpoints.manifest import Manifest, SavedModel
from raylrl.console import say
from raylrl.errors import RunError, StorageError, first_sentence
from raylrl.learner.group import LearnerGroup
from raylrl.recovery.retries import until_stored
from raylrl.report.folder import RunFolder
from raylrl.stages.history import History
from raylrl.stages.policy import Policy
from raylrl.waiting import all_of


class Checkpointer:
    def __init__(self, history: History, folder: RunFolder, policies: Sequence[Policy]) -> None:
        self._history, self._folder, self._policies = history, folder, policies
        self._settings, self._shelf = history.settings, history.shelf
        self.state = history.state
        self.reward_learners: dict[str, LearnerGroup] = {}
        self.turn = asyncio.Lock()
        """Whoever holds it may command the learners."""
        self.has_work = False
        """Whether the learners hold what `state` says. Not so while they load, or after a step has broken off."""
        self._writing: asyncio.Task[None] | None = None
        self._fault: RunError | None = None
        self._failing_since = 0.0
        self._is_owed = False
        self._copied = history.state.name if history.last else None
        """The checkpoint that was last written, or is being written."""

    @property
    def learners(self) -> dict[str, LearnerGroup]:
        return {policy.name: policy.learner for policy in self._policies} | self.reward_learners

    @property
    def can_save(self) -> bool:
        return self.has_work and all(it.is_idle and not it.loss for it in self.learners.values())

    @property
    def is_unsaved(self) -> bool:
        return self._history.last is None or self._history.state.name != self.state.name

    async def restore(self, name: str) -> None:
        """Gives a learner that has just started what the last checkpoint has for it, if anything."""
        if (last := self._history.last) and name in last.models:
            place, is_rl = self._shelf.folder_of(last.state.name, name), last.state.stage != "warmup"
            with_reference = is_rl and bool(self._settings.kl.coef) and name not in self.reward_learners
            await self.learners[name].call("restore", place, last.models[name], with_reference, deadline="start_s")

    def is_due(self, step: int) -> bool:
        return bool(self._settings.checkpoint.every) and step % self._settings.checkpoint.every == 0

    @asynccontextmanager
    async def step(self) -> AsyncIterator[None]:
        """For work that changes the learners. Within it, `advance` says how far that has taken the run."""
        await self.write_logs()
        async with self.turn:
            await self._wait_if_long_unsaved()
            before, had_work, self.has_work = self._period(), self.has_work, False
            yield
            self.has_work |= had_work
            self._is_owed |= self._period() != before
            # A slow store delays the next checkpoint, not training, unless the checkpoints' steps are to repeat.
            if self._is_owed and (self._settings.deterministic or not self._writing or self._writing.done()):
                await self.commit()

    def advance(self, **changes: Any) -> None:
        self.has_work = True
        kl_coefs = {policy.name: policy.kl_coef for policy in self._policies}
        self.state = self.state.but(**{"is_evaluated": False, "reward": None, "kl_coefs": kl_coefs} | changes)

    async def evaluated(self, reward: float | None) -> None:
        self.state = self.state.but(is_evaluated=True, reward=reward)
        async with self.turn:
            best = self._history.best_reward
            if self._copied == self.state.name or (reward is not None and (best is None or reward > best)):
                await self.commit()

    async def commit(self) -> None:
        """With the turn. Returns once the shards are copied. For a step that is saved, only its state is written."""
        if not (self._settings.checkpoint.every and self.has_work):
            return
        manifest = self._history.manifest(self.state.but(spent=self._history.budget.spent()))
        if self._copied == (name := self.state.name):
            self._writing = asyncio.create_task(self._amend(manifest, after=self._writing))
            return
        await self.settle()
        with suppress(StorageError):
            await asyncio.to_thread(self._history.lease.confirm)
        places = {it: self._shelf.folder_of(name, model) for model, it in self.learners.items()}
        await all_of(it.call("save", place, len(places)) for it, place in places.items())
        self._is_owed, self._copied = False, name
        self._writing = asyncio.create_task(self._write(manifest, self.learners))

    async def settle(self) -> None:
        """Waits for the checkpoint that is being written."""
        if self._writing:
            await asyncio.shield(self._writing)

    async def save(self) -> None:
        """With the turn. Commits the present state, and waits for that."""
        await self.settle()
        await self.commit()
        await self.settle()
        if self._fault:
            raise self._fault

    async def save_what_can_be(self) -> None:
        """Before a stop, whose own cause matters more than any fault here."""
        with suppress(RunError):
            await self.settle()
            if self.can_save:
                await self.save()
        if self._history.last:
            say(f"The last checkpoint is {self._history.state.name}.")

    async def write_logs(self) -> None:
        """Training waits for a disk that is full, as its logs would pile up in memory."""

        async def write() -> None:
            self._folder.write_backlog()

        await until_stored(write, self._settings.timeouts.storage_s)

    def _period(self) -> tuple[str, int]:
        """Each new one is owed a checkpoint, even if its first step made no update."""
        return self.state.stage, self.state.step // (self._settings.checkpoint.every or 1)

    async def _wait_if_long_unsaved(self) -> None:
        """Training on would only add to what a crash loses."""
        timeout_s = self._settings.timeouts.storage_s
        if isinstance(self._fault, StorageError) and time.monotonic() - self._failing_since > timeout_s:
            await until_stored(self.save, timeout_s)

    def _note_fault(self, name: str, error: RunError) -> None:
        if not self._fault:
            self._failing_since = time.monotonic()
            say(f"Checkpoint {name} was not written. {first_sentence(error)}")
        self._fault = error

    async def _write(self, manifest: Manifest, learners: dict[str, LearnerGroup]) -> None:
        try:
            # All to their ends, or a slow rank would go on writing into what is cleared below.
            saved = await asyncio.gather(*(it.saved() for it in learners.values()), return_exceptions=True)
            await self._commit(manifest, {name: _unless_failed(it) for name, it in zip(learners, saved, strict=True)})
        except RunError as error:
            self._note_fault(manifest.state.name, error)
            self._is_owed, self._copied = True, None
            with suppress(RunError):
                await asyncio.to_thread(self._history.clear_unfinished)

    async def _amend(self, manifest: Manifest, after: asyncio.Task[None] | None) -> None:
        if after:
            await after
        if (last := self._history.last) and last.state.name == manifest.state.name:
            try:
                await self._commit(manifest, last.models)
            except RunError as error:
                self._note_fault(manifest.state.name, error)

    async def _commit(self, manifest: Manifest, models: dict[str, SavedModel]) -> None:
        self._folder.write_backlog()
        await asyncio.to_thread(self._history.commit, manifest.but(models=models), self._folder)
        self._fault = None


def _unless_failed(outcome: SavedModel | BaseException) -> SavedModel:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
