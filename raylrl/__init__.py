"""Reinforcement learning of language models on Ray. What a task needs is exported here; the rest is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raylrl.agents.tools import with_tools
    from raylrl.config.settings import Settings
    from raylrl.data.checks import read_rows
    from raylrl.errors import ModelFailure, SandboxFailure, SkipRow
    from raylrl.judging.answers import read_json
    from raylrl.judging.quoting import quoted
    from raylrl.judging.rubric import Rubric
    from raylrl.messages import Message, as_messages, unfolded
    from raylrl.records import Episode, Reply, Row
    from raylrl.tasks.api import Context, Task
    from raylrl.tasks.joint import JointAction, joint_rollout

__all__ = [
    "Context",
    "Episode",
    "JointAction",
    "Message",
    "ModelFailure",
    "Reply",
    "Row",
    "Rubric",
    "SandboxFailure",
    "Settings",
    "SkipRow",
    "Task",
    "as_messages",
    "joint_rollout",
    "quoted",
    "read_json",
    "read_rows",
    "unfolded",
    "with_tools",
]

_HOMES = {
    "Context": "tasks.api",
    "Episode": "records",
    "JointAction": "tasks.joint",
    "Message": "messages",
    "ModelFailure": "errors",
    "Reply": "records",
    "Row": "records",
    "Rubric": "judging.rubric",
    "SandboxFailure": "errors",
    "Settings": "config.settings",
    "SkipRow": "errors",
    "Task": "tasks.api",
    "as_messages": "messages",
    "joint_rollout": "tasks.joint",
    "quoted": "judging.quoting",
    "read_json": "judging.answers",
    "read_rows": "data.checks",
    "unfolded": "messages",
    "with_tools": "agents.tools",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the learner's tensor code imports on a machine that has only torch and transformers.
    if name not in _HOMES:
        raise AttributeError(f"module 'raylrl' has no attribute {name!r}")
    return getattr(import_module(f"raylrl.{_HOMES[name]}"), name)
