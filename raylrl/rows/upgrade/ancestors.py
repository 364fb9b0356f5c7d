"""Works out the rows that a run of release 0.1.0 trained on, for a job that starts from that run's weights.

That run, the ancestor, recorded only the rule by which it held rows out. A job is a task with its settings, and a
source is the valid rows of one `data.*` setting. A source's digest has two parts: a digest of the rows as they were
read, and the number of them that were valid. A row's identity is a digest of what the row asks.

A checkpoint's `inputs` have the task's name and each source's digest, by setting. Its `split` is the rule, to which
later releases add the entry "trained", with the identities of the trained rows.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from raylrl.config.data import DATA_TRAIN_KEY, PER_SOURCE_DATA_SETTINGS, DataSettings
from raylrl.data.identity import IdentitySet
from raylrl.data.split_rule import Split
from raylrl.errors import UsageError
from raylrl.rows.division import divide_by_rank, identities_in
from raylrl.rows.sources import Source, read_source
from raylrl.rows.upgrade.carry_over import identities_maybe_trained_on
from raylrl.rows.upgrade.earlier_run import EarlierRun
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import Checkpoint
from raylrl.store.inputs import hash_and_valid_count
from raylrl.store.saved_run import SavedRun
from raylrl.tasks.job import Job


class SourceWithJob(NamedTuple):
    """A source, and the job under whose settings it was read."""

    job: Job
    source: Source


def rows_trained_without_record(
    job: Job, sources: Sequence[Source], *, rule: Split, folder: str | None
) -> IdentitySet | None:
    """Returns the identities of the rows that the ancestor trained on, or None if there is no way to tell.

    The ancestor's `rule` is applied to the ancestor's own rows, if its `folder` is known and still leads to them.
    Otherwise the rule is applied to `sources`, which are those of the job's own `data.train`.
    """
    checkpoint = _last_checkpoint(job, folder) if folder else None
    sources_of_ancestor = None
    if folder and checkpoint:
        last_split = checkpoint.state.split or {}
        if "carried_over" in last_split:  # A later release has resumed the ancestor, and has recorded its rows.
            return IdentitySet.from_base64(last_split["trained"])
        if checkpoint.state.is_from_earlier_release and _had_other_valid_rows(checkpoint, sources):
            return identities_maybe_trained_on(job, EarlierRun(folder, checkpoint), sources)
        sources_of_ancestor = _training_sources(job, folder, checkpoint, sources)
    if not sources_of_ancestor:
        if not rule["fraction"]:  # The ancestor held nothing out, so its rule says nothing about these rows.
            return None
        sources_of_ancestor = [SourceWithJob(job, source) for source in sources]
    # The rule ranks a source's conversations by a hash, and holds out those with the lowest ranks.
    trained_parts = []
    for reading_job, source in sources_of_ancestor:
        trained_parts.extend(divide_by_rank(reading_job, [source], rule).trained)
    return identities_in(trained_parts)


def _last_checkpoint(job: Job, folder: str) -> Checkpoint | None:
    """Returns the last checkpoint of the run in `folder`, or None if it is missing, damaged or of another task."""
    try:
        checkpoint = CheckpointStore(folder).latest()
    except UsageError:
        return None
    if checkpoint and checkpoint.inputs["task"] == job.spec.code.name:
        return checkpoint
    return None


def _training_digests(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns the digest of each source that the checkpoint's run trained on, by the source's key."""
    return {key: source_digest for key, source_digest in checkpoint.inputs.items() if key.startswith(DATA_TRAIN_KEY)}


def _had_other_valid_rows(checkpoint: Checkpoint, sources: Sequence[Source]) -> bool:
    """Returns whether `sources` are the ancestor's own files, but have another number of valid rows than they had."""
    digests_then = _training_digests(checkpoint)
    if digests_then.keys() != {source.setting_key for source in sources}:
        return False
    has_other_count = False
    for source in sources:
        content_then, count_then = hash_and_valid_count(digests_then[source.setting_key])
        content_now, count_now = hash_and_valid_count(source.rows_digest)
        if content_then != content_now:
            return False
        if count_then != count_now:
            has_other_count = True
    return has_other_count


def _training_sources(
    job: Job, folder: str, checkpoint: Checkpoint, sources_at_hand: Sequence[Source]
) -> list[SourceWithJob] | None:
    """Returns each source that the ancestor trained on, or None unless all can be found just as they were."""
    at_hand_by_digest = {source.rows_digest: source for source in sources_at_hand}
    training_sources = []
    for key, source_digest in _training_digests(checkpoint).items():
        if source_digest in at_hand_by_digest:
            training_sources.append(SourceWithJob(job, at_hand_by_digest[source_digest]))
            continue
        reread_source = _read_again(job, folder, checkpoint, key)
        if reread_source is None:
            return None
        training_sources.append(reread_source)
    return training_sources


def _read_again(job: Job, folder: str, checkpoint: Checkpoint, key: str) -> SourceWithJob | None:
    """Returns the ancestor's source `key`, read as the ancestor read it, or None if that does not give the same rows.

    The ancestor need not be trusted, so only files on this machine are read, and only by the job's own task.
    """
    with suppress(UsageError, ValueError, KeyError):
        data_settings: dict[str, Any] = dict(checkpoint.settings["data"])
        source_settings = DataSettings.model_validate(data_settings).sources(DATA_TRAIN_KEY)[key]
        working_directory = SavedRun(folder).run_json.get("directory", ".")
        file = Path(working_directory, source_settings.path)
        if source_settings.task or not file.exists():  # A source may name a task of its own, which is code.
            return None
        # The source becomes the only one of a new job, with any options for reading that it had of its own.
        own_settings = source_settings.model_extra or {}  # pydantic keeps undeclared fields here.
        for name, value in own_settings.items():
            if name in PER_SOURCE_DATA_SETTINGS:
                data_settings[name] = value
        data_settings["train"] = str(file)
        data_settings["eval"] = None
        # A spec has a task's code and settings, and `build` makes the task from them. Its `sources` have the specs of
        # the job's named sources, which the new job does not read.
        spec = replace(job.spec, settings=job.spec.settings | {"data": data_settings}, sources={})
        reading_job = Job(spec.build(), spec)
        source = read_source(reading_job, DATA_TRAIN_KEY, length_check=None)
        # Raw rows are not the ones that were trained on, as the task first turns them into training rows.
        if source.rows_digest == checkpoint.inputs[key] and not source.raw_row_count:
            return SourceWithJob(reading_job, source)
    return None
