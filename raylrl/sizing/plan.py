"""A finished plan: a value for each size that a job's settings leave open, and the table that shows them to the user.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner".
Its `kind` is "learner" if its workers train a model, "engines" if its replicas sample from one, and "scorer" if its
replicas run an encoder or a reward model. A *rank* is one worker, or one GPU's part of a replica. A role's *sizes* are
settings such as its number of workers.

Roles either run side by side, or *take turns* on the same GPUs and *sleep* in host memory between their turns. A *fill*
is the share of a GPU's memory that is in use. planning.py makes the plan.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from raylrl.cluster.hardware import Hardware, find_hardware
from raylrl.config.overrides import SettingsTree, deep_merge
from raylrl.errors import UsageError
from raylrl.sizing.capacity import (
    HIGH_FILL,
    Capacity,
    allocated_gb_per_rank,
    capacities_of,
    kv_cache_gb,
    offloaded_gb_per_node,
    vllm_utilization,
)
from raylrl.sizing.colocation import (
    describe_host_shortfall_in_turns,
    gpu_gb_kept_by_sleeping_roles,
    sleeping_host_gb_per_node,
)
from raylrl.sizing.refusal import describe_offload_shortfall
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.sharing import gpu_size_gb, has_gpu_fraction, pack_onto_shared_gpus, total_gb_on_gpu
from raylrl.sizing.step_time import StepTime, format_two_digits
from raylrl.sizing.work import Workload
from raylrl.tasks.stages import Stage

LEAST_SHARE_OF_NOMINAL_SIZE = 0.9  # A GPU reports less than it is sold as having, such as 22.5 GB for 24.
TABLE_HEADER = ("role", "processes", "GPUs each", "GB a GPU", "sizes")
HOST_MEMORY_HINT = "To plan within these nodes' memory, give it as host_memory_gb."


@dataclass(frozen=True)
class Plan:
    """The sizes of a command's roles on one choice of hardware."""

    roles: list[SizedRole]
    """The roles that are on GPUs, with all their sizes."""
    capacities: Mapping[str, Capacity]
    """The memory that each role was planned for, by `str(role)`."""
    gpus_available: int
    """The number of GPUs that the plan could have used."""
    gpus_used: int
    colocate: bool
    """Whether the roles take turns."""
    workload: Workload
    """The sequences and lengths that a step was assumed to have."""
    step_time: StepTime | None
    """The estimated time of a step, or None if the command trains nothing."""
    layout_reason: str = ""
    """Under colocate=auto, why the roles do or do not take turns, such as ", as they do not fit side by side"."""

    @property
    def planned_settings(self) -> SettingsTree:
        """The settings that the plan has chosen, as nested dictionaries to be merged into the job's settings."""
        changes_of_each_role = []
        for role in self.roles:
            model_changes = {"learner": role.planned_settings} if role.kind == "learner" else role.planned_settings
            changes_of_each_role.append({role.model_name: model_changes})
        return {"colocate": self.colocate, "models": deep_merge(*changes_of_each_role)}

    def table_lines(self) -> list[str]:
        """Returns the lines that show the plan: a row for each role, and then sentences about the whole."""
        gpu_sizes_gb = sorted({capacity.gpu_gb for capacity in self.capacities.values()})
        gpu_sizes = " and ".join(f"{size_gb:.3g}" for size_gb in gpu_sizes_gb)
        lines = [f"Plan, by estimate, for {self.gpus_used} of {self.gpus_available} x {gpu_sizes} GB:"]
        rows = [_table_row(role, self.capacities[str(role)]) for role in self.roles]
        lines.extend(_aligned([TABLE_HEADER, *rows]))
        lines.extend(self._turn_lines())
        if self.step_time:
            lines.extend(self._step_lines(self.step_time))
        lines.extend(self._warning_lines())
        return lines

    def check_against_real_hardware(self) -> None:
        """Raises if the real hardware is smaller than the hardware that the settings declare, and the plan assumed.

        Roles for which the size of the real GPUs is unknown are not checked.
        """
        hardware = find_hardware()
        checked_roles = [role for role in self.roles if _are_gpu_sizes_known(role, hardware)]
        real_capacities = capacities_of(checked_roles, hardware)
        # If the user has declared the host memory, that figure is trusted over the one that is found.
        is_host_memory_declared = bool(self.workload.settings.cluster.host_memory_gb)
        for role in checked_roles:
            real_capacity = real_capacities[str(role)]
            declared_gb = self.capacities[str(role)].gpu_gb
            if real_capacity.gpu_gb < LEAST_SHARE_OF_NOMINAL_SIZE * declared_gb:
                raise UsageError(
                    f"cluster.gpu_memory_gb is {declared_gb:g}, and the {role} may get a GPU of "
                    f"{real_capacity.gpu_gb:.3g} GB. Unset it, or keep the role off those GPUs with "
                    f"{role.settings_key}.accelerator."
                )
            shortfall = describe_offload_shortfall(role, real_capacity)
            if shortfall and not is_host_memory_declared:
                raise UsageError(f"{shortfall} {HOST_MEMORY_HINT}")

        if self.colocate and checked_roles and not is_host_memory_declared:
            shortfall = describe_host_shortfall_in_turns(checked_roles, real_capacities)
            if shortfall:
                raise UsageError(f"{shortfall} {HOST_MEMORY_HINT}")

    def _turn_lines(self) -> list[str]:
        """Returns the line that says whether the roles take turns, or no line if that was never in question."""
        if self.colocate:
            host_gb = sleeping_host_gb_per_node(self.roles, self.capacities)
            where_they_sleep = f"They sleep in {host_gb:.0f} GB of a node's host memory."
            return [f"The roles take turns{self.layout_reason}. {where_they_sleep}"]
        if self.layout_reason:
            return [f"The roles do not take turns{self.layout_reason}."]
        return []

    def _step_lines(self, step: StepTime) -> list[str]:
        """Returns the lines that say whether sampling runs ahead, how long a step takes, and what that assumes."""
        policy = next(role for role in self.roles if role.is_policy)
        samples_replies = policy.main_stage is Stage.RL  # SFT and DPO sample nothing: their answers are in the rows.
        lines = []

        staleness = self.workload.settings.staleness
        if samples_replies and staleness:
            steps = "1 step" if staleness == 1 else f"{staleness} steps"
            lines.append(f"Sampling runs {steps} ahead of the learner, on older weights. With staleness=0, it waits.")

        time_range = f"{format_two_digits(step.least_s)} to {format_two_digits(step.most_s)} s"
        parts = ", ".join(f"{part} {format_two_digits(seconds)}" for part, seconds in step.seconds_by_part.items())
        lines.append(f"A step takes {time_range}, most likely {format_two_digits(step.likely_s)} ({parts}).")

        gpu_kinds = " and ".join(sorted({capacity.gpu_kind.name for capacity in self.capacities.values()}))
        # The learner's sequences for one prompt all begin with that prompt, and each has a reply of its own.
        group = self.workload.group_learned_per_row(policy)
        prompt_tokens = group.shared_prefix_tokens
        reply_tokens = group.own_input_tokens
        assumptions = f"That assumes {gpu_kinds} GPUs, prompts of {prompt_tokens:.0f} tokens, and "
        if samples_replies:
            assumptions += f"replies of {reply_tokens:.0f}. "
            assumptions += f"With the longest replies, it takes {format_two_digits(step.with_longest_replies_s)} s."
        else:
            assumptions += f"answers of {reply_tokens:.0f}."
        lines.append(assumptions)
        return lines

    def _warning_lines(self) -> list[str]:
        lines = []
        highest_fill = self._highest_fill()
        if round(highest_fill, 2) > HIGH_FILL:
            lines.append(f"This fills {highest_fill:.0%} of a GPU. If memory runs out, lower max_model_len.")
        if any(self._uses_unknown_host_memory(role) for role in self.roles):
            lines.append("The nodes' host memory is unknown. Give host_memory_gb to plan within it.")
        return lines

    def _highest_fill(self) -> float:
        """Returns the share of its memory that the fullest GPU is planned to have in use."""
        gb_by_role = {}
        for role in self.roles:
            gb_by_role[str(role)] = allocated_gb_per_rank(role, self.capacities[str(role)])
            if self.colocate:
                gb_by_role[str(role)] += gpu_gb_kept_by_sleeping_roles(role, self.roles)

        # Each GPU is given as the list of the roles on it.
        shared_gpus = pack_onto_shared_gpus([role for role in self.roles if has_gpu_fraction(role)], gb_by_role)
        unshared_gpus = [[role] for role in self.roles if not has_gpu_fraction(role)]
        all_gpus = shared_gpus + unshared_gpus
        return max(total_gb_on_gpu(gpu, gb_by_role) / gpu_size_gb(gpu, self.capacities) for gpu in all_gpus)

    def _uses_unknown_host_memory(self, role: SizedRole) -> bool:
        """Returns whether the role needs host memory of unknown size, which its capacity gives as infinite."""
        capacity = self.capacities[str(role)]
        uses_host_memory = self.colocate or offloaded_gb_per_node(role, capacity) > 0
        return uses_host_memory and math.isinf(capacity.host_gb_for_role)


def _are_gpu_sizes_known(role: SizedRole, hardware: Hardware) -> bool:
    """Returns whether `hardware` has GPUs, and the memory is known of every GPU that `role` may get."""
    if not hardware.gpus:
        return False
    return all(node.gpu_memory_gb for node in hardware.nodes_for(role.ray_resources))


def _table_row(role: SizedRole, capacity: Capacity) -> tuple[str, ...]:
    """Returns the role's cells under `TABLE_HEADER`."""
    processes = str(role.workers_or_replicas)
    if role.kind != "learner" and role.model_settings.max_replicas > role.workers_or_replicas:
        processes += f" to {role.model_settings.max_replicas}"

    sizes = []
    if role.kind == "learner":
        sizes = _learner_sizes(role, capacity)
    elif role.kind == "engines":
        sizes = _engine_sizes(role, capacity)

    gpus_each = f"{role.gpus_per_rank * role.tensor_parallel:g}"
    gb_per_gpu = f"{allocated_gb_per_rank(role, capacity):.1f}"
    return str(role), processes, gpus_each, gb_per_gpu, ", ".join(sizes)


def _learner_sizes(role: SizedRole, capacity: Capacity) -> list[str]:
    learner = role.model_settings.learner
    sizes = [f"zero={learner.zero}", f"micro_batch_tokens={learner.micro_batch_tokens}"]
    if learner.sequence_parallel > 1:
        sizes.append(f"sequence_parallel={learner.sequence_parallel}")
    if learner.gradient_checkpointing:
        sizes.append("gradient_checkpointing")
    if learner.tiled_mlp:
        sizes.append("tiled_mlp")
    if learner.offload_activations:
        sizes.append("offload_activations")
    host_gb = offloaded_gb_per_node(role, capacity)
    if host_gb:
        sizes.append(f"offload of {host_gb:.0f} GB to a node")
    return sizes


def _engine_sizes(role: SizedRole, capacity: Capacity) -> list[str]:
    sizes = [f"cache {kv_cache_gb(role, capacity):.1f} GB", f"max_num_seqs={role.model_settings.sequences_at_once}"]
    if role.is_vllm:
        sizes.append(f"max_num_batched_tokens={role.model_settings.engine_kwargs.get('max_num_batched_tokens')}")
        sizes.append(f"gpu_memory_utilization={vllm_utilization(role):g}")
    return sizes


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    """Returns an indented line for each row, with the cells in left-aligned columns."""
    column_widths = []
    for column in zip(*rows, strict=True):
        column_widths.append(max(len(cell) for cell in column))
    lines = []
    for row in rows:
        padded_cells = [cell.ljust(width) for cell, width in zip(row, column_widths, strict=True)]
        lines.append("  " + "  ".join(padded_cells).rstrip())
    return lines
