"""The rollout of MAGRPO (arXiv 2508.04652), for agents that act at once, unseen by each other, and share a reward.

The rollout is a tree. At each node, every agent samples a group of replies. One reply from each agent makes a joint
action, which the task scores, and which may open a node for the next turn.

An action's return is its reward, plus `discount` times the mean return of the node that it opens. A reply's credit,
which it is trained on, is the sum of the returns of the actions that it is part of.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from raylrl.conversation.types import Message
from raylrl.records import Reply
from raylrl.tasks.api import Context, mean_metrics

PromptsByAgent = Mapping[str, Sequence[Message] | str]
"""Each agent's prompt, by the name of its model."""
JointMode = Literal["aligned", "cross"]


@dataclass(eq=False)  # Actions compare by identity, so they can be a dictionary's keys.
class JointAction:
    """One reply from each agent. A task sets `reward`, and may set `metrics`."""

    replies: dict[str, Reply]
    """The replies, by the name of each agent's model."""
    previous: "JointAction | None" = None
    """The action of the turn before."""
    reward: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def history(self, agent: str) -> list[Reply]:
        """Returns the agent's replies up to and including this turn, oldest first."""
        earlier_replies = self.previous.history(agent) if self.previous else []
        return [*earlier_replies, self.replies[agent]]


async def joint_rollout(
    ctx: Context,
    prompts: PromptsByAgent,
    score: Callable[[JointAction], Awaitable[float | None]],
    *,
    joint_mode: JointMode = "aligned",
    turns: int = 1,
    transition: Callable[[JointAction], Awaitable[PromptsByAgent]] | None = None,
    stop_above: float | None = None,
    discount: float = 1.0,
) -> list[Reply]:
    """Samples and scores a tree of joint actions, and returns every reply in it.

    Each reply has its `credit`, and as its `reward` the mean reward of its joint actions. An action that is unscored,
    or whose whole next turn is unscored, counts as the mean of that reply's scored actions.

    Args:
        prompts: Each agent's first prompt, by the name of its model.
        score: Sets an action's reward, or returns it.
        joint_mode: "aligned" joins the agents' replies of equal index, and "cross" takes every combination.
        turns: The depth of the tree.
        transition: Returns the agents' prompts for the turn that follows an action.
        stop_above: A node whose mean reward exceeds this is the last of its branch.
        discount: The weight of the next turn's return.
    """
    if joint_mode not in ("aligned", "cross"):
        raise ValueError(f'joint_mode is "{joint_mode}"; expected "aligned" or "cross"')
    if turns > 1 and transition is None:
        raise ValueError("more than one turn needs a transition")
    all_replies: list[Reply] = []

    async def play_node(node_prompts: PromptsByAgent, previous: JointAction | None, turn: int) -> float | None:
        """Plays a node and all that follows it. Returns the node's mean return, or None if no action has a return."""
        groups = await _sample_groups(ctx, node_prompts)
        actions = _joint_actions(groups, joint_mode, previous)
        await asyncio.gather(*(_set_reward(action, score) for action in actions))

        # An action without a reward gets no next turn and no return.
        rewards = {action: action.reward for action in actions if action.reward is not None}
        is_solved = bool(rewards) and stop_above is not None and fmean(rewards.values()) > stop_above
        if turn < turns and not is_solved:
            next_returns = await asyncio.gather(*(play_next_turn(action, turn) for action in rewards))
            returns = {}
            for action, next_return in zip(rewards, next_returns, strict=True):
                if next_return is not None:
                    returns[action] = rewards[action] + discount * next_return
        else:
            returns = rewards

        for agent, group in groups.items():
            parent = previous.replies.get(agent) if previous else None
            for reply in group:
                actions_with_reply = [action for action in actions if action.replies[agent] is reply]
                _assign_credit(reply, actions_with_reply, returns)
                reply.parent = parent.id if parent else None  # The logs link a reply to the agent's turn before.
            all_replies.extend(group)
        return fmean(returns.values()) if returns else None

    async def play_next_turn(action: JointAction, turn: int) -> float | None:
        assert transition is not None
        next_prompts = await transition(action)
        return await play_node(next_prompts, previous=action, turn=turn + 1)

    await play_node(prompts, previous=None, turn=1)
    return all_replies


async def _sample_groups(ctx: Context, prompts: PromptsByAgent) -> dict[str, list[Reply]]:
    """Returns a group of replies from each agent, by the name of its model."""
    requests = [ctx.model(agent).sample(prompt, ctx.group_size) for agent, prompt in prompts.items()]
    groups = await asyncio.gather(*requests)
    return dict(zip(prompts, groups, strict=True))


def _joint_actions(
    groups: dict[str, list[Reply]], joint_mode: JointMode, previous: JointAction | None
) -> list[JointAction]:
    """Combines the agents' replies into actions. Two groups of 4 give 4 aligned actions, or 16 crossed ones."""
    agents = list(groups)
    if joint_mode == "aligned":
        combinations = list(zip(*groups.values(), strict=True))
    else:
        combinations = list(itertools.product(*groups.values()))
    return [JointAction(dict(zip(agents, replies, strict=True)), previous) for replies in combinations]


async def _set_reward(action: JointAction, score: Callable[[JointAction], Awaitable[float | None]]) -> None:
    """Calls `score`, and takes what it returns as the action's reward, unless `score` has set the reward itself."""
    returned_reward = await score(action)
    if action.reward is None and returned_reward is not None:
        try:
            action.reward = float(returned_reward)
        except (TypeError, ValueError):
            raise ValueError(f"score returned {returned_reward!r:.60}; expected the reward, or None") from None


def _assign_credit(reply: Reply, actions: list[JointAction], returns: dict[JointAction, float]) -> None:
    """Sets the reply's metrics, reward and credit from the `actions` that it is part of."""
    reply.metrics |= mean_metrics(action.metrics for action in actions)
    scored_actions = [action for action in actions if action in returns]
    if not scored_actions:
        return
    reply.reward = fmean(action.reward or 0.0 for action in scored_actions)  # None of these rewards is None.
    # The credit is the sum of the returns. An action without a return counts as the mean of the others. Otherwise,
    # the reply would be punished for a partner's missing score.
    mean_return = fmean(returns[action] for action in scored_actions)
    reply.credit = mean_return * len(actions)
