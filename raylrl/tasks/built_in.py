"""Tells which parts of a task are raylrl's own, and which a user wrote.

raylrl knows what its own methods call and read, so it can plan and check more exactly for them than for a user's.
"""

from raylrl.tasks.api import Task
from raylrl.tasks.loading import BUILT_IN


def is_defined_by_user(task: Task, method_name: str) -> bool:
    """Returns whether a user wrote the task's method of that name.

    That is not so if the task only inherits the method, whether from `Task` or from a built-in task.
    """
    for task_class in type(task).__mro__:  # From the task's own class up to `Task`.
        if is_built_in(task_class):
            return False
        if method_name in vars(task_class):
            return True
    return False


def is_built_in(task_class: type) -> bool:
    """Returns whether `task_class` is `Task` itself, or is in a module that the table of built-in tasks lists."""
    if task_class is Task:
        return True
    return any(task_class.__module__ == f"raylrl.tasks.{entry.module}" for entry in BUILT_IN.values())
