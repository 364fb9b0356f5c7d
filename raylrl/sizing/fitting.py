"""Sizes a job for the GPUs at hand. Every command that hosts models comes through here.

A *plan* chooses the settings that the user left open, such as how many workers a learner has and how many replicas a
judge has, so that every role fits in memory and a step is as short as it can be.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from raylrl.console import say
from raylrl.imports import quick_imports
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles

if TYPE_CHECKING:
    from raylrl.sizing.plan import Plan


def fit_to_gpus(job: Job, roles: Roles | None = None) -> Job:
    """Shows the plan for `roles`, and returns the job with the plan's settings. The default is a run's roles."""
    plan = plan_for(job, roles)
    if not plan:
        return job
    say("\n".join(plan.table()))
    if job.settings.cluster.gpu_memory_gb:  # The plan rests on a size that the user stated, and not on a measured one.
        plan.check_against_found_gpus()
    planned_job = job.changed(plan.changes)
    return replace(planned_job, estimated_step_s=plan.step.seconds if plan.step else None)


def plan_for(job: Job, roles: Roles | None = None) -> "Plan | None":
    """Returns the plan for `roles`, which are a run's by default. Returns None if none of them is on a GPU."""
    roles = roles or job.roles
    if not _has_role_on_gpu(job, roles):
        return None
    with quick_imports():  # This takes seconds to import, which a job without GPUs is spared.
        from raylrl.sizing.planning import make_plan
    return make_plan(job, roles)


def _has_role_on_gpu(job: Job, roles: Roles) -> bool:
    for role in roles:
        if role.kind == "sandbox":
            continue
        model = job.settings.models[role.name]
        gpus = model.learner.gpus if role.kind == "learner" else model.gpus
        if gpus:
            return True
    return False
