"""Errors whose message is the whole story: they are shown without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

UNREACHABLE = {"connection", "timeout", "server", "rate_limit"}  # The kinds of `ModelFailure` that an outage gives.
OF_THE_INPUT = {"refused", "too_long"}  # And those that what was sent brings about.


class RunError(Exception):
    """The run cannot go on. Exit status 1."""


class UsageError(RunError):
    """Bad settings or data. Exit status 2."""


class CannotPlayBack(UsageError):
    """The task asks for more than the given replies can stand for."""


class SkipRow(ValueError):
    """From a task's `validate`: the row is of no use, and is skipped and counted whatever `data.on_bad_row` says."""


class StorageError(UsageError):
    """A folder or a bucket cannot be read or written, perhaps only for now."""


class DamagedCheckpoint(RunError):
    """Its message follows the checkpoint's name."""


class RoleLost(RunError):
    """A process died, hung or failed. The run can start again from its last checkpoint."""

    role = ""
    nodes: Sequence[str] = ()
    """Where it ran, if that is known."""


class Overdue(RoleLost):
    """A deadline passed."""


class RoleFailed(RoleLost):
    """It raised an exception that nobody foresaw."""


class NodeDraining(RoleLost):
    """A learner's node is about to go."""


class BudgetSpent(RunError):
    """The run stops, and that is no failure."""


class ReplicaLost(RunError):
    """A call was cut short by the loss of a pool's replica, which is being replaced."""


class CallFailed(RunError):
    """A call raised an exception or passed its deadline, in a replica that is well."""


class TaskError(CallFailed):
    """A task's own code raised an exception on a row."""


class ChannelBroken(RunError):
    """A broadcast failed, and left the learner well."""


class EnginesLost(RoleLost):
    """Some engines failed in a sync, and are being replaced. The others can be synced again."""


class SyncError(RunError):
    """An engine's weights are not the learner's."""


class ModelFailure(Exception):
    """One call to a model got no answer. The run goes on."""

    kind = "server"

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind or self.kind


class PromptTooLong(ModelFailure, UsageError, ValueError):
    """A prompt and its reply budget exceed the context of a model that we host."""

    kind = "too_long"


class ContextOverflow(PromptTooLong):
    """A trajectory's own turns have filled the context."""


class SandboxFailure(Exception):
    """A program could not be run, through no fault of its own. The run goes on."""


class CallExpired(SandboxFailure):
    """A function that `ctx.call` ran overran its deadline, or ended its process."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists them all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names) or 'nothing'}."


def first_sentence(error: BaseException) -> str:
    """Of one of our own errors: what happened, without the advice."""
    return first_line(error).partition(". ")[0].rstrip(":.") + "."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
