"""Finds the earlier runs that trained a policy's starting weights, so that their rows are kept out of the evaluation.

Such a run is called an ancestor. It is either the run whose checkpoint `start_from` names (the parent of a *fork*), or
the run that saved the model that a policy starts from (an *export*). A job is a task with its settings, a source is the
valid rows of one `data.*` setting, and a part is some of a source's rows.

A row's identity is a digest of what the row asks. To hold rows out, a run ranks them by a hash, and takes the lowest.
A `Split` is the rule for that. Its `seed` goes into the hash, and is None unless the rule comes from release 0.1.0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from raylrl.console import say
from raylrl.data.identity import IdentitySet
from raylrl.data.split_rule import Split
from raylrl.errors import UsageError
from raylrl.models.files import export_metadata, fetch_base_and_adapter
from raylrl.rows.division import Part
from raylrl.rows.sources import Source
from raylrl.rows.upgrade.ancestors import rows_trained_without_record
from raylrl.store.folder import stored_settings
from raylrl.store.upgrade import split_of_export
from raylrl.tasks.job import Job

NOTHING_HELD_OUT = Split(fraction=0.0, seed=None)
FOLDERS_OF_EXPORTS = ("final", "stages", "exports")


@dataclass(frozen=True)
class Ancestor:
    """A run from whose weights a policy begins."""

    name: str
    """What the user gave to name it: the value of `start_from`, or the path of the export."""
    split: Split
    """The rule by which the ancestor held rows out. Its entry "trained", if present, has the rows it trained on."""
    folder: str | None = None
    """The run's own folder, if that is known."""

    def trained_identities(self, job: Job, sources: Sequence[Source]) -> IdentitySet | None:
        """Returns the identities of the rows that the ancestor trained on, or None if there is no way to tell.

        `sources` are those of the job's own `data.train`. They are needed only if the ancestor recorded no rows.
        """
        if "trained" in self.split:
            return IdentitySet.from_base64(self.split["trained"])
        return rows_trained_without_record(job, sources, rule=self.split, folder=self.folder)


def exported_ancestors(job: Job) -> list[Ancestor]:
    """Returns an ancestor for each of the job's policies that starts from a model that raylrl has exported."""
    ancestors = []
    for name in job.task.policies:
        model = job.settings.models[name]
        if not model.is_hosted:  # The model is called at a URL, so it has no files to look at.
            continue
        export_record = export_metadata(model)
        if not export_record:
            continue
        base_folder, adapter_folder = fetch_base_and_adapter(model, download_weights=False)
        run_folder = _run_folder_containing(adapter_folder or base_folder)
        # An export of release 0.1.0 may have no record of its rule. The rule then comes from its run's settings, or, if
        # those cannot be found, is the `assumed` one.
        split = split_of_export(
            export_record,
            run_settings=stored_settings(run_folder) if run_folder else {},
            assumed={"fraction": job.settings.data.eval_fraction, "seed": job.settings.seed},
        )
        rule = cast(Split, split) if split else NOTHING_HELD_OUT
        ancestors.append(Ancestor(name=model.adapter or str(model.path), split=rule, folder=run_folder))
    return ancestors


def inherited_split_rule(ancestors: Sequence[Ancestor], fraction: float) -> Split:
    """Returns the rule by which a new run holds out this `fraction` of its rows.

    The rule ranks rows as the first ancestor that held rows out did, because any other ranking would mostly pick rows
    that this ancestor has trained on. Without such an ancestor, the rule ranks rows by their identities.
    """
    for ancestor in ancestors:
        if ancestor.split["fraction"]:
            # A rule without "by" is from release 0.1.0, which ranked rows by their exact text, or "spelling".
            return Split(fraction=fraction, seed=ancestor.split["seed"], by=ancestor.split.get("by", "spelling"))
    return Split(fraction=fraction, seed=None, by="identity")


def without_rows_trained_on(parts: list[Part], trained: IdentitySet, name: str, advice: str) -> list[Part]:
    """Returns the held-out `parts` less the rows that the ancestor `name` has `trained` on, and says how many.

    Raises, with `advice` at the end of the message, if the ancestor has trained on all of them.
    """
    unseen_parts = [part.without_identities(trained) for part in parts]
    held_out_count = sum(len(part) for part in parts)
    unseen_count = sum(len(part) for part in unseen_parts)
    if held_out_count and not unseen_count:
        raise UsageError(f"{name} was trained on every row that data.train would hold out. {advice}")
    seen_count = held_out_count - unseen_count
    if seen_count:
        say(f"{name} was trained on {seen_count} of the {held_out_count} held-out rows, so those are not evaluated.")
    return unseen_parts


def say_if_trained_on(parts: Sequence[Part], ancestors: Sequence[Ancestor]) -> None:
    """Says how many rows of `data.eval` each ancestor has trained on. The rows stay, as the user may want them."""
    for ancestor in ancestors:
        trained = IdentitySet.from_base64(ancestor.split.get("trained", ""))
        seen_count = sum(trained.has(part.identities).sum() for part in parts)
        if seen_count:
            say(f"{ancestor.name} was trained on {seen_count} of the rows in data.eval.")


def _run_folder_containing(export: Path) -> str | None:
    """Returns the folder of the run in which an export still lies, or None if the export has been moved.

    An export lies in RUN/final/NAME, RUN/stages/sft/NAME or RUN/exports/STEP/NAME.
    """
    parent_and_grandparent = export.resolve().parents[:2]
    for folder in parent_and_grandparent:
        if folder.name in FOLDERS_OF_EXPORTS and stored_settings(str(folder.parent)):
            return str(folder.parent)
    return None
