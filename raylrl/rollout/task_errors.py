"""Decides how an exception that escaped from a task's code is reported: as raylrl's own error, or as the task's bug.

An `Item` is a data row with its id and the key of its data source. A "hook" is one of the task's methods, such as
`rollout`.
"""

from raylrl.data.checks import to_json
from raylrl.data.items import Item
from raylrl.errors import (
    CannotPlayBack,
    ModelFailure,
    SandboxFailure,
    TaskError,
    UsageError,
    flatten_exception_group,
    raylrl_error_in,
)
from raylrl.tasks.user_code import format_user_traceback

# If the task lets one of these errors escape, the run goes on.
MODEL_OR_SANDBOX_ERRORS = (ModelFailure, SandboxFailure)
MAX_ROW_CHARS = 500


def error_to_report(error: BaseException, hook: str, item: Item) -> Exception:
    """Returns the exception to raise for an `error` that escaped from the task's method `hook`, on the row `item`.

    An error of raylrl's own is taken out of any exception group around it. Any other becomes a `TaskError` that shows
    the user's part of the traceback, and the row.
    """
    raylrl_error = raylrl_error_in(error)
    if raylrl_error is None:
        raylrl_error = _wrapped_playback_refusal(error)
    if raylrl_error is None:
        return _as_task_error(error, hook, item)
    # A usage error gets the row's id in its message. `PromptTooLong` is a model's failure as well as a usage error,
    # and stays as it is, so that the worker can catch it by its type.
    if isinstance(raylrl_error, UsageError) and not isinstance(raylrl_error, MODEL_OR_SANDBOX_ERRORS):
        error_type = CannotPlayBack if isinstance(raylrl_error, CannotPlayBack) else UsageError
        return error_type(f"Row {item.id}: {str(raylrl_error).rstrip('.')}.")
    return raylrl_error


def _as_task_error(error: BaseException, hook: str, item: Item) -> TaskError:
    """Returns a `TaskError` that shows the user's part of the traceback, and the start of the row."""
    members = flatten_exception_group(error)
    if all(repr(member) == repr(members[0]) for member in members):
        error = members[0]  # Each reply of a group often meets the same bug, which is then shown once.
    row_text = to_json(item.row)
    if len(row_text) > MAX_ROW_CHARS:
        row_text = f"{row_text[:MAX_ROW_CHARS]}..."
    return TaskError(f"The task's {hook} failed on row {item.id}:\n{format_user_traceback(error)}\nThe row: {row_text}")


def _wrapped_playback_refusal(error: BaseException) -> CannotPlayBack | None:
    """Returns a `CannotPlayBack` that was being handled when `error` was raised, however far back, or None.

    raylrl raises that error when it runs a task on saved replies in place of a model, and the task asks for something
    that those replies lack. An agent framework may catch it and raise an error of its own, which should not be reported
    as a bug in the task.
    """
    errors = flatten_exception_group(error)
    for candidate in errors:  # The list grows as this loop runs.
        if isinstance(candidate, CannotPlayBack):
            return candidate
        if candidate.__context__ is not None:
            # An error that was taken out of its group has that group as its context, so it can turn up again.
            errors += [earlier for earlier in flatten_exception_group(candidate.__context__) if earlier not in errors]
    return None
