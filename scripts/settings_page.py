"""Prints docs/settings.md, from the settings' types: python scripts/settings_page.py > docs/settings.md"""

import re

from raylrl.config.listing import listing
from raylrl.config.settings import Settings
from raylrl.tasks.loading import BUILT_IN, TaskCode

OPENING = """# Settings

<!-- Made by scripts/settings_page.py from the settings' types. Change those, and run it again. -->

Later layers win: the defaults below, the profile, the algorithm's, the task's own, `config=FILE.yaml`, then `key=value`
words. If you choose another `algo` than the task's, its layer goes over the task's. `null` unsets a value.
`raylrl run task=NAME --help` shows the result, as does a run's `config.yaml`.

`profile` is `cpu`, `gpu` (LoRA, with models that fit one GPU of 24 GB) or `paper` (all weights, with models that fit
eight of 80 GB). The GPUs that an autoscaler could bring count too. The values are in
[`raylrl/config/profiles.yaml`](../raylrl/config/profiles.yaml), and in each task's folder. For a role on GPUs, the
[sizes](memory.md#what-the-plan-chooses) that you and the task leave unset come from a plan, and not from the
defaults below.
"""


# Keys that stand in several sections with the same meaning. Each set gets one row.
RECURRING = {
    r"(.*\.)(cpus|accelerator|labels)": ("cpus`, `.accelerator`, `.labels", "See [Placement](clusters.md#placement)."),
    r"(?!models\.)(.*\.sampling\.)\w+": ("*", "Each replaces the model's own, if set."),
}


def row(setting):
    for pattern, (keys, meaning) in RECURRING.items():
        if found := re.fullmatch(pattern, setting.key):
            return f"| `{found[1]}{keys}` | | {meaning} |\n"
    return f"| `{setting.key}` | `{setting.value or 'null'}` | {setting.meaning} |\n"


def table(title, settings, opening=""):
    rows = "".join(dict.fromkeys(map(row, settings)))
    return f"\n## {title}\n\n{opening}| Key | Default | Meaning |\n|---|---|---|\n{rows}" if rows else ""


def page():
    models = [it for it in listing(Settings, {"models": {"NAME": {}}}) if it.key.startswith("models.")]
    text, listed = OPENING + table("The run", listing(Settings, {})) + table("Models", models), {}
    for task in BUILT_IN:
        settings = listing(TaskCode.find(task).load().settings_type, {})
        own = [it for it in settings if it.key.partition(".")[0] not in Settings.model_fields]
        base = next((name for name, its in listed.items() if its and set(its) < set(own)), None)
        further = [it for it in own if it not in listed.get(base, ())]
        text += table(f"task={task}", further, f"Those of `task={base}`, and:\n\n" if base else "")
        listed[task] = own
    return text


if __name__ == "__main__":
    print(page(), end="")
