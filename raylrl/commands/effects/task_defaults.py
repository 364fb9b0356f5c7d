"""Refuses the parts of a task's own defaults that would never apply, because their name is misspelt.

A *profile* (cpu, gpu or paper) is the set of defaults for one size of hardware. A task's `profile_file` is a YAML file
with a section for each profile. It may also have a section `all` for every profile, and `extends`, which names a file
to inherit from. Under the key `when`, a section may hold *cases*: defaults that apply only under a condition such as
"algo=sft".

A *job* is a task with its settings. A source of rows, such as data.train.math, may use another task than the run's,
so each source has a job of its own.
"""

import difflib
from pathlib import Path
from typing import get_args

from raylrl.config.overrides import read_settings_yaml
from raylrl.config.resolve import GPUS_NEEDED_BY_PROFILE
from raylrl.config.settings import Algo
from raylrl.errors import UsageError, did_you_mean
from raylrl.tasks.job import Job

PROFILES = tuple(GPUS_NEEDED_BY_PROFILE)
SECTIONS = ("extends", "all", *PROFILES)
COMMANDS_WITH_A_TASK = ("run", "try", "check", "rows", "prepare", "score", "eval")
CASES = [f"algo={algo}" for algo in get_args(Algo)] + [f"command={command}" for command in COMMANDS_WITH_A_TASK]
MISSPELLING_SIMILARITY = 0.8  # A section's name that is this similar to a known one is taken for a misspelling.


def check_task_defaults(job: Job) -> None:
    """Raises if the run's task, or that of any source of rows, has defaults under an unknown section or case."""
    task_types = []
    for each_job in (job, *job.source_jobs):
        if type(each_job.task) not in task_types:
            task_types.append(type(each_job.task))

    for task_type in task_types:
        if task_type.profile_file:
            _check_sections(Path(task_type.profile_file))
        for case in task_type.defaults(job.settings.profile).get("when", {}):
            if case not in CASES:
                raise UsageError(
                    f'The defaults of {task_type.__name__} have "{case}" under `when`, which never applies. '
                    f"A case is algo=NAME or command=NAME. {did_you_mean(str(case).lower(), CASES)}"
                )


def _check_sections(file: Path) -> None:
    """Raises for an unknown section of a profile file, unless it may be there only to hold YAML anchors (`&name`)."""
    sections = read_settings_yaml(file)
    has_anchors = " &" in file.read_text("utf-8-sig")
    for name in sections:
        if name in SECTIONS:
            continue
        similar_names = difflib.get_close_matches(name.lower(), SECTIONS, cutoff=MISSPELLING_SIMILARITY)
        is_mistake = name == "when" or bool(similar_names)  # `when` belongs inside a section.
        if is_mistake or not has_anchors:
            raise UsageError(f'{file} has the section "{name}", which is no profile. {did_you_mean(name, SECTIONS)}')
    if "extends" in sections:
        _check_sections(file.parent / sections["extends"])
