"""Sampling from one model within an episode: messages go in, and replies come out with their exact tokens."""

import time
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from raylrl.config.models import START, Sampling
from raylrl.conversation.types import Message
from raylrl.errors import ContextOverflow, ModelFailure, PromptTooLong, UsageError
from raylrl.messages import as_turns, split_prefill, uses_tools
from raylrl.models.chat import Chat
from raylrl.models.cues import opens_reasoning
from raylrl.models.tool_calls import Parsed
from raylrl.records import ChatQuery, ChatResult, Reply, Request, VerdictFormat, without_reasoning
from raylrl.rollout.episode import EpisodeState
from raylrl.tasks.verdicts import complete_verdicts

if TYPE_CHECKING:  # A rollout worker must not import torch.
    from raylrl.actors.engine import Engine
    from raylrl.actors.remote.model import RemoteModel


class Sampler:
    """`raylrl.tasks.api.Model` documents the public methods. An alias uses its target, with its own settings."""

    def __init__(self, name: str, episode: EpisodeState) -> None:
        self.name, self.episode = name, episode
        self._target = episode.settings.target_of(name)
        self._is_remote = bool(episode.settings.models[self._target].url)
        self._is_policy = name in episode.job.task.policies

    @property
    def chat(self) -> Chat:
        return self.episode.job.chat(self._target)

    async def sample(
        self, messages: Sequence[Message] | str, n: int = 1, *, pattern: str | None = None, **sampling: Any
    ) -> list[Reply]:
        if pattern and self._is_policy and not self.episode.is_eval:
            raise ValueError("a trained model cannot be held to a pattern: the learner would not apply the same mask")
        prompt = self.as_given(messages)
        query = ChatQuery(prompt, n, self.sampling(sampling), pattern)
        return self.episode.add_group(await self._replies(query, self._encoded(prompt)))

    async def continue_from(
        self, reply: Reply, messages: Sequence[Message] | str, n: int = 1, **sampling: Any
    ) -> list[Reply]:
        turns = as_turns(messages)
        query = ChatQuery(dialogue_after(reply, turns), n, self.sampling(sampling))
        return self.episode.add_group(await self._replies(query, self.ids_after(reply, turns), parent=reply.id))

    async def extend(self, reply: Reply, messages: Sequence[Message] | str, **sampling: Any) -> Reply:
        turns = as_turns(messages)
        try:
            prompt, ids = dialogue_after(reply, turns), self.ids_after(reply, turns)
            return self.episode.add_turn(
                reply, await self.one_turn(prompt, ids, self.sampling(sampling), salt=reply.id)
            )
        except PromptTooLong as error:
            if not self._is_policy:
                raise
            # A second overflow always raises, or a task that extends in a loop might never end.
            if not self.episode.truncates_on_overflow or reply.ending == "context":
                raise ContextOverflow(str(error)) from None
            reply.ending = "context"
            return reply

    async def respond_to(self, reply: Reply, instructions: str, **sampling: Any) -> str:
        flipped = {"user": "assistant", "assistant": "user"}
        seen = (it for it in dialogue_after(reply, []) if it["role"] in flipped and "tool_calls" not in it)
        turns = [{"role": flipped[it["role"]], "content": it["content"]} for it in seen]
        turns[-1]["content"] = reply.answer
        for turn in (it for it in turns if it["role"] == "user"):
            turn["content"] = without_reasoning(turn["content"]).strip()
        # Many templates refuse a conversation that the assistant opens.
        opening = [{"role": "user", "content": "Hello."}] * (turns[0]["role"] == "assistant")
        (said,) = await self.sample([{"role": "system", "content": instructions}, *opening, *turns], **sampling)
        return said.answer.strip()

    async def logprobs(self, reply: Reply) -> list[float]:
        self.episode.job.check_reads_tokens_of(self.name, reply.model)
        found: list[float] = []
        ids, logprobs = list[int](), list[float]()
        for turn in reversed(reply.turns):  # One pass over the last turn serves all that lead up to it.
            prompt = turn.prompt_ids or self.episode.job.chat(reply.model).encode_prompt(turn.prompt)
            if ids[: len(prompt) + len(turn.token_ids)] != prompt + turn.token_ids:
                self.chat.check_fits(len(ids := prompt + turn.token_ids), 1, self.name)
                engine: Engine = self.episode.service(self._target, load=len(ids), is_sticky=True)
                logprobs = await engine.read(ids)
            found[:0] = logprobs[len(prompt) - 1 :][: len(turn.token_ids)]
        return found

    def as_given(self, messages: Sequence[Message] | str) -> list[Message]:
        """A policy, and its frozen start, get the run's system prompt."""
        job = self.episode.job
        return (
            job.prompt(as_turns(messages)) if self.name.removesuffix(START) in job.task.policies else as_turns(messages)
        )

    async def one_turn(
        self,
        prompt: list[Message],
        ids: list[int],
        sampling: Sampling,
        max_tokens: int | None = None,
        salt: str = "",
        stop: Sequence[str] = (),
    ) -> Reply:
        """A reply in no group yet. `salt` names its trajectory, so that its seed does not depend on which is first."""
        (reply,) = await self._replies(ChatQuery(prompt, 1, sampling.capped(max_tokens), stop=stop), ids, salt=salt)
        reply.sampling = sampling  # The loss and the overlong penalty go by the run's limit, not by what was left.
        return reply

    async def verdicts(
        self,
        prompt: list[Message],
        n: int = 1,
        *,
        key: str,
        verdict_format: VerdictFormat | None = None,
        pattern: str | None = None,
    ) -> ChatResult:
        """A judge's answers, which are text and are never trained on, even if the judge is the policy."""
        sampling, ids = self.sampling({}), self._encoded(prompt)
        query = ChatQuery(
            prompt,
            n,
            sampling,
            verdict_format.pattern(sampling.max_tokens) if verdict_format else pattern,
            verdict_format,
            key,
        )
        generate = partial(complete_verdicts, ask=lambda it: self._generate(it, ids))
        work = self._ask_remote(query) if self._is_remote else self.episode.verdicts.answer(self.name, query, generate)
        return await self._with_usage(work, n)

    def sampling(self, changes: dict[str, Any]) -> Sampling:
        """The model's sampling settings, with those of an evaluation over them, and `changes` over those."""
        job = self.episode.job
        is_evaluated = self.episode.is_eval and self.name.removesuffix(START) in job.task.policies
        for_eval = job.settings.eval.sampling.given() if is_evaluated else {}
        return job.settings.models[self.name].sampling.changed(for_eval | changes)

    def ids_after(self, reply: Reply, turns: list[Message]) -> list[int]:
        """The prompt of the next turn: the reply's own prompt and tokens, and then `turns`."""
        if reply.model != self._target:
            raise ValueError(f"{self.name} cannot continue from the tokens of {reply.model}")
        if self._is_remote:
            return []
        added = self.chat.encode_next_turn(self._with_own_variables(reply.prompt), reply.token_ids, turns)
        return (reply.prompt_ids or self._encoded(reply.prompt)) + reply.token_ids + added

    def read_calls(self, reply: Reply) -> Parsed:
        if not (tools := reply.prompt[0].get("tools")):
            return Parsed(reply.text)
        return self.chat.read_calls(reply.token_ids, tools, reply.prefill)

    def require_hosted(self, method: str) -> None:
        if self._is_remote:
            raise UsageError(f"`{method}` needs a model that raylrl hosts, and {self.name} has a url")

    def _encoded(self, prompt: list[Message]) -> list[int]:
        return [] if self._is_remote else self.chat.encode_prompt(self._with_own_variables(prompt))

    def _with_own_variables(self, prompt: list[Message]) -> list[Message]:
        """An alias has its target's template. Its own variables lie over the target's, and under a prompt's."""
        own = self.episode.settings.models[self.name].chat_template_kwargs
        if self.name == self._target or not own:
            return prompt
        first, *rest = prompt
        return [first | {"chat_template_kwargs": own | first.get("chat_template_kwargs", {})}, *rest]

    async def _replies(
        self, query: ChatQuery, ids: list[int], *, parent: str | None = None, salt: str = ""
    ) -> list[Reply]:
        if query.n < 1:
            raise ValueError(f"n must be at least 1, not {query.n}")
        if uses_tools(query.messages):
            self.require_hosted("tools")
        if self._is_remote:  # OpenAI's API has no prefill.
            query = replace(query, messages=split_prefill(query.messages)[0])
        prefill = split_prefill(query.messages)[1]
        may_reason = query.pattern is None or "</think>" in query.pattern  # A pattern leaves no other way to end it.
        starts_in_reasoning = may_reason and not self._is_remote and opens_reasoning(self.chat, ids, prefill)
        work = self._ask_remote(query) if self._is_remote else self._generate(query, ids, salt)
        return [
            Reply(
                model=self._target,
                text=it.text or "",
                finish_reason=it.finish_reason,
                parent=parent,
                prompt=query.messages,
                prompt_ids=ids,
                tokens=it.tokens.copy(),
                sampling=query.sampling,
                starts_in_reasoning=starts_in_reasoning,
            )
            for it in (await self._with_usage(work, query.n)).completions
        ]

    async def _generate(self, query: ChatQuery, ids: list[int], salt: str = "") -> ChatResult:
        """One RPC to an engine. An episode's calls all go to one, which has the start of their prompts cached."""
        episode, n, sampling = self.episode, query.n, query.sampling
        self.chat.check_fits(len(ids), sampling.max_tokens, self.name)
        load, started = len(ids) + n * sampling.max_tokens, time.time()
        engine: Engine = episode.service(self._target, load=load, slots=n, is_sticky=True)
        sampled = await engine.generate(
            Request(ids, n, sampling, episode.next_seed(self.name + salt, ids), query.pattern, query.stop)
        )
        tokens, cached = sum(len(it.token_ids) for it in sampled), sum(it.cached_tokens for it in sampled)
        episode.cached_tokens[self._target] += cached
        episode.prefill_tokens[self._target] += n * len(ids) - cached
        if self._target.removesuffix(START) not in episode.job.task.policies:
            episode.pools.count_judge_tokens(len(ids) + tokens)
        completions = [replace(it, text=_before_stop(self.chat.decode(it.token_ids), query.stop)) for it in sampled]
        return ChatResult(completions, len(ids), tokens, time.time() - started)

    async def _ask_remote(self, query: ChatQuery) -> ChatResult:
        model: RemoteModel = self.episode.service(self._target)
        return await model.answer(query)

    async def _with_usage(self, work: Awaitable[ChatResult], n: int) -> ChatResult:
        """Adds a frozen model's call to the episode's usage, whether it answers or fails."""
        if self._is_policy:
            return await work
        usage = self.episode.usage[self.name]
        try:
            result = await work
        except ModelFailure as error:
            usage.calls += n
            usage.failures[error.kind] += n
            raise
        usage.add(result)
        return result


def _before_stop(text: str, stop: Sequence[str]) -> str:
    """A stop string's tokens are trained on, as they ended the reply, but it is no part of the text."""
    return text[: min((text.index(it) for it in stop if it in text), default=None)]


def dialogue_after(reply: Reply, turns: list[Message]) -> list[Message]:
    return [*split_prefill(reply.prompt)[0], {"role": "assistant", "content": reply.prefill + reply.text}, *turns]
