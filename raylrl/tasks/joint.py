"""MAGRPO's rollout: agents that act at once, unseen by each other, and share a reward.

At a node, each agent samples a group. Replies combine into joint actions, and each of those may open a node of the
next turn. An action's return is its reward plus `discount` times the mean return in that node, and a reply's credit
is the sum of the returns of the actions that it is part of.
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

Prompts = Mapping[str, Sequence[Message] | str]


@dataclass(eq=False)
class JointAction:
    """One reply from each agent. A task sets `reward`, and may set `metrics`."""

    replies: dict[str, Reply]
    previous: "JointAction | None" = None
    """The action of the turn before."""
    reward: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def history(self, agent: str) -> list[Reply]:
        """The agent's replies up to this one, oldest first."""
        return [*(self.previous.history(agent) if self.previous else []), self.replies[agent]]


async def joint_rollout(
    ctx: Context,
    prompts: Prompts,
    score: Callable[[JointAction], Awaitable[float | None]],
    *,
    joint_mode: Literal["aligned", "cross"] = "aligned",
    turns: int = 1,
    transition: Callable[[JointAction], Awaitable[Prompts]] | None = None,
    stop_above: float | None = None,
    discount: float = 1.0,
) -> list[Reply]:
    """Every reply of the tree, with its `credit`, and as its `reward` the mean over its joint actions.

    `prompts` holds each agent's, by model name, and `transition` gives those that follow an action. `aligned` joins
    replies of equal index, and `cross` takes every combination. A node whose mean reward exceeds `stop_above` is the
    last of its branch. `score` sets an action's reward, or returns it. An unscored action, or one whose next turn is
    all unscored, adds to no credit.
    """
    if joint_mode not in ("aligned", "cross"):
        raise ValueError(f'joint_mode is "{joint_mode}"; expected "aligned" or "cross"')
    if turns > 1 and transition is None:
        raise ValueError("more than one turn needs a transition")
    everything: list[Reply] = []

    async def play(prompts: Prompts, previous: JointAction | None, turn: int) -> float | None:
        """Returns the node's mean return."""
        groups = await asyncio.gather(*(ctx.model(name).sample(it, ctx.group_size) for name, it in prompts.items()))
        combinations = zip(*groups, strict=True) if joint_mode == "aligned" else itertools.product(*groups)
        actions = [JointAction(dict(zip(prompts, it, strict=True)), previous) for it in combinations]
        await asyncio.gather(*(_scored(action, score) for action in actions))

        returns = {it: it.reward for it in actions if it.reward is not None}
        is_solved = bool(returns) and stop_above is not None and fmean(returns.values()) > stop_above
        if turn < turns and not is_solved:
            later = await asyncio.gather(*(follow(action, turn) for action in returns))
            pairs = zip(returns, later, strict=True)
            returns = {it: returns[it] + discount * rest for it, rest in pairs if rest is not None}

        for name, group in zip(prompts, groups, strict=True):
            for reply in group:
                _settle(reply, [it for it in actions if it.replies[name] is reply], returns)
                reply.parent = previous.replies[name].id if previous and name in previous.replies else None
            everything.extend(group)
        return fmean(returns.values()) if returns else None

    async def follow(action: JointAction, turn: int) -> float | None:
        assert transition is not None
        return await play(await transition(action), action, turn + 1)

    await play(prompts, None, 1)
    return everything


async def _scored(action: JointAction, score: Callable[[JointAction], Awaitable[float | None]]) -> None:
    returned = await score(action)
    if action.reward is None and returned is not None:
        try:
            action.reward = float(returned)
        except (TypeError, ValueError):
            raise ValueError(f"score returned {returned!r:.60}; expected the reward, or None") from None


def _settle(reply: Reply, actions: list[JointAction], returns: dict[JointAction, float]) -> None:
    reply.metrics |= mean_metrics(action.metrics for action in actions)
    if known := [action for action in actions if action in returns]:
        reply.reward = fmean(action.reward or 0.0 for action in known)
        # Scaled to all its actions, or a reply would be punished for a partner's missing score.
        reply.credit = fmean(returns[action] for action in known) * len(actions)
