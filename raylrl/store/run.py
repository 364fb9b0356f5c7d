"""A run: its folder, its lock, its checkpoints, and how far it has come. It outlasts restarts of the roles."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from raylrl.config.data import TRAIN
from raylrl.config.secrets import word_without_secrets
from raylrl.console import say
from raylrl.errors import DamagedCheckpoint, StorageError, UsageError
from raylrl.filesystem import last_name
from raylrl.models.files import EXPORT_MARKER
from raylrl.store.budget import Budget
from raylrl.store.changes import allowed_changes
from raylrl.store.checkpoints import RL, STAGES, STEP_KEYS, Checkpoint, CheckpointStore, RunState, Spent, Stage
from raylrl.store.folder import METRICS, RunFolder, source_types, storable, stored_settings
from raylrl.store.fork import fork, parent_checkpoint
from raylrl.store.inputs import input_digests
from raylrl.store.lock import RunLock
from raylrl.store.output import Output
from raylrl.store.saved_run import SavedRun
from raylrl.tasks.job import Job


class Run:
    def __init__(self, job: Job, output: Output, data_digests: Mapping[str, str] | None = None) -> None:
        """`data_digests` are by each source's key. Making a run writes nothing."""
        self.job, self.settings, self.output = job, job.settings, output
        self.checkpoints, self.lock = CheckpointStore(output.destination), RunLock(output.destination)
        self.budget = Budget(job.settings.budget, Spent())
        self.last_checkpoint: Checkpoint | None = None
        self.best_reward: float | None = None
        self._stored_settings = storable(job, job.settings.model_dump(mode="json"))
        digests = dict(data_digests or {})
        if not job.settings.eval.every:  # Then a set only keeps rows out of training, and the layout checks that.
            digests = {key: found for key, found in digests.items() if key.startswith(TRAIN)}
        self._inputs = input_digests(job, digests)
        self.doing: Callable[[], str] = lambda: "Starting"
        self.stalls: list[str] = []
        """These two are for `raylrl status`: its present phase, and what it has long waited for."""
        self._damaged: dict[str, str] = {}
        self.rewind()

    def rewind(self) -> None:
        """Forgets what has happened since the last checkpoint. `roll_back` later does the same for the files."""
        last = self.last_checkpoint
        self.state = last.state_under(self._stored_settings) if last else RunState()
        self.folder = RunFolder(self.output.local_folder, self.output.destination)

    def advance(self, **changes: Any) -> None:
        """Applies `changes` to `RunState` once a step is done, and clears `is_evaluated` and `reward` unless given."""
        self.state = self.state.replace(**{"is_evaluated": False, "reward": None} | changes)

    def end_stage(self, **changes: Any) -> None:
        """Advances to step 0 of the next stage that this job has."""
        skipped = [] if self.job.untrained_reward_model() else ["reward_model"]
        later = STAGES[STAGES.index(self.state.stage) + 1 :]
        self.advance(stage=next(it for it in later if it not in skipped), step=0, **changes)

    def is_past(self, stage: Stage) -> bool:
        return STAGES.index(self.state.stage) > STAGES.index(stage)

    def sync_due(self, step: int) -> bool:
        """Checkpoint steps sync too, so that a resumed run and an unbroken one sample from the same weights."""
        return any(every and step % every == 0 for every in (self.settings.sync.every, self.settings.checkpoint.every))

    @property
    def is_saved(self) -> bool:
        return bool(self.last_checkpoint and self.last_checkpoint.state.name == self.state.name)

    def resume_point(self) -> str:
        return (
            f"checkpoint {self.last_checkpoint.state.name}"
            if self.last_checkpoint
            else self.settings.start_from or "the beginning"
        )

    def is_exported(self) -> bool:
        """Whether final/ holds the last checkpoint's weights."""
        store, markers = self.output.store, [f"final/{name}/{EXPORT_MARKER}" for name in self.job.task.policies]
        step = self.last_checkpoint.state.step if self.last_checkpoint else 0
        return all(store.has(it) and json.loads(store.read(it)).get("step") == step for it in markers)

    def find_checkpoint(self) -> list[str]:
        """Rewinds to the last whole checkpoint, and changes no file. Returns how the settings differ from its own."""
        self.last_checkpoint = last = self.checkpoints.latest(self._damaged)
        self.rewind()
        if last is None:
            if self.output.store.sizes("final") or self._ran_with_checkpoints_off():
                raise UsageError(
                    f"{self.output.destination} already exists, with no checkpoint to resume. Choose another."
                )
            if self.settings.start_from:
                parent_checkpoint(self.settings.start_from, self._stored_settings, self._inputs)
            return []
        steps = self.settings.steps
        if last.state.stage == RL and steps is not None and steps < last.state.step:
            raise UsageError(
                f"steps is {steps}, and this run has made {last.state.step}. `raylrl export` gives a kept step."
            )
        try:
            return allowed_changes(last, self._stored_settings, self._inputs)
        except UsageError:
            if last.state.step or self._has_made_a_step():
                raise
        say("This run never made a step, so it starts again under the new settings.")
        self.last_checkpoint = None
        self.rewind()
        return []

    def skip_damaged_checkpoint(self, error: DamagedCheckpoint) -> None:
        """The last checkpoint did not load, so the one before takes its place."""
        assert self.last_checkpoint is not None
        self._damaged[self.last_checkpoint.state.name] = str(error)
        self.find_checkpoint()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps any other run out of the output, and finds where this one resumes."""
        self.budget = Budget(self.settings.budget, self.lock.acquire())
        try:
            with self.lock.renewed(lambda: {"spent": self.budget.spent(), "doing": [self.doing(), *self.stalls]}):
                if self.settings.start_from:
                    self._fork(self.settings.start_from)
                changes = self.find_checkpoint()
                self.budget = Budget(self.settings.budget, self.budget.spent(), self.state.spent)
                if self.last_checkpoint:
                    say(f"Resuming from {self.resume_point()}.{''.join(f' {it}.' for it in changes)}")
                with self.output.mirrored(may_write=lambda: not self.lock.is_lost):
                    yield
        except (Exception, KeyboardInterrupt) as cause:
            if self.last_checkpoint and not isinstance(cause, UsageError):
                self.say_how_to_resume()
            raise
        finally:
            self.lock.remove_if_alone()

    def roll_back(self) -> None:
        """Deletes what was written after the last checkpoint. Call it only once that checkpoint has loaded."""
        self.lock.confirm()
        self.checkpoints.clear_after(self.last_checkpoint.state.name if self.last_checkpoint else None)
        self._damaged.clear()
        self.output.roll_back(self.state)
        self.best_reward = (self.checkpoints.best() or (None, None))[1]

    def new_checkpoint(self) -> Checkpoint:
        """Of the present state. Its models are added once the learners have written them."""
        state, policies = self.state.replace(spent=self.budget.spent()), list(self.job.task.policies)
        return Checkpoint(
            state=state, settings=self._stored_settings, inputs=self._inputs, policies=policies, models={}
        )

    def commit(self, checkpoint: Checkpoint) -> None:
        """Call it once the shards are written. The logs are flushed first, so it is never ahead of them."""
        self.lock.confirm()
        self.output.flush(self.folder)
        self.checkpoints.commit(checkpoint)
        self.last_checkpoint = checkpoint
        try:
            self.best_reward = (self.checkpoints.best() or (None, None))[1]
            self.checkpoints.prune(self.settings.checkpoint.keep)
        except StorageError as error:
            say(f"Older checkpoints were not pruned. {error}")

    def clear_unfinished(self) -> None:
        self.lock.confirm()
        self.checkpoints.clear_unfinished()

    def say_how_to_resume(self) -> None:
        job, words = self.job, []
        if not self.output.store.has("run.json") or storable(job, job.asked) != job.asked:
            for word in job.words:
                if not word.removeprefix("--").startswith("output="):
                    words.append(word_without_secrets(word, type(job.settings), source_types(job)))
        command = shlex.join(["raylrl", "run", *words, f"output={self.output.destination}"])
        say(f"To resume: {command}")

    def _fork(self, start_from: str) -> None:
        """Copies that checkpoint, unless the output holds a run. A fork that failed before it began is made anew."""
        begun, last = stored_settings(self.output.destination), self.checkpoints.latest()
        if not begun and (not last or last.settings.get("start_from")):
            self.checkpoints.clear_after(None)
            say(f"Forking {start_from}.")
            fork(start_from, self.output.destination, self._stored_settings, self._inputs)
        elif last_name(begun.get("start_from") or "") != last_name(start_from):
            raise UsageError(
                f"{self.output.destination} holds a run that did not start from {start_from}. Choose another."
            )

    def _has_made_a_step(self) -> bool:
        lines = SavedRun(self.output.destination).metrics
        return bool(self.output.store.sizes("final")) or any(it.get(key) for it in lines for key in STEP_KEYS.values())

    def _ran_with_checkpoints_off(self) -> bool:
        earlier = stored_settings(self.output.destination).get("checkpoint", {})
        return earlier.get("every") == 0 and self.output.store.has(METRICS)
