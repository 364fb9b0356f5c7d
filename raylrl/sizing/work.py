"""Each role's work in a step, by which spare GPUs are shared out and a step is timed. All of it rests on guesses."""

from collections.abc import Sequence

from raylrl.config.models import START
from raylrl.config.settings import TEACHER, Settings
from raylrl.sizing.roles import Role
from raylrl.tasks.job import Job

PROMPT_TOKENS = 500
REPLY_SHARE = 0.25  # Of sampling.max_tokens.
INSTRUCTION_TOKENS = VERDICT_TOKENS = 200  # What a judge reads beside a prompt and a reply, and what it writes.
FORWARD_FLOPS, TRAINING_FLOPS = 2, 8  # For each parameter and token. The second is with gradient checkpointing.
DECODE_COST = 4  # In prefilled tokens, as decoding waits for memory and not for arithmetic.


def typical_tokens(role: Role) -> float:
    """Of one sequence in an engine's cache."""
    return min(PROMPT_TOKENS + _reply_tokens(role.settings, role.name), role.context)


def longest_reply_tokens(role: Role) -> int:
    budget = min(role.model.sampling.max_tokens, role.context)
    return budget if role.is_policy else min(VERDICT_TOKENS, budget)


def work_of(job: Job, roles: Sequence[Role], used: Sequence[str]) -> dict[str, float]:
    """FLOPs for one row, by role. Scorers and a policy's frozen start do so little that they count as none."""
    settings, policies, group = job.settings, job.task.policies, job.settings.batch.group_size
    replies = {name: _reply_tokens(settings, name) for name in policies}

    def engine_tokens(name: str) -> float:
        if name in policies:  # A group's prompt is computed once.
            return PROMPT_TOKENS + group * replies[name] * DECODE_COST
        if name == TEACHER and settings.distill.coef:  # It reads each reply, and writes nothing.
            return group * (PROMPT_TOKENS + sum(replies.values()))
        written = min(VERDICT_TOKENS, settings.models[name].sampling.max_tokens)
        # A row's verdicts come from one replica, which computes its instructions and its dialogue once.
        return PROMPT_TOKENS + INSTRUCTION_TOKENS + group * (sum(replies.values()) + written * DECODE_COST)

    def flops_per_parameter(role: Role) -> float:
        if role.kind == "learner" and role.is_policy:
            return TRAINING_FLOPS * settings.batch.passes * (PROMPT_TOKENS + group * replies[role.name])
        served = {it for it in used if settings.target_of(it) == role.name and not it.endswith(START)}
        return FORWARD_FLOPS * sum(map(engine_tokens, served)) if role.kind == "engines" else 0

    return {str(role): role.shape.active * flops_per_parameter(role) for role in roles}


def _reply_tokens(settings: Settings, name: str) -> float:
    return REPLY_SHARE * settings.models[name].sampling.max_tokens
