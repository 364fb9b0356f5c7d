"""A policy acts in a user's environment: by `step`, as in Gymnasium and OpenEnv, or by its methods, as in TRL."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from raylrl import Context, Keywords, Message, Reply, Row, UsageError
from raylrl.tasks.prompts.rows import CONVERSATIONS, normalised, prompt_of
from raylrl.tasks.prompts.steps import EXPECTED, ListTools, Outcome, action_of, offers_mcp_tools, outcome_of
from raylrl.tasks.prompts.task import Prompts, PromptsSettings

NO_TOOLS = ("reset", "close", "get_reward")
REFUSED_ACTION = "(code: VALIDATION_ERROR)"  # How an OpenEnv client ends its error for an action that is not valid.
HOW_TO_CALL = 'To call a tool, answer with {"tool_name": NAME, "arguments": {...}}.'


class EnvironmentSettings(PromptsSettings):
    environment: str | None = None
    """The environment to train in, as ./file.py:Class or package.module:Class. A function that returns an environment
    works too. This setting is required."""

    def named_functions(self) -> dict[str, str]:
        return super().named_functions() | ({self.environment: "environment"} if self.environment else {})


class Environment(Prompts):
    settings_type = EnvironmentSettings
    settings: EnvironmentSettings

    @classmethod
    def defaults(cls, profile: str) -> dict[str, Any]:
        return {"data": {"train": "seeds:10000"}}

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        """Each reply has an environment of its own, and all of a group begin from one seed."""
        start = {"seed": ctx.random.getrandbits(31)} | row
        all_played = asyncio.Barrier(ctx.group_size)
        all_scored = asyncio.Event()
        environments: dict[int, Any] = {}
        played: dict[int, Reply] = {}

        async def host(place: int) -> None:
            """One task opens and closes an environment, as the sessions of anyio and MCP demand."""
            environment = await ctx.in_thread(self.functions[str(self.settings.environment)].load(), keeps_thread=True)
            try:
                environments[place] = environment
                played[place] = await self._play(environment, start, ctx)
                await all_played.wait()
                if place == 0:
                    await self._score_group(row, _in_order(played), _in_order(environments), ctx)
                    all_scored.set()
                await all_scored.wait()
            finally:
                if hasattr(environment, "close"):
                    await _call(environment, environment.close, ctx)

        async with asyncio.TaskGroup() as hosts:
            for place in range(ctx.group_size):
                hosts.create_task(host(place))
        return _in_order(played)

    async def _score_group(self, row: Row, replies: list[Reply], environments: Sequence[Any], ctx: Context) -> None:
        for reply in replies:
            reply.group = replies[0].group
        await self.score({"prompt": replies[0].turns[0].prompt} | row, replies, ctx, environments)

    async def _play(self, environment: Any, row: Row, ctx: Context) -> Reply:
        reset = partial(environment.reset, **Keywords.of(environment.reset).taken_from(row))
        opening = outcome_of(await _call(environment, reset, ctx), is_step=False).text
        if offers_mcp_tools(environment):
            listed = outcome_of(
                await _call(environment, partial(environment.step, ListTools()), ctx), is_step=True
            ).text
            opening += f"\n\nYou have these tools: {listed}\n{HOW_TO_CALL}"
        *turns, last = prompt_of(row, []) if "prompt" in row else [{"role": "user", "content": ""}]
        prompt = [*turns, last | {"content": last["content"] + opening}]
        if not prompt[-1]["content"].strip():
            raise UsageError("The environment's reset returned no text, and the row has no prompt")
        reward_reads_it = any("environments" in keywords.named for keywords in self.keywords)
        is_scored_whole = hasattr(environment, "get_reward") or reward_reads_it
        is_openenv_client = hasattr(environment, "_step_payload")  # Its other methods are no tools.
        if hasattr(environment, "step") and (is_openenv_client or not is_scored_whole):
            reply = await self._by_steps(environment, prompt, ctx)
        else:
            methods = inspect.getmembers(environment, inspect.ismethod)
            tools = [method for name, method in methods if name not in NO_TOOLS and not name.startswith("_")]
            (reply,) = await self.act(prompt, tools, 1, ctx)
        if hasattr(environment, "get_reward"):
            reply.reward = reply.metrics["reward/environment"] = await ctx.in_thread(environment.get_reward)
        return reply

    async def _by_steps(self, environment: Any, prompt: list[Message], ctx: Context) -> Reply:
        settings, policy = self.settings, ctx.model("policy")
        if settings.tools:
            raise UsageError("An environment with `step` takes each reply as an action, so leave out `tools`")
        outcomes: list[Outcome] = []
        (reply,) = await policy.sample(prompt, max_total_tokens=settings.max_total_tokens)
        while not reply.ending:
            outcome = await _step(environment, reply.answer.strip(), ctx)
            outcomes.append(outcome)
            if outcome.is_done:
                reply.ending = "answered"
            elif len(reply.turns) >= settings.max_turns:
                reply.ending = "turns"
            else:
                seen = outcome.text.strip() or "(nothing)"
                reply = await policy.extend(reply, seen, cut_to_fit=True, max_total_tokens=settings.max_total_tokens)
        has_other_reward = settings.reward or settings.rubric or settings.distill.coef
        if not has_other_reward and all(outcome.is_bare for outcome in outcomes):
            raise UsageError(
                f"The environment's step returned no reward, but only {outcomes[0].text!r:.80}; {EXPECTED}"
            )
        reply.reward = reply.metrics["reward/environment"] = sum(float(outcome.reward or 0) for outcome in outcomes)
        reply.metrics["turns"] = len(reply.turns)
        return reply

    def notes(self) -> list[str]:
        if not self.settings.environment:
            raise UsageError("Name a class with reset and step: environment=./file.py:Class.")
        self.functions[self.settings.environment].load()
        return []

    def validate(self, row: Row) -> Row:
        return normalised(row) if row.keys() & {"prompt", "messages"} else row

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        return {}  # Only `reset` knows them.

    def asked_in(self, row: Row) -> object:
        """Seed 3 of one environment is not seed 3 of another."""
        prompt = prompt_of(row, []) if "prompt" in row else None
        if self._reset_keywords and not self._reset_keywords.takes_any:
            names = {"seed", *self._reset_keywords.named}
        else:
            names = row.keys() - {"id", "session_id", "completion", *CONVERSATIONS}
        start = {name: row.get(name) for name in names - {"prompt"}}
        # The folder is left out, as files may move between a run's starts.
        return {"environment": Path(str(self.settings.environment)).name, "prompt": prompt, "start": start}

    def validation_inputs(self) -> object:
        return super().validation_inputs(), self._reset_keywords

    @cached_property
    def _reset_keywords(self) -> Keywords | None:
        """None if a function makes the environment, as only calling that would tell."""
        make = self.functions[self.settings.environment].load() if self.settings.environment else None
        reset = getattr(make, "reset", None)
        return Keywords.of(reset) if reset else None


async def _call(environment: Any, method: Callable[[], Any], ctx: Context) -> Any:
    """An OpenEnv client that has been awaited is tied to this event loop. From a thread, it would connect anew."""
    if getattr(environment, "_execution_mode", None) == "async":
        return await method()
    return await ctx.in_thread(method)


async def _step(environment: Any, text: str, ctx: Context) -> Outcome:
    """A text that is no action costs a turn, and the policy is told why."""
    try:
        action = action_of(environment, text)
    except ValueError as error:
        return Outcome(f"Error: that is no valid action. {error}")
    try:
        result = await _call(environment, partial(environment.step, action), ctx)
    except RuntimeError as error:
        if not str(error).endswith(REFUSED_ACTION):
            raise
        return Outcome(f"Error: that is no valid action. {error}")
    return outcome_of(result, is_step=True)


def _in_order(by_place: dict[int, Any]) -> list[Any]:
    return [by_place[place] for place in sorted(by_place)]
