"""What a run's output already holds, and what it adds to that. It lasts across restarts of the roles."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from raylrl.checkpoints.changes import allowed_changes
from raylrl.checkpoints.manifest import Manifest, RunState
from raylrl.checkpoints.shelf import Shelf
from raylrl.config.secrets import without_secrets, word_without_secrets
from raylrl.console import say
from raylrl.errors import DamagedCheckpoint, StorageError, UsageError
from raylrl.job import Job
from raylrl.models.files import EXPORT_MARKER, fingerprint
from raylrl.records import digest
from raylrl.recovery.budget import Budget
from raylrl.report.folder import RunFolder, stored_settings
from raylrl.report.lease import Lease
from raylrl.report.output import Output
from raylrl.stages.dataset import Source


class History:
    def __init__(self, job: Job, output: Output, sources: Sequence[Source]) -> None:
        self.settings, self.output, self._words = job.settings, output, job.words
        self._policies = list(job.task.policies)
        self.shelf, self.lease = Shelf(output.place), Lease(output.place)
        self._stored_settings = without_secrets(job.settings.model_dump(mode="json"))
        self._inputs = {"task": job.spec.code.name}
        self._inputs |= {key: it.digest for key, it in zip(("data.train", "data.eval"), sources, strict=False)}
        self._inputs |= {f"prompts.{name}": digest(job.spec.prompts[name]) for name in job.settings.prompts}
        for name, model in (it for it in job.settings.models.items() if it[1].is_hosted):
            found = {key: fingerprint(getattr(model, key)) for key in ("path", "adapter", "chat_template")}
            self._inputs |= {f"models.{name}.{key}": it for key, it in found.items() if it}
        self._damaged: dict[str, str] = {}
        self.last: Manifest | None = None
        self.best_reward: float | None = None

    @property
    def state(self) -> RunState:
        return self.last.state if self.last else RunState()

    def reached(self) -> str:
        return f"checkpoint {self.state.name}" if self.last else "the beginning"

    def is_exported(self) -> bool:
        """Whether final/ holds the last checkpoint's weights."""
        store, markers = self.output.store, [f"final/{name}/{EXPORT_MARKER}" for name in self._policies]
        return all(store.has(it) and json.loads(store.read(it)).get("step") == self.state.step for it in markers)

    def read(self) -> list[str]:
        """Finds the last checkpoint, and changes nothing. Returns how the settings differ from its own."""
        self.last = self.shelf.latest(self._damaged)
        if self.last is None:
            if self.output.store.sizes("final") or self._has_trained_unsaved():
                raise UsageError(f"{self.output.place} already exists, with no checkpoint to resume. Choose another.")
            return []
        state, steps = self.last.state, self.settings.steps
        if state.stage == "step" and steps is not None and steps < state.step:
            raise UsageError(
                f"steps is {steps}, and this run has made {state.step}. `raylrl export` gives a kept step."
            )
        return allowed_changes(self.last, self._stored_settings, self._inputs)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps any other run out of the output."""
        self.budget = Budget(self.settings.budget, self.lease.take())
        try:
            with self.lease.kept(lambda: self.budget.spent()):
                changes = self.read()
                self.budget = Budget(self.settings.budget, self.budget.spent(), self.state.spent)
                if self.last:
                    say(f"Resuming from {self.reached()}.{''.join(f' {it}.' for it in changes)}")
                with self.output.kept_up_to_date(is_ours=lambda: not self.lease.is_lost):
                    yield
        except (Exception, KeyboardInterrupt) as cause:
            if self.last and not isinstance(cause, UsageError):
                self.say_how_to_resume()
            raise
        finally:
            self.lease.remove_if_alone()

    def roll_back(self) -> None:
        """To the last checkpoint, once that has loaded: until then, a later one may be the better."""
        self.lease.confirm()
        self.shelf.clear_after(self.state.name if self.last else None)
        self._damaged.clear()
        self.output.roll_back(self.state)
        self.best_reward = (self.shelf.best() or (None, None))[1]

    def pass_over(self, error: DamagedCheckpoint) -> None:
        """The last checkpoint did not load."""
        self._damaged[self.state.name] = str(error)
        self.read()

    def manifest(self, state: RunState) -> Manifest:
        """Without its models, which are yet to be written."""
        return Manifest(
            state=state, settings=self._stored_settings, inputs=self._inputs, policies=self._policies, models={}
        )

    def commit(self, manifest: Manifest, folder: RunFolder) -> None:
        """Once its shards are written. The logs go first, as a checkpoint must not outlast them."""
        self.lease.confirm()
        self.output.make_lasting(folder)
        self.shelf.commit(manifest)
        self.last = manifest
        try:
            self.best_reward = (self.shelf.best() or (None, None))[1]
            self.shelf.prune(self.settings.checkpoint.keep)
        except StorageError as error:
            say(f"Older checkpoints were not pruned. {error}")

    def clear_unfinished(self) -> None:
        self.lease.confirm()
        self.shelf.clear_unfinished()

    def say_how_to_resume(self) -> None:
        words = [it for it in self._words if not it.removeprefix("--").startswith("output=")]
        command = shlex.join(["raylrl", "run", *map(word_without_secrets, words), f"output={self.output.place}"])
        say(f"To resume: {command}")

    def _has_trained_unsaved(self) -> bool:
        earlier = stored_settings(self.output.place).get("checkpoint", {})
        return earlier.get("every") == 0 and self.output.store.has("metrics.jsonl")
