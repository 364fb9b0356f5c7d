"""Finds a task by name or file, in a form that any node can rebuild it from."""

import linecache
import sys
import tokenize
import traceback
import types
from dataclasses import dataclass
from importlib import import_module
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

import cloudpickle

from raylrl.errors import UsageError, did_you_mean
from raylrl.records import derive_seed
from raylrl.tasks.api import Task

BUILT_IN = {
    "learn2ask": "raylrl.tasks.learn2ask.task",
    "text2chart": "raylrl.tasks.text2chart.task",
    "tldr": "raylrl.tasks.writing.tldr",
    "arxiv": "raylrl.tasks.writing.arxiv",
    "reflection": "raylrl.tasks.reflection.task",
    "rlaif": "raylrl.tasks.rlaif.task",
    "gsm8k": "raylrl.tasks.gsm8k.task",
}


@dataclass(frozen=True)
class TaskCode:
    """A built-in task's module, or a user's file with its text: other nodes may not have the file."""

    name: str
    location: str
    source: str | None = None
    class_name: str | None = None

    @staticmethod
    def find(task: str) -> "TaskCode":
        if task in BUILT_IN:
            return TaskCode(task, BUILT_IN[task])
        file, _, class_name = task.rpartition(":") if ".py:" in task else (task, "", "")
        if not file.endswith(".py"):
            raise UsageError(f'Unknown task "{task}". {did_you_mean(task, BUILT_IN)} Or name a file: task=./mine.py.')
        path = Path(file).expanduser().resolve()
        try:
            with tokenize.open(path) as stream:
                return TaskCode(path.stem, str(path), stream.read(), class_name or None)
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read the task file {file}: {getattr(error, 'strerror', error)}.") from None

    def text(self) -> str:
        """The task's code: a user's file, or every module in a built-in task's folder."""
        if self.source is not None:
            return self.source
        folder = Path(str(import_module(self.location).__file__)).parent
        return "".join(file.read_text("utf-8") for file in sorted(folder.glob("*.py")))

    def load(self) -> type[Task]:
        module = import_module(self.location) if self.source is None else self._run_source(self.source)
        found = {
            it.__name__: it
            for it in vars(module).values()
            if isinstance(it, type) and issubclass(it, Task) and it.__module__ == module.__name__
        }
        if self.class_name:
            if self.class_name not in found:
                raise UsageError(
                    f"{self.location} has no task {self.class_name}. {did_you_mean(self.class_name, found)}"
                )
            tasks = [found[self.class_name]]
        else:
            tasks = [it for it in found.values() if not any(it in other.__mro__[1:] for other in found.values())]
        if not tasks:
            raise UsageError(f"{self.location} defines no subclass of raylrl.Task.")
        if len(tasks) > 1:
            raise UsageError(f"{self.location} defines several tasks. Name one: task=FILE.py:{tasks[0].__name__}.")
        if tasks[0].rollout is Task.rollout or not iscoroutinefunction(tasks[0].rollout):
            raise UsageError(f"{tasks[0].__name__} must define `async def rollout(self, row, ctx)`.")
        return tasks[0]

    def _run_source(self, source: str) -> types.ModuleType:
        name = f"raylrl_task_{derive_seed(self.location, source)}"
        if name in sys.modules:
            return sys.modules[name]
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = self.location
        sys.path.append(str(Path(self.location).parent))  # It may import its neighbours.
        linecache.cache[self.location] = (len(source), None, source.splitlines(keepends=True), self.location)
        try:
            exec(compile(source, self.location, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise UsageError(f"{self.location} does not load:\n{users_traceback(error)}") from None
        cloudpickle.register_pickle_by_value(module)  # For `ctx.call`: no other process can import it.
        return module


@dataclass(frozen=True)
class TaskSpec:
    code: TaskCode
    settings: dict[str, Any]
    prompts: dict[str, str]

    def build(self) -> Task:
        task_type = self.code.load()
        task = task_type.__new__(task_type)
        task.settings, task.prompts = task_type.settings_type.model_validate(self.settings), self.prompts
        task_type.__init__(task)  # Last, so that a task's own __init__ can read its settings.
        return task


def read_prompts(task_type: type[Task], replacements: dict[str, str]) -> dict[str, str]:
    folder = task_type.prompt_folder
    files = {file.stem: file for file in folder.glob("*.txt")} if folder else {}
    for name, file in replacements.items():
        if name not in files:
            known = [f"prompts.{it}" for it in files]
            raise UsageError(f"Unknown setting prompts.{name}. {did_you_mean(f'prompts.{name}', known)}")
        files[name] = Path(file).expanduser()
    prompts = {}
    for name, path in files.items():
        try:
            prompts[name] = path.read_text("utf-8-sig").strip()
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read prompts.{name}={path}: {getattr(error, 'strerror', error)}.") from None
    return prompts


def users_traceback(error: Exception) -> str:
    """The traceback without the frame that caught it."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
