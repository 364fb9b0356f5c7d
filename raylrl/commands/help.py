"""`raylrl run task=NAME --help`: each setting, with the value that a run would give it, and its meaning.

*Words* are the `key=value` arguments of the command line. A *task* is the code that defines prompts and rewards, and
may add settings. Its *policies* are the models that it trains. A *profile* is the set of defaults for one size of
hardware.
"""

import shutil
import textwrap
from collections.abc import Iterable, Sequence

from raylrl.commands.task_arguments import TaskArguments
from raylrl.config.listing import ListedSetting, list_settings
from raylrl.config.resolve import requested_profile
from raylrl.config.secrets import mask_secrets
from raylrl.config.settings import Settings
from raylrl.tasks.loading import read_prompts

MEANING_COLUMN = 46  # Each setting's meaning starts this many characters into the line.
MIN_WIDTH = 100
WIDTH_WITHOUT_A_TERMINAL = 120


def task_help(words: Sequence[str]) -> str:
    """Returns the help text for the task that `words` name, showing the values that they would give.

    This asks no cluster for its GPUs, and checks no values, so it works before a required setting is given.
    """
    # `arguments.asked` is what the user has set, and `arguments.code` says where the task is defined. A data set may
    # have a task of its own, and `arguments.source_types` has the settings class of each such task.
    arguments = TaskArguments.read(words)
    task_type = arguments.task_type
    profile = requested_profile(arguments.asked.get("profile")) or "cpu"
    unchecked_values = arguments.merged_with_defaults(profile, command="run")
    values = mask_secrets(unchecked_values, task_type.settings_type, arguments.source_types)
    settings = list(list_settings(task_type.settings_type, values))

    first_policy = task_type.policies[0]
    other_models = list(task_type.policies[1:])
    other_models += [name for name in values["models"] if name not in task_type.policies]
    # These are the settings that every task has, with the defaults that their fields declare.
    base_settings = list_settings(Settings, {"models": {name: {} for name in other_models}})
    base_values = {setting.key: setting.value for setting in base_settings}

    task_settings = [setting for setting in settings if setting.key.partition(".")[0] not in Settings.model_fields]
    no_replacements: dict[str, str] = {}
    prompt_names = sorted(read_prompts(task_type, no_replacements))  # These are the prompts that come with the task.
    for name in prompt_names:
        task_settings.append(
            ListedSetting(f"prompts.{name}", "null", f'A file that replaces the task\'s "{name}" prompt.')
        )
    run_settings = [
        setting for setting in settings if setting.key in base_values and not setting.key.startswith("models.")
    ]
    sections = {
        "The task's own settings": task_settings,
        "The run's settings": run_settings,
        f"The model {first_policy}": _settings_of_model(first_policy, settings),
    }
    for name in other_models:
        title = f"The model {name}, which takes the same settings. Beside its path and url, these have other defaults"
        sections[title] = [
            setting
            for setting in _settings_of_model(name, settings)
            if setting.value != base_values[setting.key] or setting.key.endswith((".path", ".url"))
        ]

    heading = f"The settings of task {arguments.code.name}, under profile={profile}. Change any of them with key=value."
    if profile != "cpu":
        heading += (
            " The GPU counts and memory settings that you leave unset are chosen to fit your hardware, and may differ"
            " from those below. `raylrl check` shows what is chosen."
        )
    paragraphs = [heading]
    for title, section_settings in sections.items():
        if section_settings:
            paragraphs.append(f"{title}:\n{_in_two_columns(section_settings)}")
    return "\n\n".join(paragraphs)


def _settings_of_model(name: str, settings: Iterable[ListedSetting]) -> list[ListedSetting]:
    return [setting for setting in settings if setting.key.startswith(f"models.{name}.")]


def _in_two_columns(settings: Iterable[ListedSetting]) -> str:
    """Returns `key=value` on the left and the meaning on the right. If the left is too long, the meaning is below."""
    terminal_width = shutil.get_terminal_size((WIDTH_WITHOUT_A_TERMINAL, 0)).columns
    meaning_width = max(terminal_width, MIN_WIDTH) - MEANING_COLUMN
    lines = []
    for setting in settings:
        first_line = f"  {setting.key}={setting.value}"
        meaning_lines = textwrap.wrap(setting.meaning, meaning_width)
        leaves_a_gap = len(first_line) < MEANING_COLUMN - 1
        if leaves_a_gap and meaning_lines:
            first_line = first_line.ljust(MEANING_COLUMN) + meaning_lines.pop(0)
        lines.append(first_line)
        for meaning_line in meaning_lines:
            lines.append(" " * MEANING_COLUMN + meaning_line)
    return "\n".join(lines)
