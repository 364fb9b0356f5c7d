"""A reply earns the weighted sum of the reward functions that apply to it, and of the judge's score by a rubric."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from raylrl import (
    CommaList,
    Context,
    Keywords,
    Message,
    Reply,
    Row,
    Rubric,
    SandboxFailure,
    Settings,
    Task,
    UsageError,
    as_messages,
    with_tools,
)
from raylrl.tasks.prompts.rewards import FROM_TRL, FROM_VERL, RewardFunction, Score, Written, is_verls
from raylrl.tasks.prompts.rows import COLUMNS, ground_truth, normalised, prompt_of

TOP_SCORE = 10


class PromptsSettings(Settings):
    reward: CommaList[str] = []
    """./file.py:function or package.module:function, with TRL's or verl's signature. Commas part several."""
    reward_weights: CommaList[float] = []
    """One for each function. Unset: 1 for each."""
    reward_timeout_s: PositiveFloat = 60
    """For a group. The function's process is then killed."""
    rubric: str | None = None
    """What a good reply is like, in plain words, for the judge to score."""
    rubric_weight: float = 1.0
    """The weight of the judge's score, which is from 0 to 1."""
    tools: CommaList[str] = []
    """Functions that the policy may call, named as in reward."""
    max_turns: PositiveInt = 8
    """With tools: the most turns in a trajectory."""
    max_total_tokens: PositiveInt | None = None
    """With tools: the most tokens in its turns and results together."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(f"reward_weights has {len(self.reward_weights)} weights for {len(self.reward)} functions")
        names = [it.rpartition(":")[2] for it in self.reward] + ["rubric"] * bool(self.rubric)
        if twice := next((it for it in names if names.count(it) > 1), None):
            raise ValueError(f"each reward is logged by its name, and two are named {twice}")
        if self.rubric and not self.has_model("judge"):
            raise ValueError("a rubric needs a judge. Set models.judge.url or models.judge.path")
        return self

    def named_functions(self) -> dict[str, str]:
        return dict.fromkeys(self.reward, "reward") | dict.fromkeys(self.tools, "tools") | super().named_functions()


class Prompts(Task):
    settings_type = PromptsSettings
    settings: PromptsSettings

    def __init__(self) -> None:
        settings = self.settings
        self._rewards = [RewardFunction(self.functions[it]) for it in settings.reward]
        self._weights = settings.reward_weights or [1.0] * len(self._rewards)
        self._tools = [self.functions[it].load() for it in settings.tools]

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        settings, policy, prompt = self.settings, ctx.model("policy"), prompt_of(row, self._offer)
        if self._tools:
            budget = {"max_turns": settings.max_turns, "max_total_tokens": settings.max_total_tokens}
            replies = await policy.act(prompt, self._tools, n=ctx.group_size, **budget)  # type: ignore[arg-type]
        else:
            replies = await policy.sample(prompt, n=ctx.group_size)
        work = [self._scores(it, row, replies, ctx) for it in self._rewards]
        work += [self._grades(row, replies, ctx)] if settings.rubric else []
        names, weights = [it.__name__ for it in self._rewards] + ["rubric"], [*self._weights, settings.rubric_weight]
        for name, weight, scores in zip(names, weights, await asyncio.gather(*work), strict=False):
            for reply, score in zip(replies, scores, strict=True):
                reply.metrics |= score.metrics
                reply.info |= score.info
                if score.value is not None:
                    reply.metrics[f"reward/{name}"] = score.value
                    reply.reward = (reply.reward or 0.0) + weight * score.value
        for reply in (
            it for it in replies if it.dropped or it.failure == "timeout"
        ):  # The other parts alone would be another reward.
            reply.reward = None
        return replies

    async def _scores(self, reward: RewardFunction, row: Row, replies: list[Reply], ctx: Context) -> list[Score]:
        """If the call must be killed, each reply gets one of its own, to find those at fault."""
        try:
            return await self._call(reward, row, replies, ctx)
        except SandboxFailure as error:
            if len(replies) == 1:
                ctx.count("rewards/expired")
                replies[0].failure, replies[0].info["failure"] = "timeout", str(error)
                return [Score()]
        alone = [it for (it,) in await asyncio.gather(*(self._scores(reward, row, [it], ctx) for it in replies))]
        scores, others = dict(zip(replies, alone, strict=True)), [it for it in replies if not it.failure]
        if len(others) > 1 and not is_verls(reward.keywords()):  # TRL's kind may compare the replies that it is given.
            try:
                scores |= zip(others, await self._call(reward, row, others, ctx), strict=True)
            except SandboxFailure as error:  # It is too slow for a group, which is no reply's fault.
                ctx.count("rewards/expired")
                for reply in others:
                    reply.dropped = str(error)
        return list(scores.values())

    async def _call(self, reward: RewardFunction, row: Row, replies: list[Reply], ctx: Context) -> list[Score]:
        written, timeout_s = list(map(_written, replies)), self.settings.reward_timeout_s
        return list(await ctx.call(replace(reward, steps=ctx.steps), row, written, timeout_s=timeout_s))

    async def _grades(self, row: Row, replies: list[Reply], ctx: Context) -> list[Score]:
        rubric = Rubric(str(self.settings.rubric), {"score": (0, TOP_SCORE)})
        reference = next((str(it) for it in (row.get("reference"), ground_truth(row)) if it is not None), None)
        await asyncio.gather(*(ctx.grade(it, rubric, reference=reference) for it in replies))
        scores = (it.metrics.pop("score", None) for it in replies)
        return [Score(None if it is None else it / TOP_SCORE) for it in scores]

    def notes(self) -> list[str]:
        if not (self._rewards or self.settings.rubric):
            raise UsageError('Give a reward: reward=./file.py:function, or rubric="what a good reply is like".')
        return []

    def frozen_models(self) -> list[str]:
        return super().frozen_models() if self.settings.rubric else []

    def validate(self, row: Row) -> Row:
        row = normalised(row)
        if any("ground_truth" in it.required and is_verls(it) for it in self._keywords) and ground_truth(row) is None:
            raise KeyError("reward_model.ground_truth")
        if self.settings.warmup.steps or self.settings.warmup.epochs:
            self.demonstrations(row)
        return row

    def check_rows(self, rows: Iterable[Row]) -> None:
        """A column that only some rows lack is None there, as in a table."""
        columns = {name: None for row in rows for name in row if name != "prompt"}
        for reward, keywords in zip(self._rewards, self._keywords, strict=True):
            known = FROM_VERL if is_verls(keywords) else (*FROM_TRL, *columns)
            if missing := [it for it in keywords.required if it not in known]:
                raise ValueError(f"the reward {reward.__name__} needs {missing[0]}, and can have: {', '.join(known)}")

    @cached_property
    def _keywords(self) -> list[Keywords]:
        return [it.keywords() for it in self._rewards]

    @cached_property
    def columns(self) -> Sequence[str]:  # type: ignore[override]
        return [*COLUMNS, *(name for it in self._keywords for name in it.named if name not in FROM_TRL)]

    @cached_property
    def _offer(self) -> list[Message]:
        return with_tools("any", self._tools)[:-1]

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        return {"policy": prompt_of(row, self._offer)}

    def conversation_id(self, row: Row) -> str:
        return repr(row["prompt"]) if row.get("session_id") is None else super().conversation_id(row)

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        if not (completion := row.get("completion")):
            return {}
        turns = as_messages(completion, reasoning=True) if isinstance(completion, list) else [_said(str(completion))]
        whole = self.first_prompts(row)["policy"] + turns
        ends = (end for end in range(len(whole) - len(turns), len(whole)) if whole[end]["role"] == "assistant")
        return {"policy": [whole[: end + 1] for end in ends]}


def _written(reply: Reply) -> Written:
    """As in TRL and verl, the text and the ids include the tools' results."""
    first = reply.turns[0]
    messages = [*reply.prompt[len(first.prompt) - bool(first.prefill) :], _said(reply.prefill + reply.text)]
    as_sampled = iter(it.prefill + it.text for it in reply.turns)
    turns = [it for it in messages if it["role"] != "prefill"]
    text = "\n".join(next(as_sampled) if it["role"] == "assistant" else it["content"] for it in turns)
    ids = reply.prompt_ids[len(first.prompt_ids) :] + reply.token_ids
    return Written(turns, text, ids, min(first.versions, default=0))


def _said(text: str) -> Message:
    return {"role": "assistant", "content": text}
