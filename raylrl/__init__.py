"""Reinforcement learning of language models on Ray. What a task needs is exported here; the rest is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylrl.config.settings import Settings
    from raylrl.errors import ModelFailure
    from raylrl.records import Episode, Reply
    from raylrl.tasks.api import Context, Task

__all__ = ["Context", "Episode", "ModelFailure", "Reply", "Settings", "Task"]

_HOMES = {
    "Context": "tasks.api",
    "Episode": "records",
    "ModelFailure": "errors",
    "Reply": "records",
    "Settings": "config.settings",
    "Task": "tasks.api",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the learner's tensor code imports on a machine that has only torch and transformers.
    if name not in _HOMES:
        raise AttributeError(f"module 'raylrl' has no attribute {name!r}")
    return getattr(import_module(f"raylrl.{_HOMES[name]}"), name)
