"""A run as the driver holds it: its folder, its lock, its checkpoints, and how far it has come.

The driver is the process that commands the run's actors: the learners, which train, and the engines, which sample. One
`Run` outlasts every restart of those actors. The output is the folder or bucket that holds the run's files:
`output.destination` is its path or URL, and `output.store` reads the files in it. The driver writes its own files in
`output.local_folder`. That is the output itself, or for a bucket, a folder from which the files are uploaded.

A job is the run's task together with its resolved settings, and `job.roles` says which models and stages the job has. A
fork is a run that starts from a copy of another run's checkpoint. A checkpoint stores its stage as "warmup",
"reward_model", or `MAIN_STAGE` for RL, SFT and DPO alike. A checkpoint is named for its stage and step, and that
name is `state.name`. What a run has *spent* is its hours, GPU hours and judges' tokens, which `budget.*` limits.
"""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from raylrl.config.data import DATA_TRAIN_KEY
from raylrl.config.secrets import mask_secret_word
from raylrl.console import say
from raylrl.errors import DamagedCheckpoint, StorageError, UsageError
from raylrl.filesystem import base_name
from raylrl.models.files import EXPORT_METADATA_FILE
from raylrl.store.budget import Budget
from raylrl.store.changes import check_resume_changes
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import MAIN_STAGE, STAGES, STEP_KEY_BY_STAGE, Checkpoint, RunState, Spent, StageName
from raylrl.store.folder import (
    METRICS_FILE,
    RUN_JSON_FILE,
    RunFolder,
    mask_job_secrets,
    settings_types_by_source,
    stored_settings,
)
from raylrl.store.fork import copy_parent_checkpoint, open_parent_checkpoint
from raylrl.store.inputs import input_digests
from raylrl.store.lock import RunLock
from raylrl.store.output import Output
from raylrl.store.saved_run import SavedRun
from raylrl.tasks.job import Job
from raylrl.tasks.stages import Stage

# The names under which checkpoints store the stages that come before a run's main one.
EARLY_STAGE_NAMES: dict[Stage, StageName] = {Stage.WARMUP: "warmup", Stage.REWARD_MODEL: "reward_model"}


class Run:
    """One training run. Making a `Run` writes nothing. Its `locked` takes the output, and finds where to resume."""

    state: RunState
    """How far the run has come, which may be further than its last checkpoint."""
    folder: RunFolder
    """Writes the driver's files, such as metrics and samples. A rewind replaces it, to drop any writes still queued."""

    def __init__(self, job: Job, output: Output, data_digests: Mapping[str, str] | None = None) -> None:
        """`data_digests` has a digest of each source of rows (a file or data set), by a key such as `data.train`."""
        self.job = job
        self.settings = job.settings
        self.output = output
        self.checkpoints = CheckpointStore(output.destination)
        self.lock = RunLock(output.destination)
        self.budget = Budget(job.settings.budget, Spent())  # `locked` adds what was spent before this start.
        self.last_checkpoint: Checkpoint | None = None
        self.best_reward: float | None = None
        """The best value that any checkpoint has of the metric `checkpoint.best_by`, negated if lower is better."""
        self.has_recorded_update = False
        """Whether `advance_state` has been called since the last `begin_update`."""
        self.current_phase: Callable[[], str] = lambda: "Starting"
        """Returns the run's present phase, for `raylrl status`."""
        self.stall_messages: list[str] = []
        """A sentence for each thing that the run has been waiting for unusually long. `raylrl status` shows them."""

        self._stored_settings = mask_job_secrets(job, job.settings.model_dump(mode="json"))
        digests = dict(data_digests or {})
        # Without evaluations, the only effect of `data.eval` is to keep its rows out of training. A resume checks which
        # rows are trained on anyway, so the digests of `data.eval` are left out.
        if not job.settings.eval.every:
            digests = {key: digest for key, digest in digests.items() if key.startswith(DATA_TRAIN_KEY)}
        self._inputs = input_digests(job, digests)
        """Digests of the run's rows, prompts and models. A resume compares them with those in its checkpoint."""
        self._damaged: dict[str, str] = {}
        """By name, the fault of each checkpoint that has failed to load."""
        self.rewind_state()

    def rewind_state(self) -> None:
        """Forgets what has happened since the last checkpoint. `roll_back` later does the same for the files."""
        if self.last_checkpoint:
            # This is the checkpoint's state, but without its adapted KL coefficients if `kl.coef` has changed.
            self.state = self.last_checkpoint.state_to_resume_with(self._stored_settings)
        else:
            self.state = RunState()
        self.folder = RunFolder(self.output.local_folder, self.output.destination)

    def begin_update(self) -> None:
        """Notes that the learners' weights are about to change. `state` lags behind them until `advance_state`."""
        self.has_recorded_update = False

    def advance_state(self, **changes: Any) -> None:
        """Records a finished step by setting the fields in `changes` on `state`.

        The new step counts as not yet evaluated, unless `changes` says otherwise. The field `reward` is the step's
        value of the metric `checkpoint.best_by`, negated if lower is better, so it is None until that evaluation.
        """
        not_evaluated = {"is_evaluated": False, "reward": None}
        self.state = self.state.replace(**(not_evaluated | changes))
        self.has_recorded_update = True

    @property
    def stage(self) -> Stage:
        """The stage that the run is in."""
        for stage, stored_name in EARLY_STAGE_NAMES.items():
            if self.state.stage == stored_name:
                return stage
        return self.job.roles.main_stage

    def end_stage(self, **changes: Any) -> None:
        """Advances to step 0 of the next stage that this job has."""
        names_in_job = [EARLY_STAGE_NAMES.get(stage, MAIN_STAGE) for stage in self.job.roles.stages]
        later_names = STAGES[STAGES.index(self.state.stage) + 1 :]
        next_name = next(name for name in later_names if name in names_in_job)
        self.advance_state(stage=next_name, step=0, **changes)

    def is_sync_due(self, step: int) -> bool:
        """Returns whether the engines get the learners' weights after this step.

        A step with a checkpoint syncs too, so that a resumed run and an unbroken one sample from the same weights.
        """
        intervals = (self.settings.sync.every, self.settings.checkpoint.every)
        return any(step % interval == 0 for interval in intervals if interval)  # An interval of 0 means never.

    @property
    def is_step_saved(self) -> bool:
        """Returns whether the last checkpoint is of the present step."""
        return self.last_checkpoint is not None and self.last_checkpoint.state.name == self.state.name

    def resume_point(self) -> str:
        """Returns a phrase for where the run would go on from, such as "checkpoint step-000012"."""
        if self.last_checkpoint:
            return f"checkpoint {self.last_checkpoint.state.name}"
        return self.settings.start_from or "the beginning"

    def is_exported(self) -> bool:
        """Returns whether final/ holds the last checkpoint's weights of every policy."""
        step = self.last_checkpoint.state.step if self.last_checkpoint else 0
        for policy in self.job.roles.trained_models:
            record_file = f"final/{policy}/{EXPORT_METADATA_FILE}"
            if not self.output.store.has(record_file):
                return False
            export_record = json.loads(self.output.store.read(record_file))
            if export_record.get("step") != step:
                return False
        return True

    def rewind_to_latest_checkpoint(self) -> list[str]:
        """Rewinds to the last whole checkpoint, and returns a phrase for each setting that has changed since then.

        Raises if the output holds a run that cannot go on under the present settings. No file is changed.
        """
        checkpoint = self.checkpoints.latest(self._damaged)
        self.last_checkpoint = checkpoint
        self.rewind_state()
        if checkpoint is None:
            self._check_can_start()
            return []
        steps = self.settings.steps
        if checkpoint.state.stage == MAIN_STAGE and steps is not None and steps < checkpoint.state.step:
            raise UsageError(
                f"steps is {steps}, and this run has made {checkpoint.state.step}. "
                "To get an earlier step's weights, use `raylrl export` on its checkpoint."
            )
        try:
            return check_resume_changes(checkpoint, self._stored_settings, self._inputs)
        except UsageError:
            # The settings differ in a way that a resume refuses. That matters only if there is work to lose.
            if checkpoint.state.step > 0 or self._has_made_a_step():
                raise
        say("This run never made a step, so it starts again under the new settings.")
        self.last_checkpoint = None
        self.rewind_state()
        return []

    def skip_damaged_checkpoint(self, error: DamagedCheckpoint) -> None:
        """Notes that the last checkpoint has failed to load, and rewinds to the checkpoint before it."""
        assert self.last_checkpoint is not None
        self._damaged[self.last_checkpoint.state.name] = str(error)
        self.rewind_to_latest_checkpoint()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps any other run out of the output for as long as the context lasts, and finds where this run resumes."""
        spent_by_earlier_holders = self.lock.acquire()
        self.budget = Budget(self.settings.budget, spent_by_earlier_holders)
        try:
            with self.lock.keep_renewed(self._status_for_lock_file):
                if self.settings.start_from:
                    self._fork(self.settings.start_from)
                changes = self.rewind_to_latest_checkpoint()
                # The lock and the checkpoint each record what was spent, and the higher figure counts.
                self.budget = Budget(self.settings.budget, self.budget.spent(), self.state.spent)
                if self.last_checkpoint:
                    change_sentences = "".join(f" {change}." for change in changes)
                    say(f"Resuming from {self.resume_point()}.{change_sentences}")
                with self.output.mirroring_to_bucket(may_write=lambda: not self.lock.is_lost):
                    yield
        except (Exception, KeyboardInterrupt) as cause:
            if self.last_checkpoint and not isinstance(cause, UsageError):
                self.say_how_to_resume()
            raise
        finally:
            self.lock.remove_if_only_file()  # A run that wrote nothing else leaves the output empty.

    def roll_back(self) -> None:
        """Deletes what was written after the last checkpoint. Call this only once that checkpoint has loaded."""
        self.lock.check_still_held()
        last_name_to_keep = self.last_checkpoint.state.name if self.last_checkpoint else None
        self.checkpoints.clear_after(last_name_to_keep)
        self._damaged.clear()
        self.output.roll_back(self.state)
        self._update_best_reward()

    def new_checkpoint(self) -> Checkpoint:
        """Returns a checkpoint of the present state. Its models are added once the learners have written them."""
        return Checkpoint(
            state=self.state.replace(spent=self.budget.spent()),
            settings=self._stored_settings,
            inputs=self._inputs,
            policies=list(self.job.roles.trained_models),
            models={},
        )

    def commit(self, checkpoint: Checkpoint) -> None:
        """Writes checkpoint.json, which makes this the run's last checkpoint, and prunes older checkpoints.

        The files of the checkpoint's tensors must have been written. The logs are flushed first, so that no checkpoint
        is ever ahead of the logs.
        """
        self.lock.check_still_held()
        self.output.flush(self.folder)  # This forces what `folder` has written to disk, and uploads it to any bucket.
        self.checkpoints.commit(checkpoint)
        self.last_checkpoint = checkpoint
        try:
            self._update_best_reward()
            self.checkpoints.prune(self.settings.checkpoint.keep)
        except StorageError as error:
            say(f"Older checkpoints were not pruned. {error}")

    def clear_unfinished(self) -> None:
        """Removes the files of every checkpoint whose checkpoint.json was never written."""
        self.lock.check_still_held()
        self.checkpoints.clear_unfinished()

    def say_how_to_resume(self) -> None:
        """Prints the command that resumes this run."""
        job = self.job
        has_stored_settings = self.output.store.has(RUN_JSON_FILE)
        has_secrets = mask_job_secrets(job, job.user_settings) != job.user_settings
        command = ["raylrl", "run"]
        # Naming the output is enough, unless the folder lacks some of what the user gave.
        if has_secrets or not has_stored_settings:
            # A source of rows may have a task of its own, whose settings class says which of its settings are secret.
            settings_class_by_source = settings_types_by_source(job)
            for word in job.command_line_words:
                if not word.removeprefix("--").startswith("output="):
                    command.append(mask_secret_word(word, type(job.settings), settings_class_by_source))
        command.append(f"output={self.output.destination}")
        say(f"To resume: {shlex.join(command)}")

    def _status_for_lock_file(self) -> dict[str, Any]:
        return {"spent": self.budget.spent(), "doing": [self.current_phase(), *self.stall_messages]}

    def _update_best_reward(self) -> None:
        """Takes `best_reward` from the checkpoint that ranks first by `checkpoint.best_by`."""
        best = self.checkpoints.best()
        self.best_reward = best.reward if best else None

    def _check_can_start(self) -> None:
        """Raises if starting anew would overwrite an earlier run's results, or if `start_from` cannot be forked."""
        if self._has_final_weights() or self._ran_with_checkpoints_off():
            raise UsageError(f"{self.output.destination} already exists, with no checkpoint to resume. Choose another.")
        if self.settings.start_from:
            # This raises if the parent's checkpoint is damaged, or has other models than this run.
            open_parent_checkpoint(self.settings.start_from, self._stored_settings, self._inputs)

    def _fork(self, start_from: str) -> None:
        """Copies the checkpoint that `start_from` names into the output, unless this fork has begun there before.

        A fork that failed before it stored its settings is made anew. Raises if the output holds some other run.
        """
        settings_in_output = stored_settings(self.output.destination)
        checkpoint = self.checkpoints.latest()
        has_checkpoint_of_other_run = checkpoint is not None and not checkpoint.settings.get("start_from")
        if not settings_in_output and not has_checkpoint_of_other_run:
            self.checkpoints.clear_after(name=None)  # This removes whatever a failed attempt has left.
            say(f"Forking {start_from}.")
            copy_parent_checkpoint(start_from, self.output.destination, self._stored_settings, self._inputs)
            return
        # Only the last parts of the two paths are compared, as the parent may have moved.
        if base_name(settings_in_output.get("start_from") or "") != base_name(start_from):
            raise UsageError(
                f"{self.output.destination} holds a run that did not start from {start_from}. Choose another."
            )

    def _has_made_a_step(self) -> bool:
        """Returns whether the output has final weights, or metrics of a step after step 0 in any stage."""
        if self._has_final_weights():
            return True
        for metrics in SavedRun(self.output.destination).metrics:
            if any(metrics.get(step_key) for step_key in STEP_KEY_BY_STAGE.values()):
                return True
        return False

    def _has_final_weights(self) -> bool:
        size_by_file = self.output.store.file_sizes("final")
        return bool(size_by_file)

    def _ran_with_checkpoints_off(self) -> bool:
        checkpoint_settings = stored_settings(self.output.destination).get("checkpoint", {})
        return checkpoint_settings.get("every") == 0 and self.output.store.has(METRICS_FILE)
