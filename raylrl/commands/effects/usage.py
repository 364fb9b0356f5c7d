"""What the rules look at: a job, its command, and what that command was given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from raylrl.config.given import Given
from raylrl.config.overrides import Tree, merge, split_words
from raylrl.tasks.job import Job
from raylrl.tasks.loading import BUILT_IN

COMMAND = "command"  # Among a rule's `causes`: the command itself, which counts as one of its words.
STANDARD_INPUT = "/dev/stdin"


@dataclass(frozen=True)
class Usage:
    job: Job
    command: str

    @cached_property
    def given(self) -> Given:
        """`raylrl.train` and `raylrl.evaluate` pass their keywords on standard input, and those count as words."""
        given = self.job.given
        if split_words(self.job.words).get("config") != STANDARD_INPUT:
            return given
        return Given({}, merge(given.from_file, given.from_words), given.stored, given.resumes)

    @cached_property
    def paths(self) -> dict[str, tuple[str, ...]]:
        """By its dotted key, the path of each value that was given. A name in a table may itself hold a dot."""
        tree = merge(self.given.from_file, self.given.from_words)
        return {".".join(path): path for path in leaf_paths(tree)}

    @property
    def trains(self) -> bool:
        """`check` finds what a run would refuse."""
        return self.command in ("run", "check")

    @property
    def has_only_our_tasks(self) -> bool:
        """A user's task may read any setting and call any model."""
        return all(is_our_task(job) for job in self.job.of_sources)

    def gave(self, *keys: str) -> bool:
        return any(is_under(key, keys) for key in self.paths)

    def typed(self, *keys: str) -> bool:
        """Whether a word, and not the file, gave any of these."""
        if COMMAND in keys:
            return True
        return any(is_under(".".join(path), keys) for path in leaf_paths(self.given.from_words))


def is_our_task(job: Job) -> bool:
    code = job.spec.code
    return code.module.source is None and code.name in BUILT_IN


def is_under(key: str, sections: Sequence[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def leaf_paths(tree: Tree) -> Iterator[tuple[str, ...]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            for rest in leaf_paths(value):
                yield (str(name), *rest)
        else:
            yield (str(name),)
