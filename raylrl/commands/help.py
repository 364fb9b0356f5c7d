"""`raylrl run task=NAME --help`: each setting, with the value that a run would give it, and its meaning."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence

from raylrl.commands.arguments import TaskArguments
from raylrl.config.listing import Setting, listing
from raylrl.config.resolve import named_profile
from raylrl.config.secrets import without_secrets
from raylrl.config.settings import Settings
from raylrl.tasks.loading import read_prompts

KEY_WIDTH, MIN_WIDTH = 46, 100


def task_help(words: Sequence[str]) -> str:
    """It asks no cluster for its GPUs, and needs no required setting."""
    given = TaskArguments.read(words)
    task, profile = given.task_type, named_profile(given.asked.get("profile")) or "cpu"
    values = without_secrets(given.layered(profile, "run"), task.settings_type, given.source_types)
    policy, *others = dict.fromkeys([*task.policies, *values["models"]])
    settings = list(listing(task.settings_type, values))
    plain = {it.key: it.value for it in listing(Settings, {"models": dict.fromkeys(others, {})})}  # noqa: RUF024
    sections = {
        "The task's own": [it for it in settings if it.key.partition(".")[0] not in Settings.model_fields]
        + [
            Setting(f"prompts.{it}", "null", "A file in place of this prompt.") for it in sorted(read_prompts(task, {}))
        ],
        "The run": [it for it in settings if it.key in plain and not it.key.startswith("models.")],
        f"The model {policy}": [it for it in settings if it.key.startswith(f"models.{policy}.")],
    }
    for name in others:
        own = (it for it in settings if it.key.startswith(f"models.{name}."))
        changed = [it for it in own if it.value != plain[it.key] or it.key.endswith((".path", ".url"))]
        sections[f"The model {name}, which has all the same settings. These differ from their usual values"] = changed
    heading = f"The settings of task {given.code.name}, under profile={profile}. Give others as key=value."
    if profile != "cpu":
        heading += " The sizes of roles on GPUs come from a plan, unless you set them. `raylrl check` shows it."
    return "\n\n".join([heading, *(f"{title}:\n{_lines(found)}" for title, found in sections.items() if found)])


def _lines(settings: Iterable[Setting]) -> str:
    width, indent, lines = max(shutil.get_terminal_size((120, 0)).columns, MIN_WIDTH), " " * KEY_WIDTH, []
    for setting in settings:
        word, meaning = f"  {setting.key}={setting.value}", textwrap.wrap(setting.meaning, width - KEY_WIDTH)
        if len(word) < KEY_WIDTH - 1 and meaning:
            word = word.ljust(KEY_WIDTH) + meaning.pop(0)
        lines += [word, *(indent + it for it in meaning)]
    return "\n".join(lines)
