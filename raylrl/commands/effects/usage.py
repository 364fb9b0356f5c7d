"""`Usage` describes one use of a command: its job, the command's name, and the settings that the user gave.

A *job* is a task with its complete settings. A user gives settings in a config file, and as `key=value` *words*. The
other files in this folder look at a `Usage`, and yield a *rule* for each group of settings that will not be read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from raylrl.config.given import GivenSettings
from raylrl.config.overrides import deep_merge, leaf_paths, split_key_value_words
from raylrl.tasks.job import Job
from raylrl.tasks.loading import BUILT_IN_TASKS

# A rule's `causes` are the settings that make its keys unread. This stands among them if the cause is the choice of
# command. The user typed the command, so it always counts as given on the command line.
COMMAND_AS_CAUSE = "command"
STANDARD_INPUT = "/dev/stdin"


@dataclass(frozen=True)
class Usage:
    job: Job
    command: str

    @cached_property
    def given(self) -> GivenSettings:
        """What the user gave this command, in its file and in its words.

        `raylrl.train` and `raylrl.evaluate` pass their keywords as a file on standard input, and those count as words.
        """
        given = self.job.settings_by_origin
        if split_key_value_words(self.job.command_line_words).get("config") != STANDARD_INPUT:
            return given
        return replace(given, from_file={}, from_command_line=deep_merge(given.from_file, given.from_command_line))

    @cached_property
    def given_paths(self) -> dict[str, tuple[str, ...]]:
        """The path of each value that the user gave, by its dotted key.

        Splitting the key at its dots would not give the path, because a name such as a hub id may contain a dot.
        """
        tree = deep_merge(self.given.from_file, self.given.from_command_line)
        return {".".join(path): path for path in leaf_paths(tree)}

    @property
    def is_run_or_check(self) -> bool:
        """Whether the rules for training apply. They do under `check` too, which finds what a run would refuse."""
        return self.command in ("run", "check")

    @property
    def has_only_built_in_tasks(self) -> bool:
        """Whether all rows use built-in tasks. A user's own task might read any setting and call any model."""
        return all(is_built_in_task(source_job) for source_job in self.job.source_jobs)

    def user_gave(self, *keys: str) -> bool:
        """Returns whether the user's file or words give any of `keys`, or a setting under one of them."""
        return any(is_key_under(given_key, keys) for given_key in self.given_paths)

    def user_gave_as_word(self, *keys: str) -> bool:
        """Returns whether the user's words give any of `keys`, or a setting under one of them."""
        if COMMAND_AS_CAUSE in keys:
            return True
        return any(is_key_under(".".join(path), keys) for path in leaf_paths(self.given.from_command_line))


def is_built_in_task(job: Job) -> bool:
    """Returns whether the job's task is one of raylrl's own, and not one from a user's file or another package."""
    task_code = job.spec.code
    is_installed_module = task_code.module.source is None  # Only a user's file is carried around as source text.
    return is_installed_module and task_code.name in BUILT_IN_TASKS


def is_key_under(key: str, sections: Sequence[str]) -> bool:
    """Returns whether `key` is one of `sections` or lies within one, as "kl.coef" lies within "kl"."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)
