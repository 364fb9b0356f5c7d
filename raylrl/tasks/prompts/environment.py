"""A policy acts in a user's environment: by `step`, as in Gymnasium and OpenEnv, or by its methods, as in TRL."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import asdict, is_dataclass
from typing import Any, NamedTuple, get_type_hints

from pydantic import BaseModel, TypeAdapter

from raylrl import Context, Keywords, Message, Reply, Row, UsageError, read_json, without_reasoning
from raylrl.tasks.prompts.rows import normalised, prompt_of
from raylrl.tasks.prompts.task import Prompts, PromptsSettings

NO_TOOLS = ("reset", "close", "get_reward")
NOT_SHOWN = ("reward", "done", "metadata")  # An OpenEnv observation has these beside what the policy may see.


class EnvironmentSettings(PromptsSettings):
    environment: str | None = None
    """Required: ./file.py:Class or package.module:Class. A function that makes one serves too."""

    def named_functions(self) -> dict[str, str]:
        return super().named_functions() | ({self.environment: "environment"} if self.environment else {})


class Outcome(NamedTuple):
    text: str
    reward: float | None = None
    is_done: bool = False


class Environment(Prompts):
    settings_type = EnvironmentSettings
    settings: EnvironmentSettings

    @classmethod
    def defaults(cls, profile: str) -> dict[str, Any]:
        return {"data": {"train": "seeds:10000"}}

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        """Each reply has an environment of its own, and all of a group begin from one seed."""
        make, given = self.functions[str(self.settings.environment)].load(), {"seed": ctx.random.getrandbits(31)} | row
        async with AsyncExitStack() as stack:
            environments = []
            for _ in range(ctx.group_size):
                environments.append(environment := await _called(make))
                if hasattr(environment, "close"):
                    stack.push_async_callback(_called, environment.close)
            replies = list(await asyncio.gather(*(self._play(it, given, ctx) for it in environments)))
            for reply in replies:
                reply.group = replies[0].group
            await self.score({"prompt": replies[0].turns[0].prompt} | row, replies, ctx, environments)
        return replies

    async def _play(self, environment: Any, row: Row, ctx: Context) -> Reply:
        opening = _outcome(await _called(environment.reset, **Keywords.of(environment.reset).taken_from(row))).text
        *turns, last = prompt_of(row, []) if "prompt" in row else [{"role": "user", "content": ""}]
        prompt = [*turns, last | {"content": last["content"] + opening}]
        if not prompt[-1]["content"].strip():
            raise UsageError("The environment's reset returned no text, and the row has no prompt")
        is_scored_whole = hasattr(environment, "get_reward") or any("environments" in it.named for it in self.keywords)
        if hasattr(environment, "step") and not is_scored_whole:
            return await self._by_steps(environment, prompt, ctx)
        methods = inspect.getmembers(environment, inspect.ismethod)
        tools = [it for name, it in methods if name not in NO_TOOLS and not name.startswith("_")]
        (reply,) = await self.act(prompt, tools, 1, ctx)
        if hasattr(environment, "get_reward"):
            reply.reward = reply.metrics["reward/environment"] = await _called(environment.get_reward)
        return reply

    async def _by_steps(self, environment: Any, prompt: list[Message], ctx: Context) -> Reply:
        policy, rewards = ctx.model("policy"), list[float]()
        (reply,) = await policy.sample(prompt)
        while not reply.ending:
            try:
                action = _action(environment, without_reasoning(reply.text).strip())
            except ValueError as error:
                outcome = Outcome(f"Error: that is no valid action. {error}")
            else:
                outcome = _outcome(await _called(environment.step, action))
            rewards.append(float(outcome.reward or 0))
            if outcome.is_done or len(reply.turns) >= self.settings.max_turns:
                reply.ending = "answered" if outcome.is_done else "turns"
            else:
                reply = await policy.extend(reply, outcome.text.strip() or "(nothing)")
        reply.reward = reply.metrics["reward/environment"] = sum(rewards)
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

    def conversation_id(self, row: Row) -> str:
        return repr(row.get("session_id", row))


async def _called(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """A plain one runs in a thread, so that an environment that waits holds up no other."""
    result = await asyncio.to_thread(function, *arguments, **options)
    return await result if inspect.isawaitable(result) else result


def _outcome(result: Any) -> Outcome:
    """From what `reset` or `step` returned."""
    match result:
        case tuple([observation, reward, terminated, truncated, _]):
            return Outcome(_text(observation), reward, terminated or truncated)
        case tuple([observation, reward, done, *_]):
            return Outcome(_text(observation), reward, done)
        case tuple([observation, dict()]):
            return Outcome(_text(observation))
        case tuple():
            raise UsageError(f"The environment returned {result!r:.80}; expected (observation, reward, done)")
    observation = getattr(result, "observation", result)
    return Outcome(_text(observation), getattr(result, "reward", None), getattr(result, "done", False))


def _text(observation: Any) -> str:
    if isinstance(observation, BaseModel) or (is_dataclass(observation) and not isinstance(observation, type)):
        fields = observation.model_dump() if isinstance(observation, BaseModel) else asdict(observation)
        shown = {name: it for name, it in fields.items() if name not in NOT_SHOWN}
        observation = next(iter(shown.values())) if len(shown) == 1 else shown
    if isinstance(observation, dict):
        return json.dumps(observation, ensure_ascii=False, default=str)
    return "" if observation is None else str(observation)


def _action(environment: Any, text: str) -> Any:
    """In the type that `step` asks for. Raises ValueError, for the policy to read, if the text gives none."""
    kind = get_type_hints(environment.step).get(next(iter(Keywords.of(environment.step).named), ""), str)
    if kind is int or hasattr(getattr(environment, "action_space", None), "n"):
        numbers = re.findall(r"-?\d{1,18}", text)
        if not numbers or (hasattr(environment, "action_space") and int(numbers[-1]) not in environment.action_space):
            raise ValueError("Answer with an action's number.")
        return int(numbers[-1])
    if not (is_dataclass(kind) or (isinstance(kind, type) and issubclass(kind, BaseModel))):
        return text
    adapter: TypeAdapter[Any] = TypeAdapter(kind)
    required = adapter.json_schema().get("required", [])
    given = read_json(text)
    is_whole = isinstance(given, dict) and given.keys() >= set(required)
    return adapter.validate_python({required[0]: text} if len(required) == 1 and not is_whole else given)
