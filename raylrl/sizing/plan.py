"""A job's plan for the GPUs at hand: a value for each size that its settings leave open."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

from raylrl.cluster.hardware import found_hardware, hardware_choices
from raylrl.cluster.resources import job_resources, total_gpus
from raylrl.config.overrides import Tree, merge
from raylrl.errors import UsageError
from raylrl.sizing.colocation import host_fault_in_turns, kept_by_others_gb, sized_for_turns, sleeping_gb
from raylrl.sizing.options import FILLS, Capacity, cache_gb, capacities_of, offloaded_gb, taken_gb, utilization
from raylrl.sizing.proposal import Planner
from raylrl.sizing.refusal import cache_fault, host_fault, limit_fault, refusal
from raylrl.sizing.roles import Role, place_of, roles_for
from raylrl.sizing.sharing import card_gb, must_share, packed, with_memory_limits
from raylrl.sizing.step_time import StepTime, rounded, step_time
from raylrl.sizing.work import Work
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles

LEAST_OF_LABEL = 0.9  # A card reports a little under its label: 22.5 GB for one that is sold as 24.


@dataclass(frozen=True)
class Plan:
    roles: list[Role]
    """The roles on GPUs, with all their sizes."""
    capacities: Mapping[str, Capacity]
    gpus: int
    """How many GPUs were available to it."""
    gpus_used: int
    colocate: bool
    work: Work
    step: StepTime | None
    """None if the command trains nothing."""
    reason: str = ""
    """Why it chose as it did, under colocate=auto."""

    @property
    def changes(self) -> Tree:
        """The settings that it has chosen, to lay over the job's."""
        each = ({it.name: {"learner": it.planned} if it.kind == "learner" else it.planned} for it in self.roles)
        return {"colocate": self.colocate, "models": merge(*each)}

    def table(self) -> list[str]:
        rows = [("role", "processes", "GPUs each", "GB a GPU", "sizes"), *map(self._row, self.roles)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        sizes = " and ".join(f"{it:.3g}" for it in sorted({capacity.card_gb for capacity in self.capacities.values()}))
        heading = f"Plan, by estimate, for {self.gpus_used} of {self.gpus} x {sizes} GB:"
        return [heading, *lines, *self._choices(), *self._warnings()]

    def check_against_found_gpus(self) -> None:
        """Declared hardware is planned for unseen. Before weights load, the real one must bear that out."""
        found = found_hardware()
        known = [it for it in self.roles if found.gpus and all(node.card_gb for node in found.nodes_for(it.resources))]
        real = capacities_of(known, found)
        for role in known:
            size, declared = real[str(role)].card_gb, self.capacities[str(role)].card_gb
            if size < LEAST_OF_LABEL * declared:
                raise UsageError(
                    f"cluster.gpu_memory_gb is {declared:g}, and the {role} may get a GPU of {size:.3g} GB. Unset it, "
                    f"or keep the role off those GPUs with {role.key}.accelerator."
                )
            if not role.settings.cluster.host_memory_gb and (fault := host_fault(role, real[str(role)])):
                raise UsageError(f"{fault} To plan within these nodes' memory, give it as host_memory_gb.")
        is_unknown = self.colocate and known and not known[0].settings.cluster.host_memory_gb
        if is_unknown and (fault := host_fault_in_turns(known, real)):
            raise UsageError(f"{fault} To plan within these nodes' memory, give it as host_memory_gb.")

    def _choices(self) -> list[str]:
        lines = []
        if self.colocate:
            host_gb = sleeping_gb(self.roles, self.capacities)
            lines.append(f"The roles take turns{self.reason}. They sleep in {host_gb:.0f} GB of a node's host memory.")
        elif self.reason:
            lines.append(f"The roles do not take turns{self.reason}.")
        if self.step:
            lines += [*self._running_ahead(), *self._timing(self.step)]
        return lines

    def _running_ahead(self) -> list[str]:
        settings = self.work.settings
        if settings.is_offline or not settings.staleness:
            return []
        steps = "1 step" if settings.staleness == 1 else f"{settings.staleness} steps"
        return [f"Sampling runs {steps} ahead of the learner, on older weights. With staleness=0, it waits."]

    def _timing(self, step: StepTime) -> list[str]:
        parts = ", ".join(f"{name} {rounded(seconds)}" for name, seconds in step.parts.items())
        kinds = " and ".join(sorted({capacity.kind.name for capacity in self.capacities.values()}))
        policy = next(role for role in self.roles if role.is_policy)
        group = self.work.group_learned(policy)
        assumed = f"That assumes {kinds} GPUs, prompts of {group.shared_tokens:.0f} tokens, and "
        if self.work.settings.is_offline:
            assumed += f"answers of {group.read_tokens:.0f}."
        else:
            longest_s = rounded(step.longest_replies_s)
            assumed += f"replies of {group.read_tokens:.0f}. With the longest replies, it takes {longest_s} s."
        span = f"{rounded(step.least_s)} to {rounded(step.most_s)} s"
        return [f"A step takes {span}, most likely {rounded(step.seconds)} ({parts}).", assumed]

    def _row(self, role: Role) -> tuple[str, ...]:
        capacity, model, learner = self.capacities[str(role)], role.model, role.model.learner
        processes, sizes = str(role.processes), []
        if role.kind == "learner":
            sizes = [f"zero={learner.zero}", f"micro_batch_tokens={learner.micro_batch_tokens}"]
            sizes += [f"sequence_parallel={learner.sequence_parallel}"] * (learner.sequence_parallel > 1)
            sizes += [
                it for it in ("gradient_checkpointing", "tiled_mlp", "offload_activations") if getattr(learner, it)
            ]
            sizes += [f"offload of {gb:.0f} GB to a node"] if (gb := offloaded_gb(role, capacity)) else []
        elif model.max_replicas > role.processes:
            processes += f" to {model.max_replicas}"
        if role.kind == "engines":
            sizes = [f"cache {cache_gb(role, capacity):.1f} GB", f"max_num_seqs={model.sequences_at_once}"]
        if role.is_vllm:
            sizes += [f"max_num_batched_tokens={model.engine_kwargs.get('max_num_batched_tokens')}"]
            sizes += [f"gpu_memory_utilization={utilization(role):g}"]
        return str(role), processes, f"{role.gpus * role.width:g}", f"{taken_gb(role, capacity):.1f}", ", ".join(sizes)

    def _warnings(self) -> list[str]:
        taken = {str(it): taken_gb(it, self.capacities[str(it)]) for it in self.roles}
        if self.colocate:
            taken = {str(it): taken[str(it)] + kept_by_others_gb(it, self.roles) for it in self.roles}
        cards = packed([it for it in self.roles if must_share(it)], taken)
        cards += [[it] for it in self.roles if not must_share(it)]
        fullest = max(sum(taken[str(it)] for it in card) / card_gb(card, self.capacities) for card in cards)
        lines = []
        if round(fullest, 2) > FILLS[1]:
            lines.append(f"This fills {fullest:.0%} of a GPU. If memory runs out, lower max_model_len.")
        on_host = (it for it in self.roles if self.colocate or offloaded_gb(it, self.capacities[str(it)]))
        if any(math.isinf(self.capacities[str(it)].host_gb) for it in on_host):
            lines.append("The nodes' host memory is unknown. Give host_memory_gb to plan within it.")
        return lines


def make_plan(job: Job, job_roles: Roles) -> Plan:
    """Returns the plan for `job_roles`, of which at least one is on a GPU. It reads configs, and no weights."""
    # A command that leaves out the policies serves only judges, which are at work side by side.
    used = [*job_roles.models, *job_roles.on_demand_models]
    colocate = job.settings.colocate if set(job.task.policies) <= set(used) else False
    job = job.changed({"colocate": False})
    roles = [role for role in roles_for(job, job_roles, with_on_demand=True) if role.gpus]
    resources = job_resources(job, job_roles, with_on_demand=True)
    work = Work(job.settings, job.task.policies, used)
    others = [required for required in resources if not required.gpus]
    colocate = colocate if len(roles) > 1 else False
    # Whoever sets a count most likely means GPUs of the role's own, so turns are then the last resort.
    pinned = (f"{role.key}.{key}" for role in roles for key in ("gpus", "workers", "replicas") if key in role.pinned)
    count = next(pinned, None) if colocate == "auto" else None
    for choice, hardware in product([False, True] if count else [colocate], hardware_choices(job.settings, resources)):
        planner = Planner(roles, work, hardware, others)
        apart = None if choice is True else _side_by_side(planner)
        turns = _in_turns(planner, job, job_roles) if choice else f"{count} is set."
        if plan := _chosen(apart, turns):
            _check_pinned_memory(plan)
            return plan if colocate == "auto" else replace(plan, reason="")
    raise UsageError(str(turns) if colocate is True else refusal(planner))


def _check_pinned_memory(plan: Plan) -> None:
    faults = []
    for role in plan.roles:
        faults += [cache_fault(role), limit_fault(role, plan.capacities[str(role)])]
    if any(faults):
        raise UsageError(" ".join(filter(None, faults)))


def _side_by_side(planner: Planner) -> Plan | None:
    if not (roles := planner.propose()):
        return None
    roles = with_memory_limits(roles, planner.capacities)
    at_once = {place_of(role): role.gpus * role.width * role.processes for role in roles}
    return _plan_of(planner, roles, math.ceil(round(sum(at_once.values()), 6)), colocate=False)


def _plan_of(planner: Planner, roles: list[Role], gpus_used: int, *, colocate: bool) -> Plan:
    step = None
    if any(role.is_policy for role in roles):
        step = step_time(roles, planner.capacities, planner.work, in_turns=colocate)
    return Plan(roles, planner.capacities, planner.hardware.gpus, gpus_used, colocate, planner.work, step)


def _in_turns(planner: Planner, job: Job, job_roles: Roles) -> Plan | str:
    """Or else why there is none."""
    hardware = planner.hardware
    try:
        plan = _plan_of(planner, sized_for_turns(planner), hardware.gpus, colocate=True)
        resources = job_resources(job.changed(plan.changes), job_roles, with_on_demand=True)
    except UsageError as error:
        return str(error)
    if (gpus := math.ceil(total_gpus(resources))) > hardware.gpus:
        return (
            f"In turns, the roles need {gpus} GPUs, and there are {hardware.gpus}. A policy's engines share only its "
            "learner's. Lower or unset their replicas, or raise its learner.workers."
        )
    return f"{lack}." if (lack := hardware.shortfall(resources)) else replace(plan, gpus_used=gpus)


def _chosen(apart: Plan | None, turns: Plan | str) -> Plan | None:
    if not apart:
        return None if isinstance(turns, str) else replace(turns, reason=", as they do not fit side by side")
    if isinstance(turns, str):
        return replace(apart, reason=f": {turns.removesuffix('.')}")
    if not (apart.step and turns.step):
        return apart
    if any(math.isinf(capacity.whole_host_gb) for capacity in turns.capacities.values()):
        return replace(apart, reason=", as the nodes' host memory is unknown")
    # The replies' length is a guess, and a small cache that suits the guess would starve on longer replies. So a plan
    # is judged at both lengths, by the geometric mean.
    if turns.step.seconds * turns.step.longest_replies_s < apart.step.seconds * apart.step.longest_replies_s:
        return replace(turns, reason=f", as side by side a step would take {_at_both_lengths(apart.step)}")
    return replace(apart, reason=f", as a step would then take {_at_both_lengths(turns.step)}")


def _at_both_lengths(step: StepTime) -> str:
    if step.longest_replies_s == step.seconds:  # As in SFT and DPO, which sample nothing.
        return f"{rounded(step.seconds)} s"
    return f"{rounded(step.seconds)} s, or {rounded(step.longest_replies_s)} s with the longest replies"
