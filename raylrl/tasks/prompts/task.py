"""A reply earns the weighted sum of the reward functions that apply to it, and of the judge's score by a rubric."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from raylrl import (
    CommaList,
    Context,
    Keywords,
    Message,
    ModelFailure,
    Reply,
    Row,
    Rubric,
    SandboxFailure,
    Settings,
    Task,
    Unread,
    UsageError,
    as_label,
    as_text,
    with_tools,
)
from raylrl.tasks.prompts.answers import answer_in, demonstrations_in, pair_in
from raylrl.tasks.prompts.rewards import FROM_TRL, FROM_VERL, RewardFunction, Score, Written, is_verls
from raylrl.tasks.prompts.rows import COLUMNS, ground_truth, normalised, prompt_of

TOP_SCORE = 10
MODEL = "model:"  # Before the path of a reward model.


class PromptsSettings(Settings):
    reward: CommaList[str] = []
    """The reward functions, separated by commas. Each is ./file.py:function or module:function, with TRL's or verl's
    signature, or model:PATH for a reward model."""
    reward_weights: CommaList[float] = []
    """The weight of each entry of `reward`, in the same order. If empty, each has the weight 1."""
    reward_timeout_s: PositiveFloat = 60
    """How many seconds a reward function may take to score a group before its process is killed."""
    rubric: str | None = None
    """A description in plain words of a good reply. If set, models.judge scores each reply against it, and that score
    is added to the reward."""
    rubric_weight: float = 1.0
    """The weight of the judge's score for `rubric`, which lies between 0 and 1, in the reward."""
    tools: CommaList[str] = []
    """The functions that the policy may call, separated by commas. Each is ./file.py:function or module:function."""
    max_turns: PositiveInt = 8
    """The most turns that the policy may take in one trajectory with tools or an environment."""
    max_total_tokens: PositiveInt | None = None
    """The most tokens in one trajectory with tools or an environment, counting the policy's turns and the results that
    it gets. If unset, only the model's max_model_len limits them."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(f"reward_weights has {len(self.reward_weights)} weights for {len(self.reward)} functions")
        names = list(map(_name_of, self.reward)) + ["rubric"] * bool(self.rubric)
        if twice := next((it for it in names if names.count(it) > 1), None):
            raise ValueError(f"each reward is logged by its name, and two are named {twice}")
        if self.rubric and not self.has_model("judge"):
            raise ValueError("a rubric needs a judge. Set models.judge.url or models.judge.path")
        return self

    @classmethod
    def implied_models(cls, asked: dict[str, Any]) -> dict[str, str]:
        given = asked.get("reward") or []
        rewards = [str(it).strip() for it in (given if isinstance(given, list) else str(given).split(","))]
        return {_name_of(it): it.removeprefix(MODEL) for it in rewards if it.startswith(MODEL)}

    def named_functions(self) -> dict[str, str]:
        functions = (it for it in self.reward if not it.startswith(MODEL))
        return dict.fromkeys(functions, "reward") | dict.fromkeys(self.tools, "tools") | super().named_functions()


class Prompts(Task):
    settings_type = PromptsSettings
    settings: PromptsSettings

    def __init__(self) -> None:
        settings = self.settings
        self._rewards = [RewardFunction(self.functions[it]) for it in settings.reward if not it.startswith(MODEL)]
        self.scorers = tuple(_name_of(it) for it in settings.reward if it.startswith(MODEL))
        self._weights = dict(zip(map(_name_of, settings.reward), settings.reward_weights, strict=False))
        self._weights |= {"rubric": settings.rubric_weight} if settings.rubric else {}
        self._is_raw = settings.models["policy"].chat_template == "none"
        self._tools = [self.functions[it].load() for it in settings.tools]

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        prompt = prompt_of(row, self._offer, is_raw=self._is_raw)
        if self._tools:
            replies = await self.act(prompt, [], ctx.group_size, ctx)
        else:
            replies = await ctx.model("policy").sample(prompt, n=ctx.group_size)
        await self.score(row, replies, ctx)
        return replies

    async def act(self, prompt: list[Message], further: Sequence[Any], n: int, ctx: Context) -> list[Reply]:
        """With the `further` tools beside those of the settings."""
        turns, tokens = self.settings.max_turns, self.settings.max_total_tokens
        return await ctx.model("policy").act(
            prompt, [*self._tools, *further], n, max_turns=turns, max_total_tokens=tokens
        )

    async def score(self, row: Row, replies: list[Reply], ctx: Context, environments: Sequence[Any] = ()) -> None:
        """Adds each part to the replies' rewards."""
        work = {}
        for reward, keywords in zip(self._rewards, self.keywords, strict=True):
            if "environments" in keywords.named:
                work[reward.__name__] = self._in_this_process(reward, row, replies, environments, ctx)
            else:
                work[reward.__name__] = self._scores(reward, row, replies, ctx)
        work |= {name: _by_model(name, replies, ctx) for name in self.scorers}
        work |= {"rubric": self._grades(row, replies, ctx)} if self.settings.rubric else {}
        for name, scores in zip(work, await asyncio.gather(*work.values()), strict=True):
            for reply, score in zip(replies, scores, strict=True):
                reply.metrics |= score.metrics
                reply.info |= score.info
                if score.value is not None:
                    reply.metrics[f"reward/{name}"] = score.value
                    reply.reward = (reply.reward or 0.0) + self._weights.get(name, 1) * score.value
        for reply in (it for it in replies if it.dropped or it.failure in ("timeout", "too_long")):
            reply.reward = None  # The other parts alone would be another reward.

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
        written, timeout_s = list(map(_for_a_function, replies)), self.settings.reward_timeout_s
        return list(await ctx.call(replace(reward, steps=ctx.steps), row, written, timeout_s=timeout_s))

    async def _in_this_process(
        self, reward: RewardFunction, row: Row, replies: list[Reply], environments: Sequence[Any], ctx: Context
    ) -> list[Score]:
        """An environment may hold a connection, which cannot go to another process."""
        scoring = partial(reward, row, list(map(_for_a_function, replies)), environments=list(environments))
        return list(await ctx.in_thread(scoring, timeout_s=self.settings.reward_timeout_s))

    async def _grades(self, row: Row, replies: list[Reply], ctx: Context) -> list[Score]:
        rubric = Rubric(str(self.settings.rubric), {"score": (0, TOP_SCORE)})
        reference = next(
            (as_text(given) for given in (row.get("reference"), ground_truth(row)) if given is not None), None
        )
        await asyncio.gather(*(ctx.grade(it, rubric, reference=reference) for it in replies))
        scores = (it.metrics.pop("score", None) for it in replies)
        return [Score(None if it is None else it / TOP_SCORE) for it in scores]

    def notes(self) -> list[str]:
        settings = self.settings
        if not (settings.reward or settings.rubric or settings.distill.coef or settings.is_offline):
            raise UsageError('Give a reward: reward=./file.py:function, or rubric="what a good reply is like".')
        return []

    def unread_settings(self, command: str) -> list[Unread]:
        settings, unread = self.settings, []
        limits = ["max_turns", "max_total_tokens"]
        if settings.is_offline:
            return [Unread(["reward", "reward_weights", "reward_timeout_s", "rubric", "rubric_weight", *limits])]
        if not settings.rubric:
            refusal = "there is no rubric. Set rubric, or weigh with reward_weights."
            unread.append(Unread(["rubric_weight"], refusal, ["rubric"]))
        if not settings.tools and not hasattr(settings, "environment"):
            refusal = "with no tools, a reply is one turn. Set tools, or models.policy.sampling.max_tokens."
            unread.append(Unread(limits, refusal, ["tools"]))
        return unread

    def frozen_models(self) -> list[str]:
        return super().frozen_models() if self.settings.rubric else list(self.scorers)

    def validate(self, row: Row) -> Row:
        if row.get("input") and as_label(self.settings.data.columns.get("prompt")) == "instruction":
            raise ValueError("its input belongs to its instruction. Unset data.columns.prompt, and both are read")
        row = normalised(row)
        if any("ground_truth" in it.required and is_verls(it) for it in self.keywords) and ground_truth(row) is None:
            raise KeyError("reward_model.ground_truth")
        if self.settings.warmup.steps or self.settings.warmup.epochs:
            self.demonstrations(row)
        return row

    def check_rows(self, rows: Iterable[Row]) -> None:
        """A column that only some rows lack is None there, as in a table."""
        columns = {name: None for row in rows for name in row if name != "prompt"}
        for reward, keywords in zip(self._rewards, self.keywords, strict=True):
            known = (
                FROM_VERL
                if is_verls(keywords)
                else (*FROM_TRL, *columns, *["environments"] * hasattr(self.settings, "environment"))
            )
            if missing := [it for it in keywords.required if it not in known]:
                raise ValueError(f"the reward {reward.__name__} needs {missing[0]}, and can have: {', '.join(known)}")

    def validation_inputs(self) -> object:
        return super().validation_inputs(), self.keywords, self._offer

    @cached_property
    def keywords(self) -> list[Keywords]:
        return [it.keywords() for it in self._rewards]

    @cached_property
    def columns(self) -> Sequence[str]:  # type: ignore[override]
        return [*COLUMNS, *(name for it in self.keywords for name in it.named if name not in FROM_TRL)]

    @cached_property
    def _offer(self) -> list[Message]:
        return with_tools("any", self._tools)[:-1]

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        return {"policy": prompt_of(row, self._offer, is_raw=self._is_raw)}

    def asked_in(self, row: Row) -> object:
        return prompt_of(row, [])

    def demonstrations(self, row: Row) -> dict[str, list[list[Message]]]:
        """Under SFT, a whole conversation teaches each of its answers, and not only the last."""
        shown = demonstrations_in(row, self._offer, every_answer=self.settings.algo == "sft", is_raw=self._is_raw)
        return {"policy": shown} if shown else {}

    def preferred(self, row: Row) -> dict[str, list[tuple[list[Message], list[Message]]]]:
        pair = pair_in(row, self._offer, is_raw=self._is_raw)
        return {"policy": [pair]} if pair else {}

    def gold_answer(self, row: Row) -> str | None:
        with suppress(ValueError):  # Under RL, a `completion` of another form is only a column.
            if turns := answer_in(row, "completion"):
                return str(turns[-1]["content"])
        return super().gold_answer({"ground_truth": ground_truth(row)} | row)


def _name_of(reward: str) -> str:
    """Under which it is logged. A reward model has that name in `models` too."""
    if reward.startswith(MODEL):
        return re.sub(r"\W+", "_", reward.removeprefix(MODEL).rstrip("/").rpartition("/")[2]).strip("_").lower()
    return reward.rpartition(":")[2]


async def _by_model(name: str, replies: list[Reply], ctx: Context) -> list[Score]:
    dialogues = [
        [*(it for it in reply.turns[0].prompt if it["role"] != "prefill"), *_written(reply).messages]
        for reply in replies
    ]
    try:
        return list(map(Score, await ctx.scorer(name).score(dialogues) or []))
    except ModelFailure as error:
        if error.kind != "too_long":
            raise
    if len(replies) > 1:  # Each is tried alone, to find those at fault.
        return [it for (it,) in await asyncio.gather(*(_by_model(name, [it], ctx) for it in replies))]
    replies[0].failure = "too_long"
    return [Score()]


def _written(reply: Reply) -> Written:
    """As in TRL and verl, the text and the ids include the tools' results."""
    first = reply.turns[0]
    messages = [*reply.prompt[len(first.prompt) - bool(first.prefill) :], _said(reply.prefill + reply.text)]
    as_sampled = iter(it.prefill + it.text for it in reply.turns)
    turns = [it for it in messages if it["role"] != "prefill"]
    text = "\n".join(next(as_sampled) if it["role"] == "assistant" else it["content"] for it in turns)
    ids = reply.prompt_ids[len(first.prompt_ids) :] + reply.token_ids
    return Written(turns, text, ids, min(first.versions, default=0))


def _for_a_function(reply: Reply) -> Written:
    """As in TRL, a reward function gets a tool's list as a list, where the model has seen text."""
    written, messages = _written(reply), []
    for message in written.messages:
        shown = dict(message)
        if "returned" in shown:
            shown["content"] = shown.pop("returned")
        messages.append(shown)
    return replace(written, messages=messages)


def _said(text: str) -> Message:
    return {"role": "assistant", "content": text}
