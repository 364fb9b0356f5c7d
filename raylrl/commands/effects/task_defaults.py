"""The parts of a task's own defaults that would never apply, for a slip in their name."""

import difflib
from pathlib import Path
from typing import get_args

from raylrl.config.overrides import read_yaml
from raylrl.config.resolve import GPUS_NEEDED
from raylrl.config.settings import Algo
from raylrl.errors import UsageError, did_you_mean
from raylrl.tasks.job import Job

SECTIONS = ("extends", "all", *GPUS_NEEDED)
COMMANDS_WITH_A_TASK = ("run", "try", "check", "rows", "prepare", "score", "eval")
CASES = [f"algo={algo}" for algo in get_args(Algo)] + [f"command={command}" for command in COMMANDS_WITH_A_TASK]


def check_task_defaults(job: Job) -> None:
    for task_type in dict.fromkeys(type(own.task) for own in [job, *job.of_sources]):
        if task_type.profile_file:
            _check_sections(Path(task_type.profile_file))
        for case in task_type.defaults(job.settings.profile).get("when", {}):
            if case not in CASES:
                raise UsageError(
                    f'The defaults of {task_type.__name__} have "{case}" under `when`, which never applies. '
                    f"A case is algo=NAME or command=NAME. {did_you_mean(str(case).lower(), CASES)}"
                )


def _check_sections(file: Path) -> None:
    """A section of another name may be there for the YAML anchors in it."""
    sections = read_yaml(file)
    has_anchors = " &" in file.read_text("utf-8-sig")
    for name in sections:
        if name in SECTIONS:
            continue
        is_slip = name == "when" or bool(difflib.get_close_matches(name.lower(), SECTIONS, cutoff=0.8))
        if is_slip or not has_anchors:
            raise UsageError(f'{file} has the section "{name}", which is no profile. {did_you_mean(name, SECTIONS)}')
    if "extends" in sections:
        _check_sections(file.parent / sections["extends"])
