"""Turns a step's episodes into a `Batch` for each policy. Every advantage is computed here, on the driver.

Most algorithms compare the replies of a group. PPO and REINFORCE++ give each token an advantage of its own instead.
Where an advantage needs log-probs or values, the learner first makes a forward pass, `LearnerGroup.compute_logprobs`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import stdev

import numpy as np
import torch
from torch import Tensor

from raylrl.algos import ppo
from raylrl.algos.advantages import group_advantages, overlong_penalty
from raylrl.algos.losses import kl_penalty
from raylrl.algos.schedules import learning_rate
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.settings import OverlongSettings, Settings
from raylrl.learner.custom import CustomAdvantage
from raylrl.records import Batch, Episode, Example, ForwardOutput, Reply, TokenTargets, training_reward
from raylrl.rollout.failures import rank_failures, score_cut_short_groups
from raylrl.training.policy import Policy


async def batches_with_advantages(
    episodes: Sequence[Episode], policies: Iterable[Policy], step: int, steps: int
) -> dict[str, Batch]:
    """By policy. One with no reply to train on gets no batch. Also sets each reply's `advantage` or `dropped`."""
    policies = list(policies)
    if not policies[0].job.settings.has_token_advantages:
        score_cut_short_groups(episodes)
    rank_failures(episodes)
    batches = await gather_or_cancel(_make_batch(episodes, policy, step, steps) for policy in policies)
    return {policy.name: batch for policy, batch in zip(policies, batches, strict=True) if batch.examples}


async def _make_batch(episodes: Sequence[Episode], policy: Policy, step: int, steps: int) -> Batch:
    settings, groups = policy.job.settings, scored_groups(policy.name, episodes)
    penalize_overlong([reply for group in groups for reply in group], settings.overlong)
    with_advantages = _with_token_advantages if settings.has_token_advantages else _with_group_advantages
    examples, metrics = await with_advantages(groups, policy)
    model = settings.models[policy.name]
    lr = learning_rate(model.lr, step, steps, schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
    metrics |= {"lr": lr} | ({"kl_coef": policy.kl_coef} if settings.kl.coef else {})
    return Batch("rl", examples, lr, policy.kl_coef, metrics=metrics)


async def _with_group_advantages(groups: list[list[Reply]], policy: Policy) -> tuple[list[Example], dict[str, float]]:
    """With kl.in_reward, each reply's KL penalty is subtracted from its reward before the group's baseline."""
    settings, custom = policy.job.settings, policy.job.function(policy.job.settings.advantage.custom)
    replies = [reply for group in groups if not all(it.dropped for it in group) for reply in group]
    kls, metrics = dict.fromkeys(replies, 0.0), {}
    if replies and settings.kl.coef and settings.kl.in_reward:
        chains = [(reply, chain) for reply in replies for chain in chains_of(reply)]
        outputs = await policy.learner.compute_logprobs(
            [example_of(*it) for it in chains], minibatches=1, with_reference=True
        )
        for (reply, _), output in zip(chains, outputs, strict=True):
            kls[reply] += token_kl(output, settings).sum().item()
        metrics = _kl_metrics(sum(kls.values()), sum(it.sampled_tokens for it in replies), len(replies))
    penalties = {reply: policy.kl_coef * kl for reply, kl in kls.items()}
    set_group_advantages(groups, settings, penalties, CustomAdvantage(custom, settings) if custom else None)
    return list(examples_of(groups, settings).values()), metrics


async def _with_token_advantages(groups: list[list[Reply]], policy: Policy) -> tuple[list[Example], dict[str, float]]:
    settings, has_kl = policy.job.settings, bool(policy.job.settings.kl.coef and policy.job.settings.kl.in_reward)
    if not (by_turn := examples_of(groups, settings)):
        return [], {}
    examples = list(by_turn.values())
    outputs = await policy.learner.compute_logprobs(
        examples, minibatches=settings.batch.minibatches, with_reference=has_kl
    )
    examples = add_token_targets(examples, outputs, settings, policy.kl_coef)
    advantage_sums: dict[Reply, float] = defaultdict(float)
    for (reply, _), example in zip(by_turn, examples, strict=True):
        advantage_sums[reply] += example.advantage * example.trained_tokens
    for reply, advantage_sum in advantage_sums.items():
        reply.advantage = advantage_sum / reply.sampled_tokens
    if not has_kl:
        return examples, {}
    kl = sum(token_kl(output, settings).sum().item() for output in outputs)
    tokens = sum(example.trained_tokens for example in examples)
    return examples, _kl_metrics(kl, tokens, len(examples))


def add_token_targets(
    examples: list[Example], outputs: list[ForwardOutput], settings: Settings, kl_coef: float
) -> list[Example]:
    """GAE over per-token rewards, whitened over the whole step. REINFORCE++ has no values, and a lambda of 1."""
    rewards = [
        ppo.token_rewards(it.reward, token_kl(own, settings), kl_coef)
        for it, own in zip(examples, outputs, strict=True)
    ]
    values, lam = [torch.tensor(it.values) for it in outputs], settings.ppo.lam if settings.algo == "ppo" else 1.0
    raw = ppo.generalized_advantages(rewards, values, gamma=settings.ppo.gamma, lam=lam)
    whitened = ppo.whitened(torch.cat(raw)).split([len(it) for it in raw])
    return [
        replace(
            example,
            advantage=advantages.mean().item(),
            targets=TokenTargets(advantages.numpy(), own.logprobs, own.values, unwhitened.numpy() + own.values),
        )
        for example, own, unwhitened, advantages in zip(examples, outputs, raw, whitened, strict=True)
    ]


def token_kl(outputs: ForwardOutput, settings: Settings) -> Tensor:
    """The KL that goes into each token's reward: [trained tokens], and zeros if the KL is in the loss or off."""
    logprobs = torch.tensor(outputs.logprobs)
    if not (settings.kl.coef and settings.kl.in_reward):
        return torch.zeros_like(logprobs)
    return kl_penalty(logprobs, torch.tensor(outputs.reference_logprobs), settings.kl.estimator)


def _kl_metrics(total: float, tokens: int, replies: int) -> dict[str, float]:
    return {"kl": total / tokens, "kl_per_reply": total / replies}


def scored_groups(model: str, episodes: Sequence[Episode]) -> list[list[Reply]]:
    """The model's replies, by the baseline that they share. The unscored ones are marked as `dropped`."""
    groups = defaultdict(list)
    for index, episode in enumerate(episodes):
        for reply in (it for it in episode.replies if it.model == model):
            if reply.reward is None:
                reply.dropped = reply.dropped or "unscored"
            else:
                groups[index, reply.group].append(reply)
    return list(groups.values())


def penalize_overlong(replies: Sequence[Reply], settings: OverlongSettings) -> None:
    """The penalty goes into each reply's `credit`, so that its reward stays the task's."""
    for reply in replies if settings.share else []:
        budgets = ((len(it.token_ids), it.sampling.max_tokens) for it in reply.turns if it.sampling)
        penalty = settings.penalty * max(overlong_penalty(*it, share=settings.share) for it in budgets)
        reply.metrics["overlong_penalty"] = penalty
        reply.credit = training_reward(reply) - penalty


def set_group_advantages(
    groups: list[list[Reply]],
    settings: Settings,
    penalties: Mapping[Reply, float] | None = None,
    custom: CustomAdvantage | None = None,
) -> None:
    """Sets each reply's `advantage` within its group, as GRPO and its relatives do. `penalties` lower the rewards."""
    for group in (it for it in groups if not all(reply.dropped for reply in it)):
        returns = torch.tensor(
            [training_reward(it) - (penalties or {}).get(it, 0.0) for it in group], dtype=torch.float64
        )
        if custom:
            advantages = custom(returns, torch.tensor([it.sampled_tokens for it in group]))
        else:
            advantages = group_advantages(returns, **settings.advantage.model_dump(exclude={"custom"}))
        for reply, advantage in zip(group, advantages.tolist(), strict=True):
            reply.advantage = advantage
    if settings.advantage.std == "batch" and not custom:
        replies = [reply for group in groups for reply in group if reply.advantage is not None]
        spread = stdev(it.advantage or 0.0 for it in replies) if len(replies) > 1 else 0.0
        for reply in (it for it in replies if it.advantage):
            reply.advantage = (reply.advantage or 0.0) / (
                max(spread, settings.advantage.min_std) + settings.advantage.eps
            )


def examples_of(groups: list[list[Reply]], settings: Settings) -> dict[tuple[Reply, Reply], Example]:
    """The sequences to train on, each keyed by its trajectory and its own last turn.

    Trajectories that branch from one turn each train that turn, with their own advantage.
    """
    examples = {}
    for number, group in enumerate(groups):
        for reply in group:
            if reply.truncated and settings.loss.mask_truncated:
                reply.dropped = "truncated"
            if reply.dropped:
                continue
            for chain in chains_of(reply):
                examples[reply, chain[-1]] = example_of(reply, chain, number, _from_teacher(chain, settings))
    return examples


def _from_teacher(turns: Sequence[Reply], settings: Settings) -> np.ndarray | None:
    """As an advantage, the teacher's log-prob less the sampler's gives the gradient of each token's reverse KL."""
    if not all(it.teacher_logprobs for it in turns):
        return None
    gaps = np.concatenate([np.subtract(it.teacher_logprobs, it.logprobs) for it in turns])
    return np.asarray(settings.distill.coef * gaps, np.float32)


def chains_of(reply: Reply) -> list[list[Reply]]:
    """Merges a trajectory's turns into training sequences: a turn joins the latest that is its exact token prefix."""
    chains: list[list[Reply]] = []
    for turn in reply.turns:
        chain = next((it for it in reversed(chains) if _follows(turn, it[-1])), None)
        if chain is None:
            chains.append(chain := [])
        chain.append(turn)
    return chains


def example_of(
    reply: Reply, chain: Sequence[Reply] = (), group: int = 0, teacher_advantages: np.ndarray | None = None
) -> Example:
    """The example for one of the reply's chains, or else for its own turn."""
    turns = chain or [reply]
    sampling = turns[0].sampling
    assert sampling is not None
    logprobs = [logprob for turn in turns for logprob in turn.logprobs]
    observations = []
    for before, after in pairwise(turns):
        observations.append((len(before.prompt_ids) + len(before.token_ids), len(after.prompt_ids)))
    is_greedy = sampling.temperature == 0
    return Example(
        ids=np.array(turns[-1].prompt_ids + turns[-1].token_ids, np.int32),
        prompt_length=len(turns[0].prompt_ids),
        advantage=reply.advantage or 0.0,
        sampler_logprobs=np.array(logprobs, np.float32) if logprobs else None,
        temperature=1.0 if is_greedy else sampling.temperature,
        min_tokens=sampling.min_tokens,
        reward=training_reward(reply),
        max_tokens=sampling.max_tokens,
        observations=tuple(observations),
        teacher_advantages=teacher_advantages,
        group=group,
        top_k=1 if is_greedy else sampling.top_k,
        top_p=sampling.top_p,
        repetition_penalty=sampling.repetition_penalty,
    )


def _follows(turn: Reply, before: Reply) -> bool:
    ids = before.prompt_ids + before.token_ids
    return turn.prompt_ids[: len(ids)] == ids and _distribution(turn) == _distribution(before)


def _distribution(turn: Reply) -> object:
    """What the turns of one example must agree on."""
    assert turn.sampling is not None
    return turn.sampling.model_dump(exclude={"max_tokens"}), bool(turn.logprobs)
