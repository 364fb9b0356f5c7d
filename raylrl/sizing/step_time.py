"""How long a step takes under a plan, from the guesses in `work` and the speeds below. None has been measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.memory import estimate_of, host_bytes, sleeping_bytes
from raylrl.sizing.roles import Role
from raylrl.sizing.work import PROMPT_TOKENS, REPLY_SHARE, longest_reply_tokens

FLOPS_PER_S, MEMORY_BYTES_PER_S = 400e12, 2e12  # What an H100 sustains.
LEAST_TOKEN_S = 0.005
HOST_LINK_BYTES_PER_S, HOST_UPDATE_BYTES_PER_S = 20e9, 10e9
SWITCH_S = 1
ASSUMPTIONS = (
    f"GPUs of {FLOPS_PER_S / 1e12:g} TFLOP/s, prompts of {PROMPT_TOKENS} tokens, "
    f"and replies of {REPLY_SHARE:.0%} of sampling.max_tokens"
)


@dataclass(frozen=True)
class StepTime:
    seconds: float
    slowest: str
    """The role that takes most of them."""


def step_time(roles: Sequence[Role], work: Mapping[str, float], *, in_turns: bool) -> StepTime | None:
    """`work` is each role's FLOPs for one row. Syncs, evaluations and checkpoints are not counted."""
    if not any(it.is_policy for it in roles):
        return None
    roles = [it for it in roles if it.is_policy or it.kind != "learner"]  # A reward model's has ended by then.
    steps_at_once = roles[0].settings.staleness + 1
    busy, latency = ({str(it): f(it) for it in roles} for f in (lambda it: _busy_s(it, work[str(it)]), _latency_s))
    if in_turns:  # A policy's longest reply goes on over several of its turns.
        waits = {str(it): latency[str(it)] / (steps_at_once if it.is_policy else 1) for it in roles}
        each = {str(it): max(busy[str(it)], waits[str(it)]) + _switch_s(it) for it in roles}
        return StepTime(sum(each.values()), max(each, key=each.__getitem__))
    each = {name: max(it, latency[name]) for name, it in busy.items()}
    busiest = max(*busy.values(), sum(busy[str(it)] for it in roles if it.gpus < 1))
    if busiest > (one_by_one := sum(each.values()) / steps_at_once):
        return StepTime(busiest, max(busy, key=busy.__getitem__))
    return StepTime(one_by_one, max(each, key=each.__getitem__))


def _busy_s(role: Role, flops_per_row: float) -> float:
    offload_s = host_bytes(role) / HOST_UPDATE_BYTES_PER_S if role.kind == "learner" else 0
    return flops_per_row * role.settings.batch.prompts / (role.processes * role.width * FLOPS_PER_S) + offload_s


def _latency_s(role: Role) -> float:
    """Of its longest reply. Each token waits for the weights to be read, however many GPUs there are."""
    if role.kind != "engines":
        return 0
    read = estimate_of(role).parts["weights"] * GB * role.shape.active / role.shape.parameters
    return longest_reply_tokens(role) * max(read / MEMORY_BYTES_PER_S, LEAST_TOKEN_S)


def _switch_s(role: Role) -> float:
    return SWITCH_S + 2 * sleeping_bytes(role) / HOST_LINK_BYTES_PER_S
