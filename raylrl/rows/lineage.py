"""The runs that have trained a policy before, and the rows that they trained on. No evaluation holds those out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from raylrl.config.data import OF_A_SOURCE, TRAIN, DataSettings
from raylrl.console import say
from raylrl.data.identity import IdentitySet
from raylrl.data.items import Split
from raylrl.errors import UsageError
from raylrl.models.files import base_and_adapter, export_metadata
from raylrl.rows.carry_over import maybe_trained_on
from raylrl.rows.division import Part, held_out
from raylrl.rows.earlier_run import EarlierRun
from raylrl.rows.sources import Source, read_source
from raylrl.store.checkpoints import Checkpoint, CheckpointStore, split_by_seed
from raylrl.store.folder import stored_settings
from raylrl.store.inputs import content_and_count
from raylrl.store.saved_run import SavedRun
from raylrl.tasks.job import Job

NOTHING_HELD_OUT = Split(fraction=0.0, seed=None)


@dataclass(frozen=True)
class Ancestor:
    """A run from whose weights a policy begins."""

    name: str
    split: Split
    folder: str | None = None
    """The run's own folder, if it is known."""

    def trained(self, job: Job, sources: Sequence[Source]) -> IdentitySet | None:
        """None if there is no telling. `sources` are the job's own rows to train on.

        A run from before rows had an identity recorded only its rule. That is applied to the run's own rows if they
        are still to be found, and otherwise to `sources`.
        """
        if "trained" in self.split:
            return IdentitySet.decoded(self.split["trained"])
        checkpoint = _last_checkpoint(job, self.folder) if self.folder else None
        own_rows = None
        if self.folder and checkpoint:
            if "carried_over" in (split := checkpoint.state.split or {}):
                return IdentitySet.decoded(split["trained"])
            if checkpoint.state.is_from_earlier_release and _has_other_valid_rows(checkpoint, sources):
                return maybe_trained_on(job, EarlierRun(self.folder, checkpoint), sources)
            own_rows = _rows_of_run(job, self.folder, checkpoint, sources)
        if own_rows is None and not self.split["fraction"]:
            return None
        parts = []
        for its_job, source in own_rows or [(job, source) for source in sources]:
            parts += held_out(its_job, [source], self.split).trained
        return IdentitySet(part.own_identities for part in parts)


def exported_ancestors(job: Job) -> list[Ancestor]:
    """One for each policy that is an export."""
    ancestors = []
    for name in job.task.policies:
        model = job.settings.models[name]
        if not model.is_hosted or not (metadata := export_metadata(model)):
            continue
        base, adapter = base_and_adapter(model, weights=False)
        split, run = metadata.get("split"), _run_around(adapter or base)
        if "split" not in metadata or (split and split["seed"] is not None and "trained" not in split):
            # 0.1.0 recorded nothing. Its run's settings tell, and failing those the user gives them again.
            if run:
                split = split_by_seed(stored_settings(run))
            elif not split:
                split = Split(fraction=job.settings.data.eval_fraction, seed=job.settings.seed)
        ancestors.append(Ancestor(model.adapter or str(model.path), cast(Split, split or NOTHING_HELD_OUT), run))
    return ancestors


def inherited_rule(ancestors: Sequence[Ancestor], fraction: float) -> Split:
    """The rule of the first that held rows out, as any other rule would mostly pick rows that it has trained on."""
    for split in (ancestor.split for ancestor in ancestors):
        if split["fraction"]:
            return Split(fraction=fraction, seed=split["seed"], by=split.get("by", "spelling"))
    return Split(fraction=fraction, seed=None, by="identity")


def without_trained(parts: list[Part], trained: IdentitySet, name: str, advice: str) -> list[Part]:
    """The held-out rows that the model `name` has not trained on. Raises if it has trained on them all."""
    remaining = [part.without(trained.has(part.identities)) for part in parts]
    before, after = sum(map(len, parts)), sum(map(len, remaining))
    if before and not after:
        raise UsageError(f"{name} was trained on every row that data.train would hold out. {advice}")
    if after < before:
        say(f"{name} was trained on {before - after} of the {before} held-out rows, so those are not evaluated.")
    return remaining


def say_if_trained_on(parts: Sequence[Part], ancestors: Sequence[Ancestor]) -> None:
    """The sets that a user names are evaluated as they are, as they may be meant to have trained rows."""
    for ancestor in ancestors:
        trained = IdentitySet.decoded(ancestor.split.get("trained", ""))
        if count := sum(trained.has(part.own_identities).sum() for part in parts):
            say(f"{ancestor.name} was trained on {count} of the rows in data.eval.")


def _run_around(export: Path) -> str | None:
    """The run folder in which an export still lies: in final/, in stages/sft/ or in exports/STEP/."""
    for folder in export.resolve().parents[:2]:
        if folder.name in ("final", "stages", "exports") and stored_settings(str(folder.parent)):
            return str(folder.parent)
    return None


def _last_checkpoint(job: Job, folder: str) -> Checkpoint | None:
    """None unless the run has one, and had the job's task."""
    try:
        checkpoint = CheckpointStore(folder).latest()
    except UsageError:
        return None
    return checkpoint if checkpoint and checkpoint.inputs["task"] == job.spec.code.name else None


def _has_other_valid_rows(checkpoint: Checkpoint, sources: Sequence[Source]) -> bool:
    """Whether `sources` are the run's own files, of which it took another number of rows to be valid."""
    before = {key: content_and_count(found) for key, found in checkpoint.inputs.items() if key.startswith(TRAIN)}
    now = {source.key: content_and_count(source.digest) for source in sources}
    return before != now and before.keys() == now.keys() and all(before[key][0] == now[key][0] for key in now)


def _rows_of_run(
    job: Job, folder: str, checkpoint: Checkpoint, at_hand: Sequence[Source]
) -> list[tuple[Job, Source]] | None:
    """Each source that the run trained on, with a job that reads it. None unless all are just as they were."""
    by_digest = {source.digest: source for source in at_hand}
    found = []
    for key in (key for key in checkpoint.inputs if key.startswith(TRAIN)):
        if checkpoint.inputs[key] in by_digest:
            found.append((job, by_digest[checkpoint.inputs[key]]))
        elif read := _read_again(job, folder, checkpoint, key):
            found.append(read)
        else:
            return None
    return found or None


def _read_again(job: Job, folder: str, checkpoint: Checkpoint, key: str) -> tuple[Job, Source] | None:
    """Only files on this machine are read, and only by the job's own task."""
    with suppress(UsageError, ValueError, KeyError):
        data: dict[str, Any] = {"typed_cells": True, "skip_totals": False} | checkpoint.settings["data"]  # As in 0.1.0.
        named = DataSettings.model_validate(data).sources(TRAIN)[key]
        file = Path(SavedRun(folder).description.get("directory", "."), named.path)
        if named.task or not file.exists():
            return None
        data |= {name: value for name, value in (named.model_extra or {}).items() if name in OF_A_SOURCE}
        data |= {"train": str(file), "eval": None}
        spec = replace(job.spec, settings=job.spec.settings | {"data": data}, sources={})
        its_job = Job(spec.build(), spec)
        source = read_source(its_job, TRAIN, measure=None)
        if source.digest == checkpoint.inputs[key] and not source.raw_rows:
            return its_job, source
    return None
