"""Tracks the training rows that the policy has solved, which are "retired" so that other rows can take their places.

A row is solved if its mean reward reaches `retire.reward`. That stops being true if the task's code or reward is
changed. So a retired row's key, which checkpoints store, is SCORING:IDENTITY. SCORING is a digest of the code and
settings that score the row's data source, and IDENTITY is a digest of what the row asks. A checkpoint of an earlier
release may instead hold a bare `row_hash`, with no colon.

An `Item` is a data row with its id and the key of its data source. A `Job` is the task with its settings. Its spec
holds the code, prompts and functions that the task was built from.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from raylrl.config.data import DATA_TRAIN_KEY, name_of_source
from raylrl.config.settings import Settings
from raylrl.data.items import Item
from raylrl.records import Episode, digest
from raylrl.store.samples import row_hash
from raylrl.tasks.job import Job
from raylrl.tasks.user_code import UserModule

SCORING_DIGEST_LENGTH = 8
UNNAMED_SOURCE = ""  # The `source` of each row in a run whose data has no named sources.


class RetiredRows:
    """The set of retired rows, which is updated from each step's rewards."""

    def __init__(self, job: Job, stored_keys: Iterable[str] = ()) -> None:
        """`stored_keys` are the retired rows' keys from a checkpoint. A key whose SCORING has changed is dropped."""
        self._threshold = job.settings.retire.reward  # None turns retirement off.
        self._policies = job.task.policies
        self._keys_by_episode: dict[str, list[str]] = {}
        self._scoring_by_source: dict[str, str] = {}
        self.retired: set[str] = set()
        """The keys of the retired rows."""

        if self._threshold is not None:
            # A source's key is "data.train.NAME", or just "data.train" if the source has no name.
            for source in job.settings.data.sources(DATA_TRAIN_KEY) or [DATA_TRAIN_KEY]:
                source_of_rows = source if name_of_source(source) else UNNAMED_SOURCE
                job_of_source = job.for_source(source)  # Each source may have a task and settings of its own.
                self._scoring_by_source[source_of_rows] = _scoring_digest(job_of_source)
            for key in stored_keys:
                scoring, _, _ = key.rpartition(":")  # This is empty for a bare `row_hash`.
                if not scoring or scoring in self._scoring_by_source.values():
                    self.retired.add(key)
        self._has_bare_row_hashes = any(":" not in key for key in self.retired)

    def is_retired(self, item: Item) -> bool:
        """Returns whether the row is retired."""
        if not self.retired:
            return False
        return any(key in self.retired for key in self._keys_of(item))

    def note_sampled(self, item: Item, episode_id: str) -> None:
        """Remembers the keys of an episode's row. Call it before the task runs, as the task may change the row."""
        if self._threshold is not None:
            self._keys_by_episode[episode_id] = self._keys_of(item)

    def note_solved(self, episodes: Sequence[Episode]) -> None:
        """Retires each row that a step's episodes have solved. Call it once for each step.

        A retired row is sampled again now and then. If it is not solved that time, it returns to training.
        """
        if self._threshold is None:
            return
        for episode in episodes:
            keys = self._keys_by_episode.pop(episode.id)
            policy_replies = [reply for reply in episode.replies if reply.model in self._policies]
            rewards = [reply.reward for reply in policy_replies if reply.reward is not None]
            if not rewards or len(rewards) < len(policy_replies):  # With any reply unscored, nothing is known.
                continue
            self.retired.difference_update(keys)
            if fmean(rewards) >= self._threshold:
                self.retired.add(keys[0])
        # A step's metrics sum the counts of its episodes, so only one episode carries the total.
        episodes[0].counts["rows/retired"] = len(self.retired)

    def _keys_of(self, item: Item) -> list[str]:
        """Returns the keys under which the row may be in `retired`. A row is retired under the first key."""
        identity = item.identity or row_hash(item.row)  # `row_hash` stands in if the item was made without one.
        keys = [f"{self._scoring_by_source[item.source]}:{identity}"]
        if self._has_bare_row_hashes:
            keys.append(row_hash(item.row))
        return keys


def _scoring_digest(job: Job) -> str:
    """Returns a digest of all that decides a source's rewards: the task's code, its own settings and its prompts."""
    settings = job.settings
    task_code = job.spec.code
    prompts = {name: job.spec.prompts[name] for name in settings.prompts}  # The texts that the user has replaced.
    parts = [_code_of(task_code.module), task_code.class_name, _task_settings(job), prompts, settings.system_prompt]
    return digest(parts)[:SCORING_DIGEST_LENGTH]


def _task_settings(job: Job) -> dict[str, list[Any]]:
    """Returns those of the task's own settings that differ from their defaults, each as a list of values."""
    settings = job.settings
    task_settings = {}
    for name, value in settings.model_dump(mode="json").items():
        if name in Settings.model_fields:  # Every task has this setting.
            continue
        if value == type(settings).model_fields[name].default:
            continue
        if name.endswith("_timeout_s"):  # A resumed run may change a timeout, and its rows should stay retired.
            continue
        values = value if isinstance(value, list) else [value]
        task_settings[name] = [_resolved_if_function(part, job) for part in values]
    return task_settings


def _resolved_if_function(value: Any, job: Job) -> Any:
    """Returns [code, name] for a value that names a user's function, as "./file.py:reward" does, or else the value."""
    if str(value) not in job.spec.functions:
        return value
    function = job.spec.functions[value]
    return [_code_of(function.module), function.name]


def _code_of(module: UserModule) -> str:
    """Returns a text that identifies the module's code.

    For an installed module, that is its name. For a user's file, it is the content of the file and of the files
    beside it that it imports. The path is not used, as the files may move.
    """
    if module.source is None:
        return module.location
    return repr([module.source, module.neighbours])
