"""Errors whose message is the whole story: they are shown without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

CAUSED_BY_OUTAGE = {
    "connection",
    "timeout",
    "server",
    "rate_limit",
}  # The kinds of `ModelFailure` that an outage gives.
CAUSED_BY_INPUT = {"refused", "too_long"}  # The kinds that the text which was sent can cause.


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
    """A checkpoint cannot be loaded. The message is a clause that goes after "Checkpoint NAME is damaged:"."""


class RoleFailure(RunError):
    """A process died, hung or failed. The run can start again from its last checkpoint."""

    role = ""
    nodes: Sequence[str] = ()
    """Where it ran, if that is known."""
    is_of_learner = False
    """Whether the process was a learner's. The engines and judges may then be kept when the run restarts."""


class RoleTimeout(RoleFailure):
    """A role did not answer within its deadline."""


class RoleException(RoleFailure):
    """A role raised an exception that is none of ours."""


class LearnerFailure(RoleFailure):
    """A learner failed after every role had started. The engines and judges may well be healthy."""

    def __init__(self, failure: RoleFailure) -> None:
        super().__init__(failure)
        self.role, self.nodes = failure.role, failure.nodes


class NodeDraining(RoleFailure):
    """A learner's node is about to go."""


class BudgetSpent(RunError):
    """One of the `budget.*` limits is reached. The run saves, and ends with status 0."""


class ReplicaFailure(RunError):
    """A call was cut short because a pool's replica failed. That replica is being replaced."""


class ReplicaLeaving(RunError):
    """A replica that its pool no longer needs has refused a new request, which goes to another."""


class CallFailed(RunError):
    """A call raised an exception or passed its deadline, in a replica that is healthy."""


class TaskError(CallFailed):
    """A task's own code raised an exception on a row."""


class ChannelBroken(RunError):
    """A broadcast failed, and left the learner healthy."""


class EngineFailure(RoleFailure):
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
    """The sandbox could not run a program, or a function in `ctx.call` did not finish. The run goes on."""


class CallExpired(SandboxFailure):
    """A function that `ctx.call` ran overran its deadline, or ended its process."""


def errors_in(error: BaseException) -> list[BaseException]:
    """Those within an `ExceptionGroup`, such as a `TaskGroup` raises, at any depth. Any other error stands alone."""
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    found = []
    for part in error.exceptions:
        found += errors_in(part)
    return found


def ours_in(error: BaseException) -> Exception | None:
    """The error of ours that has escaped from a user's code, alone or in a group. None if the fault is that code's.

    An error that stops the run comes first. One that costs only a row does not hide a bug that stands beside it.
    """
    errors = errors_in(error)
    for part in errors:
        if isinstance(part, RunError) and not isinstance(part, ModelFailure):
            return part
    failures = [part for part in errors if isinstance(part, ModelFailure | SandboxFailure)]
    if len(failures) < len(errors):
        return None
    # A prompt that is too long counts against the policy or the row, which an outage beside it must not.
    return min(failures, key=lambda failure: isinstance(failure, PromptTooLong))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists them all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names) or 'nothing'}."


def first_sentence(error: BaseException) -> str:
    """Our own errors say what happened in their first sentence, and give advice after it."""
    return first_line(error).partition(". ")[0].rstrip(":.") + "."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
