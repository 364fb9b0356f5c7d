"""A job's plan for the GPUs at hand: a value for each size that its settings leave open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.cluster.hardware import found_hardware, hardware_choices
from raylrl.cluster.resources import job_resources
from raylrl.config.overrides import Tree, merge
from raylrl.errors import UsageError
from raylrl.sizing.options import FILLS, Capacity, cache_gb, capacities_of, offloaded_gb, taken_gb, utilization
from raylrl.sizing.proposal import Planner
from raylrl.sizing.refusal import cache_fault, host_fault, refusal
from raylrl.sizing.roles import Role, place_of, roles_for
from raylrl.sizing.sharing import card_gb, must_share, packed
from raylrl.sizing.work import work_of
from raylrl.tasks.job import Job

LEAST_OF_LABEL = 0.9  # A card reports a little under its label: 22.5 GB for one that is sold as 24.


@dataclass(frozen=True)
class Plan:
    roles: list[Role]
    """The roles on GPUs, with all their sizes."""
    capacities: dict[str, Capacity]
    gpus: int
    """How many GPUs were available to it."""

    @property
    def changes(self) -> Tree:
        """The settings that it has chosen, to lay over the job's."""
        each = ({it.name: {"learner": it.planned} if it.kind == "learner" else it.planned} for it in self.roles)
        return {"models": merge(*each)}

    def table(self) -> list[str]:
        rows = [("role", "processes", "GPUs each", "GB a GPU", "sizes"), *map(self._row, self.roles)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        at_once = {place_of(it): it.gpus * it.width * it.processes for it in self.roles}
        sizes = " and ".join(f"{it:.3g}" for it in sorted({capacity.card_gb for capacity in self.capacities.values()}))
        heading = f"Plan, by estimate, for {math.ceil(round(sum(at_once.values()), 6))} of {self.gpus} x {sizes} GB:"
        return [heading, *lines, *self._warnings()]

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
        cards = packed([it for it in self.roles if must_share(it)], taken)
        cards += [[it] for it in self.roles if not must_share(it)]
        fullest = max(sum(taken[str(it)] for it in card) / card_gb(card, self.capacities) for card in cards)
        lines = []
        if round(fullest, 2) > FILLS[1]:
            lines.append(f"This fills {fullest:.0%} of a GPU. If memory runs out, lower max_model_len.")
        if any(
            offloaded_gb(it, capacity := self.capacities[str(it)]) and math.isinf(capacity.host_gb) for it in self.roles
        ):
            lines.append("The nodes' host memory is unknown. Give host_memory_gb to plan within it.")
        return lines


def make_plan(job: Job, used: Sequence[str], *, is_training: bool) -> Plan:
    """For the models `used`, of which at least one is on a GPU. It reads their configs, and no weights."""
    roles = [it for it in roles_for(job, used, is_training=is_training) if it.gpus]
    resources = job_resources(job, used, job.task.policies if is_training else ())
    work, others = work_of(job, roles, used), [it for it in resources if not it.gpus]
    for hardware in hardware_choices(job.settings, resources):
        planner = Planner(roles, work, hardware, others)
        if sized := planner.propose():
            if faults := list(filter(None, map(cache_fault, sized))):
                raise UsageError(" ".join(faults))
            return Plan(sized, planner.capacities, hardware.gpus)
    raise UsageError(refusal(planner))
