"""How every command that hosts models gets its job sized for the GPUs at hand."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raylrl.console import say
from raylrl.imports import quick_imports
from raylrl.tasks.job import Job

if TYPE_CHECKING:
    from raylrl.sizing.plan import Plan


def fit_to_gpus(job: Job, used: Sequence[str] | None = None) -> Job:
    """The job under its plan, which is shown. `used` is as for `plan_for`."""
    if not (plan := plan_for(job, used)):
        return job
    say("\n".join(plan.table()))
    if job.settings.cluster.gpu_memory_gb:
        plan.check_against_found_gpus()
    return replace(job.changed(plan.changes), estimated_step_s=plan.step.seconds if plan.step else None)


def plan_for(job: Job, used: Sequence[str] | None = None) -> "Plan | None":
    """For a command that only serves the models `used`, or else for a run. None if no role is on a GPU."""
    settings, task, is_training = job.settings, job.task, used is None
    used = list(dict.fromkeys([*(job.used_models() if used is None else used), *job.undeclared_models()]))
    trained = [*task.policies, task.reward_model] if is_training else []
    models = {it: settings.models[it] for it in map(settings.target_of, used) if settings.models[it].is_hosted}
    if not any(it.gpus or (name in trained and it.learner.gpus) for name, it in models.items()):
        return None
    with quick_imports():  # It takes seconds to import, which a job without GPUs is spared.
        from raylrl.sizing.plan import make_plan
    return make_plan(job, used, is_training=is_training)
