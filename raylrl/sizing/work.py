"""What one training step asks of each role, in tokens and in FLOPs.

A *role* is a group of processes that do the same work, such as the policy's learner or the judge's engines. A *scorer*
is a role that runs an encoder or a reward model. `role.shape` holds the dimensions of a role's model, and
`role.main_stage` says whether the run trains by RL, SFT or DPO. An *alias* is a further name under `models` for the
same model.

A *row* is one example of the dataset. These estimates are made before any row is read, so the lengths of prompts and
replies are guesses.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.config.models import START_SUFFIX
from raylrl.config.settings import TEACHER_MODEL, Settings
from raylrl.sizing.precision import FP32_BYTES, bytes_per_element
from raylrl.sizing.roles import SizedRole
from raylrl.tasks.stages import Stage

FLOPS_PER_PARAMETER = 2  # For each token, a weight is multiplied once and added once.
ATTENTION_FLOPS_PER_ELEMENT = 4  # A query meets a key, and the score then meets a value, at 2 FLOPs an element each.
# These say how many times slower a FLOP is than a FLOP in a large bf16 matrix product.
EXPERT_FLOP_COST = 2  # An expert's products are small, and the tokens must be sorted for them.
FP32_FLOP_COST = 8  # The tensor cores are not used.


@dataclass(frozen=True)
class AssumedLengths:
    """The lengths that the estimates assume."""

    prompt_tokens: int = 500
    """The tokens of a prompt."""
    mean_reply_share: float = 0.25
    """The mean reply's length as a share of the longest reply's, which runs to `sampling.max_tokens`."""
    answer_tokens: int = 500
    """The tokens of an answer that a row of SFT or DPO brings with it."""
    instruction_tokens: int = 200
    """The tokens that a judge reads beside a prompt and a reply."""
    verdict_tokens: int = 200
    """The tokens that a judge writes about one reply."""


@dataclass(frozen=True)
class SequenceGroup:
    """The sequences that a role gets for one row. Each has a shared prefix, its own input, and generated tokens."""

    size: int
    """The number of sequences."""
    shared_prefix_tokens: float
    """The tokens with which all the sequences begin."""
    own_input_tokens: float
    """The tokens that each sequence is given after the shared ones."""
    mean_sampled_tokens: float = 0
    """The tokens that an engine samples for a sequence, in the mean."""
    max_sampled_tokens: float = 0
    """The tokens that an engine samples for the longest sequence."""

    @property
    def total_input_tokens(self) -> float:
        """The tokens of the whole group before anything is sampled, with the shared ones counted once."""
        return self.shared_prefix_tokens + self.size * self.own_input_tokens

    @property
    def input_length(self) -> float:
        """The tokens of one sequence before anything is sampled."""
        return self.shared_prefix_tokens + self.own_input_tokens


@dataclass(frozen=True)
class Workload:
    """Says which sequences one row gives each of a command's roles."""

    settings: Settings
    policies: Sequence[str]
    """The names of the task's policies."""
    called_models: Sequence[str]
    """The names of all the models that the command calls, aliases included."""
    lengths: AssumedLengths = AssumedLengths()

    def groups_served_per_row(self, role: SizedRole) -> list[SequenceGroup]:
        """Returns what one row asks of engines or a scorer: a group for each name under which the role is called.

        A policy's frozen initial copy, whose name ends in "@start", does so little that it is left out.
        """
        groups = []
        for name in self.called_models:
            real_name = self.settings.resolve_alias(name)
            is_served_by_role = real_name == role.model_name
            if is_served_by_role and not name.endswith(START_SUFFIX):
                groups.append(self._group_served_as(name, role))
        return groups

    def group_learned_per_row(self, role: SizedRole) -> SequenceGroup:
        """Returns what one row gives a policy's learner."""
        if role.main_stage is Stage.RL:
            sampled = self._group_sampled(role.model_name, role.max_sequence_tokens)
            return SequenceGroup(
                sampled.size,
                shared_prefix_tokens=sampled.shared_prefix_tokens,
                own_input_tokens=sampled.mean_sampled_tokens,
            )
        prompt_tokens = self._prompt_tokens(role.max_sequence_tokens)
        answer_count = 2 if role.main_stage is Stage.DPO else 1  # DPO has a chosen answer and a rejected one.
        answer_tokens = min(self.lengths.answer_tokens, role.max_sequence_tokens - prompt_tokens)
        return SequenceGroup(answer_count, shared_prefix_tokens=prompt_tokens, own_input_tokens=answer_tokens)

    def _group_served_as(self, name: str, role: SizedRole) -> SequenceGroup:
        """Returns what one row asks of the model `name`, which `role` serves."""
        if name in self.policies:
            return self._group_sampled(name, role.max_sequence_tokens)

        group_size = self.settings.batch.group_size
        prompt_tokens = self._prompt_tokens(role.max_sequence_tokens)
        # With several policies, each sequence has one reply from each.
        reply_tokens = sum(
            self._group_sampled(policy, role.max_sequence_tokens).mean_sampled_tokens for policy in self.policies
        )
        is_teacher = name == TEACHER_MODEL and self.settings.distill.coef  # The model to distil from.
        if role.kind == "scorer" or is_teacher:  # Either reads each whole sequence, and writes nothing.
            return SequenceGroup(group_size, shared_prefix_tokens=0, own_input_tokens=prompt_tokens + reply_tokens)

        # Any other model is a judge. It is assumed to compute the part that a row's verdicts share only once.
        verdict_tokens = min(self.lengths.verdict_tokens, self.settings.models[name].sampling.max_tokens)
        return SequenceGroup(
            group_size,
            shared_prefix_tokens=prompt_tokens + self.lengths.instruction_tokens,
            own_input_tokens=reply_tokens,
            mean_sampled_tokens=verdict_tokens,
            max_sampled_tokens=verdict_tokens,
        )

    def _group_sampled(self, policy: str, max_sequence_tokens: int) -> SequenceGroup:
        """Returns the replies that `policy` writes to one row, if a sequence may have `max_sequence_tokens` tokens."""
        prompt_tokens = self._prompt_tokens(max_sequence_tokens)
        max_tokens = self.settings.models[policy].sampling.max_tokens
        longest_reply_tokens = min(max_tokens, max_sequence_tokens - prompt_tokens)
        return SequenceGroup(
            self.settings.batch.group_size,
            shared_prefix_tokens=prompt_tokens,
            own_input_tokens=0,
            mean_sampled_tokens=self.lengths.mean_reply_share * longest_reply_tokens,
            max_sampled_tokens=longest_reply_tokens,
        )

    def _prompt_tokens(self, max_sequence_tokens: int) -> int:
        """Returns the assumed length of a prompt, which leaves at least half of a sequence for the reply."""
        return min(self.lengths.prompt_tokens, max_sequence_tokens // 2)


def typical_sequence_tokens(role: SizedRole) -> float:
    """Returns the length of a typical sequence in an engine's cache: a prompt, and a reply of mean length."""
    mean_reply_tokens = AssumedLengths.mean_reply_share * role.model_settings.sampling.max_tokens
    return min(AssumedLengths.prompt_tokens + mean_reply_tokens, role.max_sequence_tokens)


def updates_per_pass(role: SizedRole) -> int:
    """Returns the number of updates that a policy's learner makes in one pass over a step's batch."""
    return role.job_settings.batch.minibatches if role.main_stage is Stage.RL else 1


def training_passes_per_step(role: SizedRole) -> int:
    """Returns how many times a policy's learner trains on a step's batch."""
    return role.job_settings.batch.passes if role.main_stage is Stage.RL else 1


def no_grad_passes_per_step(role: SizedRole) -> int:
    """Returns how many forward passes without gradients a policy's learner makes over a step's batch.

    These passes compute the KL reference model's log-probs, and the policy's log-probs before the step's updates.
    """
    if role.main_stage is Stage.SFT:
        return 0
    if role.main_stage is Stage.DPO:  # The pairs' weights in the loss need the policy's and the reference's log-probs.
        return 2

    settings = role.job_settings
    passes = 0
    if settings.kl.coef:  # For the reference's log-probs.
        passes += 1
    # Under PPO and REINFORCE++, a single pass of the policy gives both the advantages and the old log-probs.
    if settings.has_token_advantages:
        return passes + 1
    if settings.kl.coef and settings.kl.in_reward:  # For the policy's side of the penalty in the reward.
        passes += 1
    updates_per_step = updates_per_pass(role) * training_passes_per_step(role)
    if updates_per_step > 1:  # Later updates need the log-probs from before the first.
        passes += 1
    return passes


def expert_parameters(role: SizedRole) -> float:
    """Returns the number of parameters in all routed experts. This is 0 unless the model is a mixture of experts."""
    shape = role.shape
    # The active parameters are those that one token uses. The idle ones are in the experts that it does not visit.
    idle_parameters = shape.parameters - shape.active_parameters
    if not idle_parameters:
        return 0
    return idle_parameters / idle_expert_share(role)


def idle_expert_share(role: SizedRole) -> float:
    """Returns the share of a mixture's experts that one token does not visit."""
    architecture = role.shape.architecture
    return 1 - architecture.experts_per_token / architecture.experts_in_layer


def weight_flops_per_token(role: SizedRole) -> float:
    """Returns the FLOPs of one token's products with the weights in a forward pass. Slow FLOPs count several times."""
    shape = role.shape
    idle_parameters = shape.parameters - shape.active_parameters
    active_expert_parameters = expert_parameters(role) - idle_parameters
    # The active parameters include these experts once already.
    expert_surcharge = (EXPERT_FLOP_COST - 1) * active_expert_parameters
    return FLOPS_PER_PARAMETER * (shape.active_parameters + expert_surcharge) * _precision_cost(role)


def attention_flops_per_token(role: SizedRole, keys: float) -> float:
    """Returns the FLOPs of one token's attention to the `keys` tokens before it, over all layers of a forward pass."""
    flops = 0.0
    # Layers with the same sizes are counted together.
    for layer, layer_count in Counter(role.shape.architecture.attention_layers).items():
        visible_keys = min(keys, layer.window or math.inf)
        flops += layer_count * ATTENTION_FLOPS_PER_ELEMENT * layer.heads * layer.head_dim * visible_keys
    return flops * _precision_cost(role)


def _precision_cost(role: SizedRole) -> float:
    return FP32_FLOP_COST if bytes_per_element(role) == FP32_BYTES else 1
