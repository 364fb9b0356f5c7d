"""Tells which parts of a task are raylrl's own, and which a user wrote.

raylrl knows what its own methods call and read, so it can plan and check more exactly for them than for a user's.
"""

from raylrl.tasks.api import Task
from raylrl.tasks.loading import BUILT_IN_TASKS


def is_defined_by_user(task: Task, method_name: str) -> bool:
    """Returns whether a user wrote the task's method of that name.

    A method that the task inherits from one of raylrl's classes gives False. A method that it inherits from another of
    the user's classes gives True, wherever that class stands among the task's bases.
    """
    defining_module: str = getattr(task, method_name).__module__
    return not defining_module.startswith("raylrl.")


def is_built_in_task_class(task_class: type) -> bool:
    """Returns whether `task_class` is `Task` itself, or is in a module that the table of built-in tasks lists."""
    if task_class is Task:
        return True
    return any(task_class.__module__ == f"raylrl.tasks.{task.module}" for task in BUILT_IN_TASKS.values())
