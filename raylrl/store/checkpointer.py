"""Saves a run's state together with every learner's weights, while training goes on.

A learner is the group of processes (ranks) that trains one model. A checkpoint exists once it is *committed*, which
means that its checkpoint.json is written. A checkpoint is made in two phases:

    between two steps    each rank copies its shard of the weights and moments to host memory
    during later steps   the ranks write their shards, the logs are flushed, the checkpoint is committed, and older
                         checkpoints are pruned

A checkpoint is right only if the weights are exactly those that `run.state` describes. `weights_match_state` says
whether they are, and nothing is saved while it is false.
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

Period = tuple[str, int]
"""A stage of the run, and how many whole intervals of `checkpoint.every` steps are done in that stage."""


class Saveable(Protocol):
    """What a checkpoint needs of a learner, such as a `LearnerGroup`."""

    @property
    def is_ready(self) -> bool:
        """Returns whether the learner is running, and can take a command."""

    async def begin_save(self, place: str, learners: int) -> None:
        """Copies the shards to host memory, and begins to write them to the folder `place`.

        `learners` is the number of learners that are saving at the same time.
        """

    async def wait_until_saved(self) -> SavedModel:
        """Waits until the shards of the last `begin_save` are written, and returns their record."""

    async def restore(self, place: str, saved: SavedModel, with_reference: bool) -> None:
        """Loads the shards in the folder `place`, and the weights of the KL reference too if `with_reference`."""


class Checkpointer:
    """Decides when a run is saved, and keeps saves and training steps out of each other's way."""

    def __init__(self, run: Run, learners: Callable[[], Mapping[str, Saveable]]) -> None:
        """`learners` returns the present learners by model name. They change from stage to stage."""
        self._run = run
        self._settings = run.settings
        self._learners = learners
        self.lock = asyncio.Lock()
        """Whoever commands the learners holds this, so that no checkpoint is taken in the middle of a step."""
        self.weights_match_state = False
        """Whether the learners' weights are those of `run.state`.

        This is false while the weights load, during an update, and after an update that failed before it was recorded.
        """
        self._writing: asyncio.Task[None] | None = None
        """The task that writes the newest checkpoint in the background."""
        self._error: RunError | None = None
        """Why the last attempt to write a checkpoint failed. It is None once one has been committed."""
        self._failing_since = 0.0
        """The `time.monotonic()` of the first of the present series of failed writes."""
        # The period and the name of the newest checkpoint, which may still be being written. Both become None if the
        # write fails, so that the next step tries again.
        self._saved_period: Period | None = self._period()
        self._saved_name = run.state.name if run.last_checkpoint else None

    @property
    def can_save(self) -> bool:
        """Returns whether a checkpoint could be taken at this moment."""
        return self.weights_match_state and all(learner.is_ready for learner in self._learners().values())

    async def restore(self, name: str) -> None:
        """Loads the model `name` from the last checkpoint into its new learner, if the checkpoint has that model."""
        checkpoint = self._run.last_checkpoint
        if checkpoint is None or name not in checkpoint.models:
            return
        # A checkpoint may also hold a reward model. Only a policy has a KL reference, which is taken at the end of the
        # supervised warm-up.
        is_policy = name in checkpoint.policies
        has_reference = is_policy and checkpoint.state.stage != "warmup" and bool(self._settings.kl.coef)
        place = self._run.checkpoints.model_folder(checkpoint.state.name, name)
        await self._learners()[name].restore(place, checkpoint.models[name], has_reference)

    @asynccontextmanager
    async def blocking_checkpoints(self) -> AsyncIterator[None]:
        """Blocks checkpoints during work that may change the learners' weights.

        Within the context, call `run.advance_state` as soon as an update is complete, to record it in `run.state`.

        Afterwards, whether the run can be saved depends on how the work ended:

            an update was recorded    yes, even if an error came after that, as from a failed weight sync
            none was, and no error    as before, because the work changed nothing that `run.state` describes
            none was, and an error    no, because the weights may be half updated
        """
        await self.write_logs()
        async with self.lock:
            await self._wait_if_long_unsaved()
            matched_before = self.weights_match_state
            self.weights_match_state = False
            self._run.begin_update()  # This clears `has_recorded_update`, which `advance_state` sets.
            try:
                yield
                self.weights_match_state = matched_before
            finally:
                if self._run.has_recorded_update:
                    self.weights_match_state = True

    async def save_if_due(self) -> None:
        """Begins a checkpoint if the run has entered a new period.

        While the last checkpoint is still being written, the next one is put off, so that a slow store does not delay
        training. A deterministic run waits instead, as it must save the same steps every time.
        """
        if self._period() == self._saved_period:
            return
        is_still_writing = self._writing is not None and not self._writing.done()
        if is_still_writing and not self._settings.deterministic:
            return
        async with self.lock:
            await self.begin_save()

    async def save_if_best(self, step: int, reward: float | None) -> None:
        """Records an evaluation's `reward` in the checkpoint of `step`.

        If that step has no checkpoint, it is saved only if its reward is the best so far.
        """
        run = self._run
        if run.state.step != step:  # The step made no update, so the run's state is still that of an earlier step.
            return
        run.state = run.state.replace(is_evaluated=True, reward=reward)
        async with self.lock:
            is_best = reward is not None and (run.best_reward is None or reward > run.best_reward)
            has_checkpoint = self._saved_name == run.state.name
            if is_best or has_checkpoint:
                await self.begin_save()

    async def begin_save(self) -> None:
        """Returns once the shards are copied, and writes them in the background. The caller holds `lock`.

        Nothing is saved if checkpoints are off, or if the weights do not match the run's state.
        """
        if not self._settings.checkpoint.every or not self.weights_match_state:
            return
        checkpoint = self._run.new_checkpoint()
        name = checkpoint.state.name
        if self._saved_name == name:  # This step's shards exist already, so only checkpoint.json is written again.
            self._writing = asyncio.create_task(self._rewrite_state(checkpoint, after=self._writing))
            return
        await self.wait_for_write()
        # This raises if another run has taken the output over. A store that fails is reported by the write itself.
        with suppress(StorageError):
            await asyncio.to_thread(self._run.lock.check_still_held)
        learners = self._learners()
        copies = []
        for model_name, learner in learners.items():
            place = self._run.checkpoints.model_folder(name, model_name)
            copies.append(learner.begin_save(place, len(learners)))
        await gather_or_cancel(copies)
        self._saved_period = self._period()
        self._saved_name = name
        self._writing = asyncio.create_task(self._write(checkpoint, learners))

    async def wait_for_write(self) -> None:
        """Waits for any checkpoint that is being written. Cancelling this wait does not cancel the write."""
        if self._writing:
            await asyncio.shield(self._writing)

    async def save(self) -> None:
        """Returns once the present state is committed, and raises if that fails. The caller holds `lock`."""
        await self.wait_for_write()
        await self.begin_save()
        await self.wait_for_write()
        if self._error:
            raise self._error

    async def save_before_stop(self) -> None:
        """Saves the run if it can. A failure is not raised, as the cause of the stop matters more."""
        with suppress(RunError):
            await self.wait_for_write()
            if self.can_save:
                await self.save()
        if self._run.last_checkpoint:
            say(f"The last checkpoint is {self._run.last_checkpoint.state.name}.")

    async def write_logs(self) -> None:
        """Writes the logs that the disk has refused so far.

        While the disk is full, training waits here, as the logs would otherwise pile up in memory.
        """

        async def write() -> None:
            self._run.folder.write_backlog()

        await retry_until_stored(write, self._settings.timeouts.storage_s)

    def _period(self) -> Period:
        """Returns the run's present period.

        A checkpoint is due whenever the period changes. With `checkpoint.every=10`, for example, if step 10 makes no
        update, then step 11 is saved in its place.
        """
        state = self._run.state
        interval = self._settings.checkpoint.every or 1  # 0 turns checkpoints off, and cannot be divided by.
        return state.stage, state.step // interval

    async def _wait_if_long_unsaved(self) -> None:
        """Waits until a checkpoint is written, if writes have been failing for longer than `timeouts.storage_s`.

        Further steps would only add to the work that a crash loses.
        """
        if not isinstance(self._error, StorageError):
            return
        timeout_s = self._settings.timeouts.storage_s
        if time.monotonic() - self._failing_since > timeout_s:
            await retry_until_stored(self.save, timeout_s)

    async def _write(self, checkpoint: Checkpoint, learners: Mapping[str, Saveable]) -> None:
        """Commits the checkpoint once every learner has written its shards. After a failure, it removes the shards."""
        try:
            # Every learner is waited for, or a slow one would go on writing into the folder that is cleared below.
            outcomes = await asyncio.gather(
                *[learner.wait_until_saved() for learner in learners.values()], return_exceptions=True
            )
            saved_models = {}
            for model_name, outcome in zip(learners, outcomes, strict=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                saved_models[model_name] = outcome
            await self._commit(checkpoint.replace(models=saved_models))
        except RunError as error:
            self._note_failure(checkpoint.state.name, error)
            self._saved_period = None
            self._saved_name = None
            with suppress(RunError):
                await asyncio.to_thread(self._run.clear_unfinished)

    async def _rewrite_state(self, checkpoint: Checkpoint, after: asyncio.Task[None] | None) -> None:
        """Commits a step's checkpoint again with a newer state, such as one that has the step's evaluation.

        `after` is the task that writes that step's shards. If it fails, nothing is committed.
        """
        if after:
            await after
        last_checkpoint = self._run.last_checkpoint
        if last_checkpoint is None or last_checkpoint.state.name != checkpoint.state.name:
            return
        try:
            await self._commit(checkpoint.replace(models=last_checkpoint.models))
        except RunError as error:
            self._note_failure(checkpoint.state.name, error)

    async def _commit(self, checkpoint: Checkpoint) -> None:
        self._run.folder.write_backlog()
        await asyncio.to_thread(self._run.commit, checkpoint)
        self._error = None

    def _note_failure(self, name: str, error: RunError) -> None:
        """Keeps the error, and tells the user of the first failure in a row."""
        if not self._error:
            self._failing_since = time.monotonic()
            say(f"Checkpoint {name} was not written. {first_sentence(error)}")
        self._error = error
