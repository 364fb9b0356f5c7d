"""Prints docs/settings.md, from the settings' classes: python scripts/settings_page.py > docs/settings.md"""

import re
from collections.abc import Iterable

from raylrl.config.listing import ListedSetting, list_settings
from raylrl.config.settings import Settings
from raylrl.tasks.loading import BUILT_IN_TASKS, TaskCode

INTRODUCTION = """# Settings

<!-- scripts/settings_page.py makes this page from the settings' docstrings. Change those, and run it again. -->

This page lists every setting. Give a setting on the command line as `key=value`, or in a YAML file that you name with
`config=FILE.yaml`. In a file, `loss.clip=0.3` is written `loss: {clip: 0.3}`. The value `null` unsets a setting.

The defaults in the tables are only the starting point. Each of these overrides those before it:

1. the defaults in the tables below
2. the profile's defaults
3. the defaults of the algorithm that `algo` names
4. the task's defaults
5. your config file
6. your `key=value` words

There is one exception: if you change the task's `algo`, items 3 and 4 swap, so the algorithm's defaults win.
To see the values that a task would really run with, use `raylrl run task=NAME --help`. A run also writes its values to
`config.yaml` in its folder.

A profile is a set of defaults for one size of hardware. Unless you set `profile`, raylrl takes the largest one that
your cluster has enough GPUs for, counting those that an autoscaler could add.

| `profile` | Is for |
|---|---|
| `cpu` | tiny models, on a machine with no GPU |
| `gpu` | LoRA, with models that fit on one GPU of 24 GB |
| `paper` | training all weights, with models that fit on eight GPUs of 80 GB |

The profiles' values are in [`raylrl/config/profiles.yaml`](../raylrl/config/profiles.yaml), and each task adds its own
in its folder. On GPUs, raylrl [fits the GPU counts and memory settings](memory.md#what-the-plan-chooses) to your
hardware, and ignores their defaults below. It keeps any value that you or the task set.
"""
MODELS_INTRODUCTION = """Each of a task's models has these settings under its own name, as in `models.policy.lr` or
`models.judge.url`. A model needs a `path` for raylrl to load, the `url` of a server, or an `alias`. The table has four
parts, in this order:

1. settings that say which model this is, and how it is prompted and sampled
2. settings for a model that raylrl loads, starting at `engine`
3. settings for a model behind a URL, starting at `api_key_env`
4. settings for a model that is trained, starting at `warmup`

"""

# Some keys recur in several sections with the same meaning. In each section, they share one row of the table.
PLACEMENT_KEY = re.compile(r"(?P<section>.*)\.(cpus|accelerator|labels)")
SAMPLING_OVERRIDE_KEY = re.compile(r"(?!models\.)(?P<section>.*\.sampling)\.\w+")


def table_row(setting: ListedSetting) -> str:
    placement = PLACEMENT_KEY.fullmatch(setting.key)
    if placement:
        keys = f"`{placement['section']}.cpus`, `.accelerator`, `.labels`"
        meaning = (
            "The CPUs, type of GPU and node labels that each process needs. See [Placement](clusters.md#placement)."
        )
        return f"| {keys} | | {meaning} |\n"
    sampling_override = SAMPLING_OVERRIDE_KEY.fullmatch(setting.key)
    if sampling_override:
        meaning = (
            "These override `models.NAME.sampling`: in evaluations under `eval`, and for the judge under `extraction`."
        )
        return f"| `{sampling_override['section']}.*` | | {meaning} |\n"
    return f"| `{setting.key}` | `{setting.value or 'null'}` | {setting.meaning} |\n"


def section(title: str, settings: Iterable[ListedSetting], introduction: str = "") -> str:
    """Returns a heading with a table of `settings` under it, or "" if there are none."""
    rows = []
    for setting in settings:
        row = table_row(setting)
        if row not in rows:
            rows.append(row)
    if not rows:
        return ""
    return f"\n## {title}\n\n{introduction}| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def settings_added_by(task_name: str) -> list[ListedSetting]:
    settings = list_settings(TaskCode.find(task_name).load().settings_type, {})
    return [setting for setting in settings if setting.key.partition(".")[0] not in Settings.model_fields]


def task_section(task_name: str, settings: list[ListedSetting], earlier_tasks: dict[str, list[ListedSetting]]) -> str:
    """Returns a task's section. If the task extends an earlier one's settings, only the further ones are listed."""
    title = f"task={task_name}"
    for earlier_name, earlier_settings in earlier_tasks.items():
        if earlier_settings and set(earlier_settings) < set(settings):
            further_settings = [setting for setting in settings if setting not in earlier_settings]
            introduction = f"This task has all the settings of `task={earlier_name}`, and these as well:\n\n"
            return section(title, further_settings, introduction)
    return section(title, settings)


def page() -> str:
    with_a_model = list_settings(Settings, {"models": {"NAME": {}}})
    model_settings = [setting for setting in with_a_model if setting.key.startswith("models.")]
    text = INTRODUCTION
    text += section("The run", list_settings(Settings, {}))
    text += section("Models", model_settings, MODELS_INTRODUCTION)

    earlier_tasks: dict[str, list[ListedSetting]] = {}
    for task_name in BUILT_IN_TASKS:
        settings = settings_added_by(task_name)
        text += task_section(task_name, settings, earlier_tasks)
        earlier_tasks[task_name] = settings
    return text


if __name__ == "__main__":
    print(page(), end="")
