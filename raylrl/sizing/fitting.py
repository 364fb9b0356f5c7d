"""Sizes a job for the GPUs at hand. Every command that loads models comes through here.

A *job* is a task together with its settings. A *role* is a group of processes that do the same work, such as the
policy's learner or the judge's engines. A *plan* chooses the settings that the user left open, such as how many workers
a learner has and how many replicas a judge has, so that every role fits in memory and a step is as short as it can be.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from raylrl.console import say
from raylrl.imports import gc_paused_for_imports
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles

if TYPE_CHECKING:
    from raylrl.sizing.plan import Plan


def fit_to_gpus(job: Job, roles: Roles | None = None) -> Job:
    """Prints the plan, and returns the job with the plan's settings. `roles` default to those of a training run."""
    plan = plan_for(job, roles)
    if not plan:
        return job
    say("\n".join(plan.table_lines()))
    if job.settings.cluster.gpu_memory_gb:  # The plan rests on a size that the user stated, and not on a measured one.
        plan.check_against_real_hardware()  # This raises if the real hardware is smaller.
    planned_job = job.with_settings(plan.planned_settings)
    estimated_step_s = plan.step_time.likely_s if plan.step_time else None
    return replace(planned_job, estimated_step_s=estimated_step_s)


def plan_for(job: Job, roles: Roles | None = None) -> "Plan | None":
    """Returns the plan, or None if no role is on a GPU. `roles` default to those of a training run."""
    roles = roles or job.roles
    if not _has_role_on_gpu(job, roles):
        return None
    # The planner takes seconds to import, so a job without GPUs does not import it.
    with gc_paused_for_imports():
        from raylrl.sizing.planning import make_plan
    return make_plan(job, roles)


def _has_role_on_gpu(job: Job, roles: Roles) -> bool:
    for role in roles:
        if role.kind == "sandbox":  # The sandbox runs generated code, and has no model.
            continue
        model = job.settings.models[role.name]
        gpus = model.learner.gpus if role.kind == "learner" else model.gpus
        if gpus:
            return True
    return False
