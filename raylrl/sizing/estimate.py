"""Each role's peak memory, and which roles do not fit. docs/memory.md says what is counted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raylrl.job import Job
from raylrl.sizing.hardware import GB
from raylrl.sizing.learner import learner_bytes
from raylrl.sizing.roles import Role, roles_of
from raylrl.sizing.serving import context_cache_bytes, engine_bytes, fixed_cache_bytes, scorer_bytes

PARTS_IN_BYTES = {"learner": learner_bytes, "engines": engine_bytes, "scorer": scorer_bytes}


@dataclass(frozen=True)
class Estimate:
    """One process of a role at its peak: on its GPU if it has one, and else its resident size."""

    role: str
    gpus: float
    """The process's share of a GPU."""
    parts: dict[str, float]
    """In GB of 2**30 bytes."""

    @property
    def gb(self) -> float:
        return sum(self.parts.values())


def estimate(job: Job) -> list[Estimate]:
    """For every hosted role of a run. It reads the models' configs, and no weights."""
    return [estimate_of(role) for role in roles_of(job)]


def estimate_of(role: Role) -> Estimate:
    parts = PARTS_IN_BYTES[role.kind](role)
    return Estimate(str(role), role.gpus, {name: size / GB for name, size in parts.items() if size})


def misfits(job: Job, estimates: Sequence[Estimate], gpu_memory_gb: float) -> list[str]:
    """A sentence for each role that does not fit GPUs of this size, and for each set that cannot share one."""
    roles = {str(role): role for role in roles_of(job)}
    needs = [(roles[it.role], it.gb) for it in estimates if it.gpus]
    faults = {str(role): _misfit(role, gb, gpu_memory_gb) for role, gb in needs}
    sharing = [(role, gb) for role, gb in needs if role.gpus < 1 and not faults[str(role)]]
    return [*filter(None, faults.values()), *dict.fromkeys(_crowded(sharing, gpu_memory_gb))]


def _misfit(role: Role, gb: float, gpu_memory_gb: float) -> str | None:
    key = f"models.{role.name}"
    if gb > gpu_memory_gb:
        return f"The {role} would need {gb:.1f} GB of a GPU's {gpu_memory_gb:g}: {_advice(role)}."
    if not role.is_vllm:
        return None
    fixed, least = fixed_cache_bytes(role), context_cache_bytes(role)
    if fixed and fixed < least:
        return (
            f"The {role} would have {fixed / GB:.2f} GB of cache, and one sequence of {role.context} tokens needs "
            f"{least / GB:.2f}: raise {key}.engine_kwargs.kv_cache_memory_bytes to {least}, "
            f"or lower {key}.max_model_len."
        )
    allowed = _taken_gb(role, gb, gpu_memory_gb)
    if gb > allowed:
        return (
            f"The {role} would need {gb:.1f} GB, and {key}.gpu_memory_utilization allows {allowed:.1f} of a GPU's "
            f"{gpu_memory_gb:g}: raise that, or {_advice(role)}."
        )
    return None


def _taken_gb(role: Role, gb: float, gpu_memory_gb: float) -> float:
    """vLLM fills `gpu_memory_utilization` with cache. Given a cache's size, it takes only what it needs."""
    if not role.is_vllm or fixed_cache_bytes(role):
        return gb
    return gpu_memory_gb * role.model.engine_kwargs.get("gpu_memory_utilization", role.model.gpu_memory_utilization)


def _crowded(sharing: list[tuple[Role, float]], gpu_memory_gb: float) -> Iterator[str]:
    for neighbours in _packed([(role, _taken_gb(role, gb, gpu_memory_gb)) for role, gb in sharing]):
        total = sum(gb for _, gb in neighbours)
        if total > gpu_memory_gb:
            largest, _ = max(neighbours, key=lambda it: it[1])
            is_filling = largest.is_vllm and not fixed_cache_bytes(largest)
            advice = f"lower models.{largest.name}.gpu_memory_utilization" if is_filling else _advice(largest)
            yield (
                f"Roles that share a GPU would need {total:.1f} GB of its {gpu_memory_gb:g} "
                f"({', '.join(f'{role} {gb:.1f}' for role, gb in neighbours)}): "
                f"give one a GPU of its own, or {advice}."
            )


def _packed(sharing: list[tuple[Role, float]]) -> list[list[tuple[Role, float]]]:
    """The processes on each GPU, if every one goes to the first that has its fraction free."""
    gpus: list[list[tuple[Role, float]]] = []
    for role, gb in sharing:
        if not role.is_policy and any(other.name == role.name and other_gb > gb for other, other_gb in sharing):
            continue  # A reward model's learner ends before its scorer starts, so only the larger counts.
        for _ in range(role.model.learner.workers if role.kind == "learner" else role.model.max_replicas):
            home = next((it for it in gpus if sum(other.gpus for other, _ in it) + role.gpus <= 1 + 1e-6), None)
            if home is None:
                gpus.append([(role, gb)])
            else:
                home.append((role, gb))
    return gpus


def _advice(role: Role) -> str:
    """Only the changes that are still open to this role."""
    key, model, learner = f"models.{role.name}", role.model, role.model.learner
    if role.kind == "learner":
        trains_all = not role.shape.frozen
        options = {
            f"set {key}.learner.gradient_checkpointing=true": not learner.gradient_checkpointing,
            f"set {key}.learner.zero=3 over several learner.workers": learner.zero < 3 and role.gpus == 1,
            f"raise {key}.learner.workers": learner.zero == 3 and role.gpus == 1,
            f"set {key}.learner.offload=true": trains_all and learner.zero > 0 and not learner.offload,
            f"set {key}.lora.rank": trains_all and role.is_policy,
            f"lower {key}.learner.micro_batch_tokens": learner.micro_batch_tokens > role.context,
        }
    else:
        fixed = fixed_cache_bytes(role) or 0
        options = {
            f"raise {key}.tensor_parallel": role.is_vllm and role.gpus == 1,
            f"lower {key}.engine_kwargs.kv_cache_memory_bytes": role.is_vllm and fixed > context_cache_bytes(role),
            f"lower {key}.engine_kwargs.max_num_seqs": role.kind == "engines" and not role.is_vllm,
            f"set {key}.dtype=bfloat16": model.dtype == "float32" or (role.kind, model.dtype) == ("scorer", "auto"),
        }
    return ", or ".join([*(text for text, is_open in options.items() if is_open), f"lower {key}.max_model_len"])
