"""Finds a task by name or file, in a form that any node can rebuild it from."""

import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib.metadata import entry_points
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any, NamedTuple

from raylrl.config.overrides import merge
from raylrl.config.settings import Settings
from raylrl.errors import UsageError, did_you_mean
from raylrl.imports import require_extra
from raylrl.sandbox.protocol import SANDBOX_MODULES
from raylrl.tasks.api import Task
from raylrl.tasks.user_code import IN_A_FILE, PICKLED, UserFunction, UserModule

ENTRY_POINTS = "raylrl.tasks"
MISSPELT_ABOVE = 0.85  # How like a hook a name must be. "evalute" and "evaluate" have 0.93.


class BuiltIn(NamedTuple):
    module: str
    purpose: str
    needs: tuple[str, ...] = ()
    """The modules that only the extra of the task's name installs."""


BUILT_IN = {
    "learn2ask": BuiltIn("learn2ask.task", "what to ask a patient next, and when to stop"),
    "text2chart": BuiltIn(
        "text2chart.task",
        "a coder draws charts, and a describer reads its programs",
        ("codebleu", "nltk", "rouge_score", "tree_sitter_python"),
    ),
    "tldr": BuiltIn("writing.tldr", "two agents summarise a post together"),
    "arxiv": BuiltIn("writing.arxiv", "two agents expand an abstract together"),
    "reflection": BuiltIn("reflection.task", "notes on a user's preferences, from session to session"),
    "rlaif": BuiltIn("rlaif.task", "a style in plain words, by a pairwise judge"),
    "gsm8k": BuiltIn("gsm8k.task", "word problems with checked answers", ("math_verify",)),
    "code": BuiltIn("code.task", "programs graded by hidden tests"),
    "prompts": BuiltIn("prompts.task", "your own rows, with reward functions or a rubric"),
    "environment": BuiltIn("prompts.environment", "your own class with reset and step"),
}

MAIN_TASK = "learn2ask"  # The self-test trains it.


def task_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names)]))


@dataclass(frozen=True)
class TaskCode:
    name: str
    module: UserModule
    class_name: str | None = None

    @staticmethod
    def find(task: str) -> "TaskCode":
        if task in BUILT_IN:
            return TaskCode(task, UserModule(f"raylrl.tasks.{BUILT_IN[task].module}"))
        file, _, class_name = task.rpartition(":") if IN_A_FILE.search(task) else (task, "", "")
        if file.endswith((".py", PICKLED)):
            module = UserModule.read(file, "task")
            name = class_name if file.endswith(PICKLED) else Path(module.location).stem
            return TaskCode(name, module, class_name or None)
        offered = {it.value: it for it in entry_points(group=ENTRY_POINTS, name=task)}
        if not offered:
            raise UsageError(
                f'Unknown task "{task}". {did_you_mean(task, task_names())} Or name a file: task=./mine.py.'
            )
        if len(offered) > 1:
            raise UsageError(f'Several packages offer the task "{task}": {", ".join(offered)}. Uninstall all but one.')
        (entry,) = offered.values()
        return TaskCode(task, UserModule(entry.module), entry.attr)

    def check_installed(self) -> None:
        if self.module.source is None and self.name in BUILT_IN:
            require_extra(self.name, BUILT_IN[self.name].needs, f"task={self.name}")
        if self.load().uses_sandbox:
            require_extra("sandbox", SANDBOX_MODULES, "The sandbox")

    def text(self) -> str:
        """The task's code: a user's file, or every module in an installed task's package."""
        if self.module.source is not None:
            return str(self.module.source)
        module = self.module.load()
        file = Path(str(module.__file__))
        return "".join(
            it.read_text("utf-8") for it in (sorted(file.parent.glob("*.py")) if module.__package__ else [file])
        )

    def load(self) -> type[Task]:
        module, location = self.module.load(), self.module.location
        found = {name: it for name, it in vars(module).items() if isinstance(it, type) and issubclass(it, Task)}
        own = {name: it for name, it in found.items() if it.__module__ == module.__name__}
        if self.class_name:
            if self.class_name not in found:
                raise UsageError(f"{location} has no task {self.class_name}. {did_you_mean(self.class_name, own)}")
            tasks = [found[self.class_name]]
        else:
            tasks = [
                it for it in dict.fromkeys(own.values()) if not any(it in other.__mro__[1:] for other in own.values())
            ]
        if not tasks:
            raise UsageError(f"{location} defines no subclass of raylrl.Task.")
        if len(tasks) > 1:
            raise UsageError(f"{location} defines several tasks. Name one: task=FILE.py:{tasks[0].__name__}.")
        if tasks[0].rollout is Task.rollout or not iscoroutinefunction(tasks[0].rollout):
            raise UsageError(f"{tasks[0].__name__} must define `async def rollout(self, row, ctx)`.")
        self._check_spelling(tasks[0])
        return tasks[0]

    def _check_spelling(self, task: type[Task]) -> None:
        """Refuses a member that nothing uses, and whose name is nearly that of a hook which the task lacks."""
        if not isinstance(self.module.source, str):
            return
        code = self.module.source + "".join(content.decode(errors="replace") for _, content in self.module.neighbours)
        inherited = {name for base in task.__mro__[1:] for name in vars(base)}
        lacking = [name for name in vars(Task) if name not in vars(task) and not name.startswith("_")]
        for name in vars(task):
            if name in inherited or name.startswith("_"):
                continue
            meant = get_close_matches(name, lacking, n=1, cutoff=MISSPELT_ABOVE)
            if meant and len(re.findall(rf"\b{re.escape(name)}\b", code)) == 1:
                raise UsageError(
                    f"Nothing uses {task.__name__}.{name}. Did you mean {meant[0]}? If not, rename it or remove it."
                )


@dataclass(frozen=True)
class TaskSpec:
    code: TaskCode
    settings: dict[str, Any]
    prompts: dict[str, str]
    functions: dict[str, UserFunction]
    sources: dict[str, "TaskSpec"] = field(default_factory=dict)
    """By the key of each named source. Their `settings` are only those that differ from the run's."""

    def of(self, source: str) -> "TaskSpec":
        own = self.sources[source]
        kept = self.settings.keys() if own.code == self.code else Settings.model_fields.keys()
        inherited = {key: self.settings[key] for key in kept}
        if "reward" in own.settings:
            inherited.pop("reward_weights", None)  # They belong to the run's rewards, which this source replaces.
        return TaskSpec(own.code, merge(inherited, own.settings), own.prompts, own.functions)

    def build(self) -> Task:
        task_type = self.code.load()
        task = task_type.__new__(task_type)
        task.settings, task.prompts = task_type.settings_type.model_validate(self.settings), self.prompts
        task.functions = self.functions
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
