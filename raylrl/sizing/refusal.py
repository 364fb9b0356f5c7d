"""Writes the errors for roles that do not fit. Each names the role, what it lacks, and the settings that could help.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner".
Its `kind` is "learner" if its workers train a model, "engines" if its replicas sample from one, and "scorer" if its
replicas run an encoder or a reward model. A *rank* is one worker, or one GPU's part of a replica.

The *plan* chooses each role's *sizes*, which are settings such as its number of workers. A setting is *pinned* if the
user or the task gave it. `role.with_sizes(...)` returns a copy of the role, in which only the settings that are not
pinned have changed. An *option* is such a copy, and the *lean* options are those that take least memory.

A *fill* is the largest share of a GPU's memory that the plan allows itself to use, such as 0.85. A `Capacity` is the
GPU memory and host memory that the hardware offers one role. vLLM's *utilization* is its setting
`gpu_memory_utilization`. vLLM *allocates* that whole share of a GPU even if it *needs* less, unless its KV cache has a
fixed size.

Several roles can *share* a GPU, each with a fraction of it. A role can share if the user gave it a fraction, or if its
`gpus` is left to the plan and it does not span several GPUs. Until the roles fit, the plan gives out no
fractions, so a role that has one got it from the user.
"""

import math

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.capacity import (
    HIGHEST_FILL,
    Capacity,
    allocated_gb_per_rank,
    gb_outside_utilization,
    is_sized_by_pinned_utilization,
    offloaded_gb_per_node,
    vllm_utilization,
)
from raylrl.sizing.engine_memory import fixed_cache_bytes, min_vllm_cache_bytes
from raylrl.sizing.engine_options import min_needed_gb_per_rank, possible_tensor_parallel_sizes
from raylrl.sizing.learner_options import lean_learner_options, possible_worker_counts
from raylrl.sizing.memory import peak_memory_per_rank
from raylrl.sizing.proposal import Planner
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.runtime import runtime_overhead_gb
from raylrl.sizing.sharing import (
    can_share_gpu,
    gpu_size_gb,
    has_gpu_fraction,
    pack_onto_shared_gpus,
    sharing_options,
    total_gb_on_gpu,
)
from raylrl.sizing.whole_gpus import engine_or_scorer_budget_gb, whole_gpu_count

GPU_COUNT_KEYS = ("gpus", "workers", "replicas", "tensor_parallel")  # These settings decide a role's number of GPUs.
ENGINE_MEMORY_KWARGS = ("kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")


def describe_why_nothing_fits(planner: Planner) -> str:
    """Returns the error message for a planner that has found no sizes under which its roles fit."""
    # A tier is an amount of headroom, and the last tier has the least. It lists each role on the fewest GPUs that the
    # role fits on, and omits a role that fits on no number of them.
    smallest_by_name = planner.smallest_roles_by_tier[-1]
    oversized_roles = [role for role in planner.roles if str(role) not in smallest_by_name]
    if oversized_roles:
        return " ".join(_too_large_message(role, planner) for role in oversized_roles)
    if planner.first_placement_error:  # There were enough GPUs in total, but no node had room for one of the roles.
        return f"{planner.first_placement_error}. If further nodes are yet to join, set cluster.wait_for_nodes=true."
    return _too_few_gpus_message(list(smallest_by_name.values()), planner)


def describe_too_small_cache(role: SizedRole) -> str | None:
    """Returns an error message if the user set a KV cache too small for vLLM to start with, and otherwise None."""
    cache_bytes = fixed_cache_bytes(role)
    if not role.is_vllm or not cache_bytes:
        return None
    least_bytes = min_vllm_cache_bytes(role)
    if cache_bytes >= least_bytes:
        return None
    return (
        f"The {role} would have {cache_bytes / GB:.2f} GB of cache, "
        f"and one sequence of {role.max_sequence_tokens} tokens needs {least_bytes / GB:.2f}: "
        f"unset {role.settings_key}.engine_kwargs.kv_cache_memory_bytes, or raise it to {least_bytes}, "
        f"or lower {role.settings_key}.max_model_len."
    )


def describe_too_low_memory_limit(role: SizedRole, capacity: Capacity) -> str | None:
    """Returns an error message if the role would run into a pinned `max_gpu_memory_gb`, and otherwise None.

    The user may have set that limit, or have kept it from an earlier plan.
    """
    limit_gb = role.pinned_settings.get("max_gpu_memory_gb")
    # The limit is on torch's allocator, so it does not count the runtime overhead, such as the CUDA context.
    reserved_gb = allocated_gb_per_rank(role, capacity) - runtime_overhead_gb(role)
    if not limit_gb or reserved_gb <= limit_gb:
        return None
    engine_sizes = f"{role.settings_key}.gpu_memory_utilization or its cache"
    sizes_to_lower = "its other sizes" if role.kind == "learner" else engine_sizes
    return (
        f"The {role} would reserve {reserved_gb:.1f} GB, and {role.settings_key}.max_gpu_memory_gb is {limit_gb:g}. "
        f"Unset or raise that limit, or lower {sizes_to_lower}."
    )


def describe_offload_shortfall(role: SizedRole, capacity: Capacity) -> str | None:
    """Returns an error message if a learner offloads more than a node's host memory holds, and otherwise None."""
    host_gb = offloaded_gb_per_node(role, capacity)
    if host_gb <= capacity.host_gb_for_role:
        return None
    setting_name = "offload" if role.model_settings.learner.offload else "offload_activations"
    setting = f"{role.settings_key}.{setting_name}"
    if role.is_policy and not role.shape.uses_lora:
        train_less = f"set models.{role.model_name}.lora.rank"
    else:
        train_less = f"choose a smaller models.{role.model_name}.path"
    return (
        f"With {setting}, the {role} would need {host_gb:.1f} GB of a node's host memory, "
        f"{host_gb - capacity.host_gb_for_role:.1f} more than the {capacity.host_gb_for_role:.1f} that it may fill. "
        f"Use nodes with more memory, or GPUs enough for {setting}=false, or {train_less}."
    )


def _too_large_message(role: SizedRole, planner: Planner) -> str:
    """Returns the message for a role that does not fit even if it is spread over as many GPUs as it can be."""
    role = role.with_sizes(gpus=1)  # Each rank gets a whole GPU.
    capacity = planner.capacities[str(role)]
    if role.kind == "learner":
        gpus = max(possible_worker_counts(role, planner.hardware.gpus))
        role = role.with_sizes(workers=gpus)
        allowed_gb = capacity.allowed_gpu_gb(HIGHEST_FILL)
        fitting_options = [
            option for option in lean_learner_options(role) if peak_memory_per_rank(option).total_gb <= allowed_gb
        ]
        if fitting_options:
            least_offloading = min(fitting_options, key=lambda option: offloaded_gb_per_node(option, capacity))
            message = describe_offload_shortfall(least_offloading, capacity)
            assert message  # These options fit on the GPUs, so the planner rejected them for the host's memory.
            return message
    else:
        gpus = max(possible_tensor_parallel_sizes(role, capacity, planner.hardware))
        role = role.with_sizes(tensor_parallel=gpus)
        allowed_gb = engine_or_scorer_budget_gb(role, capacity, HIGHEST_FILL)

    least_gb = _leanest_gb(role)
    who_allows = "a plan may fill"
    if is_sized_by_pinned_utilization(role):
        # The user's utilization is the limit here. vLLM does not count its CUDA context or its buffers for new weights
        # against that limit, so the comparison leaves them out too.
        least_gb -= gb_outside_utilization(role)
        allowed_gb = capacity.gpu_gb * vllm_utilization(role)
        who_allows = f"{role.settings_key}.gpu_memory_utilization allows"
    on_each_gpu = f" on each of {gpus} GPUs" if gpus > 1 else ""
    return (
        f"The {role} would need {least_gb:.1f} GB at the least{on_each_gpu}, {least_gb - allowed_gb:.1f} more than the "
        f"{allowed_gb:.1f} that {who_allows} of a GPU's {capacity.gpu_gb:.3g}. "
        f"Use more or larger GPUs, or {_advice(role)}."
    )


def _too_few_gpus_message(smallest_roles: list[SizedRole], planner: Planner) -> str:
    """Returns the message for roles that fit one by one, but not together. Each role is given on its fewest GPUs."""
    gpus = planner.hardware.gpus
    shareable_roles = [role for role in planner.roles if can_share_gpu(role)]
    shareable_names = {str(role) for role in shareable_roles}
    unshareable_gpus = whole_gpu_count([role for role in smallest_roles if str(role) not in shareable_names])
    has_gpu_to_share = unshareable_gpus < gpus

    crowded_message = _crowded_gpu_message(shareable_roles, planner)
    if crowded_message and has_gpu_to_share and all(has_gpu_fraction(role) for role in shareable_roles):
        return crowded_message  # The user's fractions put these roles together, so more GPUs would not help.

    fractional_roles = [role for role in smallest_roles if has_gpu_fraction(role)]
    whole_roles = [role for role in smallest_roles if not has_gpu_fraction(role)]
    # The message names the GPUs that would do if only the roles with pinned fractions shared. If memory is no obstacle
    # to sharing, but there are too few GPUs even when all shareable roles share, it names that case's GPUs instead.
    needed_gpus = whole_gpu_count(whole_roles) + _gpus_for_fractions(fractional_roles)
    if fractional_roles and not crowded_message:
        gpus_with_most_sharing = unshareable_gpus + _gpus_for_fractions(shareable_roles)
        if gpus_with_most_sharing > gpus:
            needed_gpus = gpus_with_most_sharing

    role_phrases = []
    for role in smallest_roles:
        role_phrases.append(f"{role} {role.total_gpus:g}")
    gpus_by_role = ", ".join(role_phrases)
    count_message = (
        f"The roles need {needed_gpus} GPUs ({gpus_by_role}), {needed_gpus - gpus} more than the {gpus} that there are."
    )
    if crowded_message and has_gpu_to_share and gpus == 1:  # Sharing was the only way, so say why it failed.
        return f"{count_message} {crowded_message}"
    return f"{count_message} {_largest_role_message(smallest_roles)}"


def _gpus_for_fractions(roles: list[SizedRole]) -> int:
    """Returns the number of GPUs that `roles` would share if memory were no limit."""
    zero_gb_by_role = {str(role): 0.0 for role in roles}
    return len(pack_onto_shared_gpus(roles, zero_gb_by_role))


def _largest_role_message(roles: list[SizedRole]) -> str:
    """Returns sentences that name the largest of `roles`, and say how to make the roles need fewer GPUs."""
    pinned_counts = []
    for role in roles:
        for key in GPU_COUNT_KEYS:
            if key in role.pinned_settings:
                pinned_counts.append(f"{role.settings_key}.{key}")

    largest_role = max(roles, key=lambda role: (role.rank_count, role.shape.parameters))
    largest_gb = largest_role.rank_count * _leanest_gb(largest_role)
    advice = _advice(largest_role)
    if pinned_counts:
        advice = f"lower or unset {' or '.join(pinned_counts)}, or {advice}"
    return f"The {largest_role} alone would need {largest_gb:.1f} GB. Use more GPUs, or {advice}."


def _crowded_gpu_message(sharing_roles: list[SizedRole], planner: Planner) -> str | None:
    """Returns a message about the fullest GPU if `sharing_roles` overfill it at their smallest sizes, or else None."""
    if not sharing_roles:
        return None
    all_options = sharing_options(sharing_roles, planner.capacities)  # Each of these has sizes for all the roles.
    # A role's need is infinite if its pinned gpu_memory_utilization is too small for it.
    possible_options = [option for option in all_options if math.inf not in option.needed_gb_by_role.values()]
    if not possible_options:
        return None
    leanest_option = min(possible_options, key=lambda option: sum(option.needed_gb_by_role.values()))
    needed_gb_by_role = leanest_option.needed_gb_by_role

    shared_gpus = pack_onto_shared_gpus(leanest_option.roles, needed_gb_by_role)  # Each is a list of the roles on it.
    fullest_gpu = max(shared_gpus, key=lambda gpu: total_gb_on_gpu(gpu, needed_gb_by_role))
    total_gb = total_gb_on_gpu(fullest_gpu, needed_gb_by_role)
    gpu_gb = gpu_size_gb(fullest_gpu, planner.capacities)
    allowed_gb = HIGHEST_FILL * gpu_gb
    if total_gb <= allowed_gb:
        return None

    largest_role = max(fullest_gpu, key=lambda role: needed_gb_by_role[str(role)])
    role_needs = ", ".join(f"{role} {needed_gb_by_role[str(role)]:.1f}" for role in fullest_gpu)
    return (
        f"Roles that share a GPU would need {total_gb:.1f} GB ({role_needs}), {total_gb - allowed_gb:.1f} more than "
        f"the {allowed_gb:.1f} that a plan may fill of its {gpu_gb:.3g}. "
        f"Use more or larger GPUs, or {_advice(largest_role)}."
    )


def _leanest_gb(role: SizedRole) -> float:
    """Returns the least memory that the role needs on each GPU, with the workers or tensor parallelism that it has."""
    if role.kind == "learner":
        return min(peak_memory_per_rank(option).total_gb for option in lean_learner_options(role))
    return min_needed_gb_per_rank(role)


def _advice(role: SizedRole) -> str:
    """Returns the ways to shrink `role`, joined by "or".

    The advice first names the pinned sizes that cost memory. It then names changes such as LoRA, which alter what is
    learned, and which the plan therefore never makes by itself.
    """
    model = role.model_settings
    model_key = f"models.{role.model_name}"
    remedies = []
    costly_settings = _costly_pinned_settings(role)
    if costly_settings:
        remedies.append(f"leave {' and '.join(costly_settings)} to the plan")
    if role.kind == "learner" and role.is_policy and not role.shape.uses_lora:
        remedies.append(f"set {model_key}.lora.rank")
    if role.shape.uses_lora and not model.quantization:
        remedies.append(f"set {model_key}.quantization=int4")
    is_fp32_by_default = role.kind == "scorer" and model.dtype == "auto"
    if model.dtype == "float32" or is_fp32_by_default:
        remedies.append(f"set {model_key}.dtype=bfloat16")
    remedies.append(f"lower {model_key}.max_model_len")
    remedies.append(f"choose a smaller {model_key}.path")
    if role.kind == "engines" and not role.is_policy:
        remedies.append(f"serve it elsewhere, at {model_key}.url")
    return ", or ".join(remedies)


def _costly_pinned_settings(role: SizedRole) -> list[str]:
    """Returns the full names of the role's pinned settings for which the plan might find a leaner value."""
    learner = role.model_settings.learner
    # A key that belongs to another kind of role is never among this role's pinned settings, so it is skipped below.
    could_be_leaner = {
        "zero": learner.zero < 3,  # This is DeepSpeed's ZeRO stage.
        "offload": not learner.offload and not role.shape.uses_lora,
        "gradient_checkpointing": not learner.gradient_checkpointing,
        "tiled_mlp": not learner.tiled_mlp,
        "offload_activations": not learner.offload_activations,
        "sequence_parallel": True,
        "micro_batch_tokens": learner.micro_batch_tokens > role.max_sequence_tokens,
        "workers": True,
        "tensor_parallel": True,
        "gpu_memory_utilization": not fixed_cache_bytes(role),
    }
    settings = []
    for key, is_costly in could_be_leaner.items():
        if is_costly and key in role.pinned_settings:
            settings.append(f"{role.settings_key}.{key}")
    pinned_kwargs = role.pinned_settings.get("engine_kwargs", {})
    for key in ENGINE_MEMORY_KWARGS:
        if pinned_kwargs.get(key):
            settings.append(f"{role.settings_key}.engine_kwargs.{key}")
    return settings
