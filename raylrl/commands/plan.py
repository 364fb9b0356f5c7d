"""The part of `raylrl check` that sizes a job: its memory for each role, and settings that fit given GPUs."""

from collections.abc import Callable
from pathlib import Path

import yaml

from raylrl.cluster.connection import local_gpu_memory_gb
from raylrl.commands.check_options import CheckOptions
from raylrl.config.overrides import merge
from raylrl.config.secrets import without_secrets
from raylrl.errors import UsageError
from raylrl.job import Job
from raylrl.sizing.estimate import estimate, misfits
from raylrl.sizing.proposal import propose


def planned(job: Job, options: CheckOptions) -> tuple[Job, Path]:
    """The job on `options.gpus`, and the settings file that gives it: the user's own words, under the proposal."""
    assert options.gpus and options.gpu_memory_gb
    file = Path(options.plan or f"{job.spec.code.name}-{options.gpus}gpu.yaml").expanduser()
    proposal = propose(job, options.gpus, options.gpu_memory_gb, options.gpus_per_node)
    tree = without_secrets(merge(job.asked, {"profile": job.settings.profile}, proposal))
    text = f"# For {options.gpus} GPUs of {options.gpu_memory_gb:g} GB, by an estimate of each role's memory.\n"
    text += yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    try:
        if file.exists() and file.read_text("utf-8") != text:
            raise UsageError(f"{file} exists, and holds other settings. Name another file in plan=FILE.")
        file.write_text(text, "utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot write {file}: {getattr(error, 'strerror', error)}.") from None
    return job.changed(proposal), file


def report_memory(job: Job, options: CheckOptions, show: Callable[[str], None]) -> None:
    estimates, size_gb = estimate(job), options.gpu_memory_gb or local_gpu_memory_gb()
    for it in estimates:
        parts = ", ".join(f"{name} {gb:.1f}" for name, gb in it.parts.items() if gb >= 0.05)
        show(f"{it.role}, about {it.gb:.1f} GB {'on each GPU' if it.gpus else 'in each process'} ({parts})")
    if not size_gb and any(it.gpus for it in estimates):
        show("give gpu_memory_gb to have these compared with a GPU")
    if size_gb and (faults := misfits(job, estimates, size_gb)):
        advice = f"`raylrl check gpus=N gpu_memory_gb={size_gb:g}` proposes settings that fit."
        raise UsageError(" ".join([*faults, advice]))
