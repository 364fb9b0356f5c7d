"""Makes a job's plan: tries each choice of hardware, and chooses between the two layouts of the roles.

A *job* is a task together with its settings. A *role* is a group of processes that do the same work, such as the
policy's learner or the judge's engines. A *plan* gives each role its sizes, such as its number of workers. A setting is
*pinned* if the user or the task gave it, so that the plan may not change it. A role's *capacity* is the
memory and GPUs that the hardware offers it. The *workload* says which sequences one row gives each role.

In one layout the roles run *side by side*, each on GPUs or fractions of its own. In the other they *take turns* on the
same GPUs. The setting `colocate` is false for the first and true for the second, and "auto" leaves the choice to the
plan.
"""

import math
from dataclasses import replace
from typing import Literal

from raylrl.cluster.hardware import hardware_choices
from raylrl.cluster.resources import GPU_DECIMALS, resources_of_roles, total_gpus
from raylrl.errors import UsageError
from raylrl.sizing.colocation import size_roles_for_turns
from raylrl.sizing.plan import Plan
from raylrl.sizing.proposal import Planner
from raylrl.sizing.refusal import describe_too_low_memory_limit, describe_too_small_cache, describe_why_nothing_fits
from raylrl.sizing.roles import SizedRole, to_sized_roles, total_gpus_side_by_side
from raylrl.sizing.sharing import with_limits_on_shared_gpus
from raylrl.sizing.step_time import StepTime, estimate_step_time, format_two_digits
from raylrl.sizing.work import Workload
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles

COUNT_KEYS = ("gpus", "workers", "replicas")

Colocate = bool | Literal["auto"]


def make_plan(job: Job, job_roles: Roles) -> Plan:
    """Returns the plan for `job_roles`, of which at least one is on a GPU. Raises a `UsageError` if they do not fit.

    This reads the models' configs, and no weights.
    """
    colocate: Colocate = job.settings.colocate
    job = job.with_settings({"colocate": False})  # Each role's needs are first worked out as if it had GPUs of its own.
    # An on-demand model starts only when the task first calls it, but needs room in the plan all the same.
    called_models = [*job_roles.required_models, *job_roles.on_demand_models]
    gpu_roles = [role for role in to_sized_roles(job, job_roles, with_on_demand=True) if role.is_on_gpu]
    all_resources = resources_of_roles(job, job_roles, with_on_demand=True)
    cpu_role_resources = [resources for resources in all_resources if not resources.gpus_per_process]
    workload = Workload(job.settings, job.task.policies, called_models)

    # A command that leaves out the policies runs only judges. Judges all work at the same time, so cannot take turns.
    calls_all_policies = set(job.task.policies) <= set(called_models)
    if not calls_all_policies or len(gpu_roles) <= 1:
        colocate = False

    # A user who sets a number of GPUs, workers or replicas most likely wants that role to have GPUs of its own. Turns
    # are then tried only if the roles do not fit side by side on any hardware.
    pinned_count_key = _first_pinned_count_key(gpu_roles) if colocate == "auto" else None
    # Under "auto", both layouts are tried on each choice of hardware, and are compared.
    layouts: list[Colocate] = [False, True] if pinned_count_key else [colocate]

    all_hardware = hardware_choices(job.settings, all_resources)  # These run from the cheapest to the largest.
    for layout in layouts:
        for hardware in all_hardware:
            planner = Planner(gpu_roles, workload, hardware, cpu_role_resources)
            side_by_side = None
            if layout is not True:
                side_by_side = _plan_side_by_side(planner)
            in_turns: Plan | str = f"{pinned_count_key} is set."  # If turns are not tried, this is the reason.
            if layout is not False:
                in_turns = _plan_in_turns(planner, job, job_roles)

            plan = _better_plan(side_by_side, in_turns)
            if plan:
                _check_user_set_memory(plan)
                if colocate == "auto":
                    return plan
                return replace(plan, layout_reason="")  # The plan did not choose the layout, so it gives no reason.

    # Nothing fits. The error is about the last hardware that was tried, which is the largest.
    if colocate is True:
        raise UsageError(str(in_turns))
    raise UsageError(describe_why_nothing_fits(planner))


def _first_pinned_count_key(roles: list[SizedRole]) -> str | None:
    """Returns the name of the first setting by which the user or the task has fixed a role's GPUs or processes."""
    for role in roles:
        for key in COUNT_KEYS:
            if key in role.pinned_settings:
                return f"{role.settings_key}.{key}"
    return None


def _plan_side_by_side(planner: Planner) -> Plan | None:
    """Returns the plan in which the roles run side by side, or None if they do not fit so."""
    roles = planner.size_roles_side_by_side()
    if not roles:
        return None
    roles = with_limits_on_shared_gpus(roles, planner.capacities)  # This sets their `max_gpu_memory_gb`.
    # Rounding first keeps the floating-point error in a sum of fractions from counting as one more GPU.
    gpus_used = math.ceil(round(total_gpus_side_by_side(roles), GPU_DECIMALS))
    return _timed_plan(planner, roles, gpus_used, colocate=False)


def _plan_in_turns(planner: Planner, job: Job, job_roles: Roles) -> Plan | str:
    """Returns the plan in which the roles take turns, or else a message that says why there is none."""
    hardware = planner.hardware
    try:
        plan = _timed_plan(planner, size_roles_for_turns(planner), hardware.gpus, colocate=True)
        resources = resources_of_roles(job.with_settings(plan.planned_settings), job_roles, with_on_demand=True)
    except UsageError as error:
        return str(error)

    gpus_used = math.ceil(total_gpus(resources))
    if gpus_used > hardware.gpus:
        return (
            f"To take turns, the roles need {gpus_used} GPUs, and there are {hardware.gpus}. A policy's engines can "
            "share only its learner's GPUs. Lower or unset the policy's replicas, or raise its learner.workers."
        )
    node_shortfall = hardware.describe_shortfall(resources)
    if node_shortfall:
        return f"{node_shortfall}."
    return replace(plan, gpus_used=gpus_used)


def _timed_plan(planner: Planner, roles: list[SizedRole], gpus_used: int, *, colocate: bool) -> Plan:
    """Returns the plan for `roles`, which have all their sizes, with the time of a step if a policy is trained."""
    step = None
    if any(role.is_policy for role in roles):
        step = estimate_step_time(roles, planner.capacities, planner.workload, in_turns=colocate)
    return Plan(
        roles=roles,
        capacities=planner.capacities,
        gpus_available=planner.hardware.gpus,
        gpus_used=gpus_used,
        colocate=colocate,
        workload=planner.workload,
        step_time=step,
    )


def _better_plan(side_by_side: Plan | None, in_turns: Plan | str) -> Plan | None:
    """Returns the better plan, with the reason for choosing it, or None if there is neither.

    If there is no plan in turns, `in_turns` is the message that says why. A reason is written to follow the words
    "The roles take turns" or "The roles do not take turns", so it begins with a comma or a colon.
    """
    if isinstance(in_turns, str):
        if not side_by_side:
            return None
        return replace(side_by_side, layout_reason=f": {in_turns.removesuffix('.')}")
    if not side_by_side:
        return replace(in_turns, layout_reason=", as they do not fit side by side")
    side_by_side_step = side_by_side.step_time
    in_turns_step = in_turns.step_time
    if not side_by_side_step or not in_turns_step:  # Nothing is trained, so there are no step times to compare.
        return side_by_side
    # Roles that wait for their turn are kept in host memory, whose size is infinite here if it is unknown.
    if any(math.isinf(capacity.host_gb_for_all_roles) for capacity in in_turns.capacities.values()):
        return replace(side_by_side, layout_reason=", as the nodes' host memory is unknown")

    if _slowness(in_turns_step) < _slowness(side_by_side_step):
        return replace(in_turns, layout_reason=f", as side by side a step would take {_both_times(side_by_side_step)}")
    return replace(side_by_side, layout_reason=f", as a step would then take {_both_times(in_turns_step)}")


def _slowness(step: StepTime) -> float:
    """Returns a number that ranks plans by the geometric mean of a step's time with usual and with longest replies.

    The product ranks plans as the geometric mean would. Both times count because the replies' usual length is a guess,
    and a small KV cache that suits the guess would be slow with longer replies.
    """
    return step.likely_s * step.with_longest_replies_s


def _both_times(step: StepTime) -> str:
    """Returns a phrase such as "28 s, or 43 s with the longest replies"."""
    usual_time = f"{format_two_digits(step.likely_s)} s"
    if step.with_longest_replies_s == step.likely_s:  # This is so in SFT and DPO, which sample nothing.
        return usual_time
    return f"{usual_time}, or {format_two_digits(step.with_longest_replies_s)} s with the longest replies"


def _check_user_set_memory(plan: Plan) -> None:
    """Raises if a cache size or a memory limit that the user set is too small for a role as it is planned."""
    messages = []
    for role in plan.roles:
        capacity = plan.capacities[str(role)]
        for message in (describe_too_small_cache(role), describe_too_low_memory_limit(role, capacity)):
            if message:
                messages.append(message)
    if messages:
        raise UsageError(" ".join(messages))
