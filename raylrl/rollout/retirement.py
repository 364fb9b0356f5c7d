"""The rows that the policy has solved. A row is solved only under the reward and the environment that scored it."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from raylrl.config.data import TRAIN, name_of_source
from raylrl.config.settings import Settings
from raylrl.data.items import Item
from raylrl.records import Episode, digest
from raylrl.store.folder import row_hash
from raylrl.tasks.job import Job
from raylrl.tasks.user_code import UserModule


class Retirement:
    def __init__(self, job: Job, stored: Iterable[str] = ()) -> None:
        """`stored` has the keys in `retired` at a checkpoint. Each is SCORING:IDENTITY, or an old run's `row_hash`."""
        self._threshold, self._policies = job.settings.retire.reward, job.task.policies
        self._sampled: dict[str, list[str]] = {}  # By episode, its row's keys, from before the task could change it.
        self._scorings: dict[str, str] = {}
        self.retired = set[str]()
        if self._threshold is not None:
            for key in job.settings.data.sources(TRAIN) or [TRAIN]:
                self._scorings[key if name_of_source(key) else ""] = _scoring(job.of(key))
            present = {"", *self._scorings.values()}
            self.retired = {key for key in stored if key.rpartition(":")[0] in present}
        self._has_row_hashes = any(":" not in key for key in self.retired)

    def has(self, item: Item) -> bool:
        return bool(self.retired) and not self.retired.isdisjoint(self._keys(item))

    def note_sampled(self, item: Item, episode_id: str) -> None:
        if self._threshold is not None:
            self._sampled[episode_id] = self._keys(item)

    def note_solved(self, episodes: Sequence[Episode]) -> None:
        """Call it once for each step. A row that has come back and is no longer solved stays."""
        if self._threshold is None:
            return
        for episode in episodes:
            keys = self._sampled.pop(episode.id)
            rewards = [reply.reward for reply in episode.replies if reply.model in self._policies]
            if rewards and None not in rewards:
                self.retired.difference_update(keys)
                if fmean(reward or 0.0 for reward in rewards) >= self._threshold:
                    self.retired.add(keys[0])
        episodes[0].counts["rows/retired"] = len(self.retired)

    def _keys(self, item: Item) -> list[str]:
        key = f"{self._scorings[item.source]}:{item.identity or row_hash(item.row)}"
        return [key, row_hash(item.row)] if self._has_row_hashes else [key]


def _scoring(job: Job) -> str:
    """A digest of how one source's rows are played and scored. Files count by their content, as they may move."""
    settings, functions = job.settings, job.spec.functions
    own_settings = {}
    for name, value in settings.model_dump(mode="json").items():
        is_given = name not in Settings.model_fields and value != type(settings).model_fields[name].default
        if is_given and not name.endswith("_timeout_s"):  # A resume may change a timeout.
            own_settings[name] = [
                [_code(functions[part].module), functions[part].name] if str(part) in functions else part
                for part in (value if isinstance(value, list) else [value])
            ]
    prompts = {name: job.spec.prompts[name] for name in settings.prompts}
    return digest(
        [_code(job.spec.code.module), job.spec.code.class_name, own_settings, prompts, settings.system_prompt]
    )[:8]


def _code(module: UserModule) -> str:
    return module.location if module.source is None else repr([module.source, module.neighbours])
