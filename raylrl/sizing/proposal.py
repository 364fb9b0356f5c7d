"""Shares a number of GPUs among a job's roles, and picks the cheapest settings under which each fits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product

from raylrl.config.models import START
from raylrl.config.overrides import Tree, merge
from raylrl.errors import UsageError
from raylrl.job import Job
from raylrl.sizing.options import CACHED_CONTEXTS, USABLE, cache_gb, learner_options, need_gb, replica_changes, widths
from raylrl.sizing.roles import Role, roles_of
from raylrl.sizing.sharing import shared_options

POLICY_WEIGHT, JUDGE_WEIGHT = 3, 2  # Of eight GPUs: three to learn on, three to sample on, and two to judge on.


@dataclass(frozen=True)
class _Hardware:
    gpus: int
    memory_gb: float
    gpus_per_node: int

    @property
    def usable_gb(self) -> float:
        return USABLE * self.memory_gb


def propose(job: Job, gpus: int, gpu_memory_gb: float, gpus_per_node: int = 8) -> Tree:
    """Settings to lay over the job's. They claim at most `gpus`, with every pool at its largest."""
    if gpus < 1 or gpus_per_node < 1 or not gpu_memory_gb > 0:
        raise UsageError("A proposal needs gpus and gpus_per_node of at least 1, and gpu_memory_gb above 0.")
    hardware, roles = _Hardware(gpus, gpu_memory_gb, gpus_per_node), roles_of(job)
    models = _on_whole_gpus(roles, gpus, hardware)
    # Over several nodes, Ray could put each fraction on a GPU of its own.
    if models is None and gpus <= gpus_per_node:
        models = _with_one_shared(roles, hardware)
    if models is None:
        raise UsageError(_shortfall(roles, hardware))
    return {"models": models}


def _with_one_shared(roles: list[Role], hardware: _Hardware) -> Tree | None:
    """Some models share one GPU: as few policies as will do, then as few others, then the smallest."""
    sizes = {role.name: role.shape.parameters for role in roles}
    policies = {role.name for role in roles if role.is_policy}
    subsets = [set(it) for count in range(1, len(sizes) + 1) for it in combinations(sizes, count)]
    for names in sorted(subsets, key=lambda it: (len(it & policies), len(it), sum(sizes[name] for name in it))):
        sharing, alone = [it for it in roles if it.name in names], [it for it in roles if it.name not in names]
        # LoRA for only some of the policies would favour the others.
        options = shared_options(sharing, hardware.memory_gb, may_adapt=policies <= names)
        shared = next((changes for changes, needs in options if sum(needs.values()) <= hardware.usable_gb), None)
        if shared and (whole := _on_whole_gpus(alone, hardware.gpus - 1, hardware)) is not None:
            return merge(whole, shared)
    return None


def _on_whole_gpus(roles: list[Role], gpus: int, hardware: _Hardware) -> Tree | None:
    for contexts in (CACHED_CONTEXTS, 1):
        least = [_least_gpus(role, contexts, hardware) for role in roles]
        if all(least) and _claimed(roles, least) <= gpus:
            given = _with_spare_gpus(roles, least, gpus)
            each = zip(roles, least, given, strict=True)
            return merge(*({role.name: _changes(role, width, count, hardware)} for role, width, count in each))
    return None


def _least_gpus(role: Role, contexts: int, hardware: _Hardware) -> int:
    """For a learner's group, or for one replica. 0 if no number will do."""
    if role.kind == "learner":
        return next((it for it in range(1, hardware.gpus + 1) if _cheapest_learner(role, it, hardware)), 0)
    for wanted, width in product((contexts, 1), widths(role, hardware.gpus, hardware.gpus_per_node)):
        changes = replica_changes(role, width, replicas=1)
        if need_gb(role, changes) + cache_gb(role, changes, wanted) <= hardware.usable_gb:
            return width
    return 0


def _cheapest_learner(role: Role, workers: int, hardware: _Hardware) -> Tree | None:
    return next((it for it in learner_options(workers) if need_gb(role, it) <= hardware.usable_gb), None)


def _changes(role: Role, least: int, given: int, hardware: _Hardware) -> Tree:
    if role.kind != "learner":
        return replica_changes(role, least, given // least)
    return next(filter(None, (_cheapest_learner(role, it, hardware) for it in range(given, 0, -1))))


def _claimed(roles: Sequence[Role], counts: Sequence[int]) -> int:
    """A reward model's learner ends before its scorer starts, so they can have the same GPUs."""
    by_model: Counter[str] = Counter()
    for role, count in zip(roles, counts, strict=True):
        by_model[role.name] = by_model[role.name] + count if role.is_policy else max(by_model[role.name], count)
    return by_model.total()


def _with_spare_gpus(roles: list[Role], least: list[int], gpus: int) -> list[int]:
    """A worker or a replica at a time, to the role that is furthest below its weight."""
    given, weights = list(least), [_weight(role, roles) for role in roles]
    steps = [1 if role.kind == "learner" else width for role, width in zip(roles, least, strict=True)]
    while True:
        spare = gpus - _claimed(roles, given)
        takers = [
            place
            for place, role in enumerate(roles)
            if weights[place] and steps[place] <= spare and given[place] // steps[place] < _most_processes(role)
        ]
        if not takers:
            return given
        place = min(takers, key=lambda it: (given[it] + steps[it] / 2) / weights[it])
        given[place] += steps[place]


def _weight(role: Role, roles: Sequence[Role]) -> float:
    """Scorers, reward models and a policy's frozen start have little to do, and keep the least that they need."""
    if role.is_policy:
        return POLICY_WEIGHT / len({it.name for it in roles if it.is_policy})
    judges = [it.name for it in roles if it.kind == "engines" and not it.is_policy and not it.name.endswith(START)]
    return JUDGE_WEIGHT / len(judges) if role.name in judges else 0


def _most_processes(role: Role) -> int:
    """Any more would idle: a worker needs a reply to learn from, and a policy's group stays on one engine."""
    batch, steps_in_flight = role.settings.batch, role.settings.staleness + 1
    if role.kind == "learner":
        return batch.prompts * batch.group_size // batch.minibatches
    return batch.prompts * steps_in_flight * (1 if role.is_policy else batch.group_size)


def _shortfall(roles: list[Role], hardware: _Hardware) -> str:
    room = f"{hardware.usable_gb:.1f} GB of a GPU's {hardware.memory_gb:g} that a proposal may fill"
    advice = "Use more or larger GPUs, smaller models, a lower max_model_len, or a url for a frozen model."
    least = [_least_gpus(role, 1, hardware) for role in roles]
    for role in (role for role, count in zip(roles, least, strict=True) if not count):
        if role.kind == "learner":
            options = list(learner_options(hardware.gpus))
        else:
            options = [replica_changes(role, it, 1) for it in widths(role, hardware.gpus, hardware.gpus_per_node)]
        gb = min(need_gb(role, it) for it in options)
        excess = gb - hardware.usable_gb
        return f"The {role} would need {gb:.1f} GB at the least, {excess:.1f} more than the {room}. {advice}"
    claims = ", ".join(f"{role} {count}" for role, count in zip(roles, least, strict=True))
    missing = _claimed(roles, least) - hardware.gpus
    whole = f"The roles need {_claimed(roles, least)} GPUs ({claims}), {missing} more than the {hardware.gpus} given."
    if hardware.gpus > 1:
        return f"{whole} {advice}"
    *_, (_, needs) = shared_options(roles, hardware.memory_gb, may_adapt=True)
    total, parts = sum(needs.values()), ", ".join(f"{role} {gb:.1f}" for role, gb in needs.items())
    excess = total - hardware.usable_gb
    return f"{whole} Sharing one, they need {total:.1f} GB ({parts}), {excess:.1f} more than the {room}. {advice}"
