"""The part of `raylrl check` that sizes a job: the plan that a run would make, and a settings file that holds it."""

from collections.abc import Callable
from pathlib import Path

import yaml

from raylrl.commands.check_options import CheckOptions
from raylrl.config.overrides import Tree, merge
from raylrl.config.secrets import without_secrets
from raylrl.errors import UsageError
from raylrl.job import Job
from raylrl.sizing.estimate import estimate
from raylrl.sizing.fitting import plan_for


def planned(job: Job, options: CheckOptions, show: Callable[[str], None]) -> Job:
    cluster = job.settings.cluster
    if not (plan := plan_for(job)):
        show("no role is on a GPU")
        return job
    show("\n".join(plan.table()))
    if cluster.gpu_memory_gb and not options.is_for_elsewhere(cluster):
        plan.check_against_found_gpus()
    if cluster.gpus or options.plan:
        file = Path(options.plan or f"{job.spec.code.name}-{cluster.gpus}gpu.yaml").expanduser()
        _write(file, merge(job.asked, {"profile": job.settings.profile}, plan.changes), plan.gpus)
        show(f"to keep these sizes, run `raylrl run config={file}`")
    return job.changed(plan.changes)


def report_memory(job: Job, show: Callable[[str], None]) -> None:
    for it in estimate(job):
        parts = ", ".join(f"{name} {gb:.1f}" for name, gb in it.parts.items() if gb >= 0.05)
        show(f"{it.role}, about {it.gb:.1f} GB {'on each GPU' if it.gpus else 'in each process'} ({parts})")


def _write(file: Path, settings: Tree, gpus: int) -> None:
    settings.get("cluster", {}).pop("gpus", None)  # The sizes now say how many, and the real nodes can be asked.
    text = f"# For {gpus} GPUs, by an estimate of each role's memory.\n"
    text += yaml.safe_dump(without_secrets(settings), sort_keys=False, allow_unicode=True)
    try:
        if file.exists() and file.read_text("utf-8") != text:
            raise UsageError(f"{file} exists, and holds other settings. Name another file in plan=FILE.")
        file.write_text(text, "utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot write {file}: {getattr(error, 'strerror', error)}.") from None
