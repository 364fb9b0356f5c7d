"""What a step asks of each role, in tokens and in FLOPs. No row has been read yet, so the lengths are guesses."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.config.models import START
from raylrl.config.settings import TEACHER, Settings
from raylrl.sizing.memory import FP32, element_bytes
from raylrl.sizing.roles import Role

# What a FLOP costs beside one in a large bf16 product. An expert's products are small, and tokens must be sorted for
# them. In fp32, the tensor cores are not used.
EXPERT_COST, FP32_COST = 2, 8


@dataclass(frozen=True)
class Lengths:
    """In tokens, unless it says otherwise."""

    prompt: int = 500
    reply_share: float = 0.25
    """The mean reply over the longest, which runs to sampling.max_tokens."""
    answer: int = 500
    """One that a row of SFT or DPO brings with it."""
    instructions: int = 200
    """What a judge reads beside a prompt and a reply."""
    verdict: int = 200


@dataclass(frozen=True)
class Group:
    """The sequences that one row gives a role. They begin with the same tokens."""

    size: int
    shared_tokens: float
    read_tokens: float
    """Those that each sequence is given after the shared ones."""
    written_tokens: float = 0
    """Those that an engine samples for each, in the mean."""
    most_written_tokens: float = 0

    @property
    def given_tokens(self) -> float:
        """Of the whole group, if the shared ones are computed once."""
        return self.shared_tokens + self.size * self.read_tokens

    @property
    def given_length(self) -> float:
        """Of one sequence, before anything is sampled."""
        return self.shared_tokens + self.read_tokens


@dataclass(frozen=True)
class Work:
    settings: Settings
    policies: Sequence[str]
    used: Sequence[str]
    """The models that the command calls."""
    lengths: Lengths = Lengths()

    def groups_served(self, role: Role) -> list[Group]:
        """What a row asks of engines or of a scorer. A policy's frozen start does so little that it is left out."""
        names = [name for name in self.used if self.settings.target_of(name) == role.name]
        return [self._asked_of(name, role) for name in names if not name.endswith(START)]

    def group_learned(self, role: Role) -> Group:
        """What a row gives a policy's learner."""
        if not self.settings.is_offline:
            sampled = self._replies(role.name, role.context)
            return Group(sampled.size, sampled.shared_tokens, sampled.written_tokens)
        prompt = self._prompt_tokens(role.context)
        answers = 2 if self.settings.algo == "dpo" else 1
        return Group(answers, prompt, min(self.lengths.answer, role.context - prompt))

    def _asked_of(self, name: str, role: Role) -> Group:
        if name in self.policies:
            return self._replies(name, role.context)
        size = self.settings.batch.group_size
        prompt = self._prompt_tokens(role.context)
        replies = sum(self._replies(policy, role.context).written_tokens for policy in self.policies)
        is_teacher = name == TEACHER and self.settings.distill.coef
        if role.kind == "scorer" or is_teacher:  # Either reads each whole sequence, and writes nothing.
            return Group(size, 0, prompt + replies)
        verdict = min(self.lengths.verdict, self.settings.models[name].sampling.max_tokens)
        # A row's verdicts come from one replica, which computes its instructions and its dialogue once.
        return Group(size, prompt + self.lengths.instructions, replies, verdict, verdict)

    def _replies(self, policy: str, context: int) -> Group:
        prompt = self._prompt_tokens(context)
        longest = min(self.settings.models[policy].sampling.max_tokens, context - prompt)
        return Group(self.settings.batch.group_size, prompt, 0, self.lengths.reply_share * longest, longest)

    def _prompt_tokens(self, context: int) -> int:
        return min(self.lengths.prompt, context // 2)


def typical_tokens(role: Role) -> float:
    """Of one sequence in an engine's cache."""
    return min(Lengths.prompt + Lengths.reply_share * role.model.sampling.max_tokens, role.context)


def minibatches(settings: Settings) -> int:
    """The updates in one pass over a step's batch."""
    return 1 if settings.is_offline else settings.batch.minibatches


def training_passes(settings: Settings) -> int:
    return 1 if settings.is_offline else settings.batch.passes


def frozen_passes(settings: Settings) -> int:
    """A step's forward passes without gradients: for the reference's log-probs, and for the policy's old ones."""
    if settings.is_offline:
        return 2 if settings.algo == "dpo" else 0
    passes = 1 if settings.kl.coef else 0
    if settings.has_token_advantages:
        return passes + 1
    if settings.kl.coef and settings.kl.in_reward:
        passes += 1
    if minibatches(settings) * training_passes(settings) > 1:
        passes += 1
    return passes


def expert_parameters(role: Role) -> float:
    """Those of all of a mixture's routed experts."""
    shape, architecture = role.shape, role.shape.architecture
    if shape.active == shape.parameters:
        return 0
    return (shape.parameters - shape.active) / (1 - architecture.experts_per_token / architecture.experts_in_layer)


def weight_flops(role: Role) -> float:
    """Of one token's products with the weights in a forward pass. Those that are slow count several times."""
    shape = role.shape
    active_in_experts = expert_parameters(role) - (shape.parameters - shape.active)
    return 2 * (shape.active + (EXPERT_COST - 1) * active_in_experts) * _precision_cost(role)


def attention_flops(role: Role, keys: float) -> float:
    """Of one token's attention to the `keys` tokens before it, in a forward pass."""
    flops = 0.0
    for layer, count in Counter(role.shape.architecture.attention).items():
        flops += count * 4 * layer.heads * layer.head_dim * min(keys, layer.window or math.inf)
    return flops * _precision_cost(role)


def _precision_cost(role: Role) -> float:
    return FP32_COST if element_bytes(role) == FP32 else 1
