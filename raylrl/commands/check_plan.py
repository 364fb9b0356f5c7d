"""The part of `raylrl check` that shows a run's plan, how long the run would take, and the memory that it would need.

A *job* is a task with its checked settings. A *role* is one kind of process in a run, such as the workers that train a
policy or the engines that serve a judge. The *plan* chooses the sizes that the user left unset, such as each role's
number of GPUs, from an estimate of memory. A *profile* is the set of defaults for one size of hardware.
"""

import math
from collections.abc import Callable
from pathlib import Path

import yaml

from raylrl.commands.arguments import CheckOptions
from raylrl.config.overrides import SettingsTree, deep_merge
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.sizing.fitting import plan_for
from raylrl.sizing.memory import peak_gb_of_cpu_roles, peak_memory_of_each_role
from raylrl.sizing.step_time import StepTime, format_two_digits
from raylrl.store.folder import mask_job_secrets
from raylrl.tasks.job import Job

SECONDS_PER_HOUR = 3600
SMALLEST_SHOWN_GB = 0.05  # Anything less would be printed as 0.0.


def show_and_apply_plan(job: Job, options: CheckOptions, row_count: int, show: Callable[[str], None]) -> Job:
    """Shows the plan, and returns the job with the planned sizes among its settings.

    If the user gave `gpus=N` (short for `cluster.gpus`) or `plan=FILE`, the sizes are also written to a file that
    `config=` accepts.
    """
    plan = plan_for(job)
    if not plan:
        show("no role is on a GPU")
        return job
    show("\n".join(plan.table_lines()))
    steps = _expected_steps(job.settings, row_count)
    step_time = plan.step_time  # This is the estimated range of a step's seconds, if there is an estimate.
    if step_time and steps:
        show(_describe_duration(steps, step_time, gpus=plan.gpus_used))

    cluster = job.settings.cluster
    if cluster.gpu_memory_gb and not options.is_for_another_cluster(cluster):
        # The plan relied on the GPU memory that the user stated, so the real GPUs must have that much. A user who
        # states their number too, and gives no `--smoke`, is planning for another cluster.
        plan.check_against_real_hardware()
    if cluster.gpus or options.plan:
        default_name = f"{job.spec.code.name}-{cluster.gpus}gpu.yaml"
        file = Path(options.plan or default_name).expanduser()
        asked_and_planned = deep_merge(job.user_settings, {"profile": job.settings.profile}, plan.planned_settings)
        without_secrets = mask_job_secrets(job, asked_and_planned)
        _write_config(file, without_secrets, plan.gpus_available)
        show(f"to keep these sizes, run `raylrl run config={file}`")
    return job.with_settings(plan.planned_settings)


def show_memory(job: Job, show: Callable[[str], None]) -> None:
    """Shows the estimated memory of each role, with its parts, and then that of all the roles on CPUs together."""
    for role_memory in peak_memory_of_each_role(job):
        parts = [f"{name} {gb:.1f}" for name, gb in role_memory.gb_by_part.items() if gb >= SMALLEST_SHOWN_GB]
        where = "on each GPU" if role_memory.gpus_per_rank else "in each process"
        show(f"{role_memory.role_name}, about {role_memory.total_gb:.1f} GB {where} ({', '.join(parts)})")
    cpu_roles_gb = peak_gb_of_cpu_roles(job)
    if cpu_roles_gb:
        show(f"the roles on CPUs, about {cpu_roles_gb:.1f} GB together")


def _expected_steps(settings: Settings, row_count: int) -> int:
    """Returns the `steps` setting, or else about as many steps as the epochs over `row_count` rows would take."""
    if settings.steps:
        return settings.steps
    trained_rows: float = row_count
    holds_rows_out = settings.eval.every and not settings.data.eval
    if holds_rows_out:
        trained_rows = row_count * (1 - settings.data.eval_fraction)
    epochs = settings.epochs or 1
    return math.ceil(epochs * trained_rows / settings.batch.prompts)


def _describe_duration(steps: int, step_time: StepTime, gpus: int) -> str:
    least_hours = steps * step_time.least_s / SECONDS_PER_HOUR
    most_hours = steps * step_time.most_s / SECONDS_PER_HOUR
    return (
        f"about {steps} steps would take {format_two_digits(least_hours)} to {format_two_digits(most_hours)} hours, "
        f"or {format_two_digits(least_hours * gpus)} to {format_two_digits(most_hours * gpus)} GPU-hours"
    )


def _write_config(file: Path, settings: SettingsTree, gpus: int) -> None:
    """Writes `settings` as YAML. A file that already has other content is never overwritten."""
    # `cluster.gpus` is left out: the sizes say how many GPUs are needed, and a run can ask the real nodes for theirs.
    settings.get("cluster", {}).pop("gpus", None)
    text = f"# For {gpus} GPUs, by an estimate of each role's memory.\n"
    text += yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    try:
        if file.exists() and file.read_text("utf-8") != text:
            raise UsageError(f"{file} exists, and holds other settings. Name another file in plan=FILE.")
        file.write_text(text, "utf-8")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"Cannot write {file}: {reason}.") from None
