"""A model as a task's code sees it: by name, with tokens in and tokens out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raylrl.agents.acting import Budget, act_from
from raylrl.agents.endpoint import OpenEndpoint
from raylrl.agents.tools import Toolbox
from raylrl.config.models import START, Sampling
from raylrl.errors import ContextOverflow, ModelFailure, PromptTooLong, UsageError
from raylrl.judging.constrained import whole_verdicts
from raylrl.judging.form import Form
from raylrl.messages import Message, as_turns, split_prefill, uses_tools
from raylrl.models.tool_calls import Parsed
from raylrl.records import Answers, Completion, Question, Reply, Request
from raylrl.waiting import all_of

if TYPE_CHECKING:
    from raylrl.rollout.context import EpisodeContext


class NamedModel:
    """An alias samples from its target, with its own sampling settings."""

    def __init__(self, name: str, ctx: "EpisodeContext") -> None:
        self.name, self._ctx = name, ctx
        self._target = ctx.settings.target_of(name)
        self._is_remote = bool(ctx.settings.models[self._target].url)
        self._is_policy = name in ctx.job.task.policies

    async def sample(
        self, messages: Sequence[Message] | str, n: int = 1, *, pattern: str | None = None, **sampling: Any
    ) -> list[Reply]:
        if pattern and self._is_policy and not self._ctx.is_eval:
            raise ValueError("a trained model cannot be held to a pattern: the learner would not apply the same mask")
        question = Question(as_turns(messages), n, self.sampling(sampling), pattern)
        return await self._replies(question, self._encoded(question.messages), parent=None)

    async def continue_from(
        self, reply: Reply, messages: Sequence[Message] | str, n: int = 1, **sampling: Any
    ) -> list[Reply]:
        turns = as_turns(messages)
        question = Question(dialogue_after(reply, turns), n, self.sampling(sampling))
        return await self._replies(question, self.ids_after(reply, turns), reply.id)

    async def extend(self, reply: Reply, messages: Sequence[Message] | str, **sampling: Any) -> Reply:
        turns = as_turns(messages)
        try:
            prompt, ids = dialogue_after(reply, turns), self.ids_after(reply, turns)
            return self._ctx.join(reply, await self.one_turn(prompt, ids, self.sampling(sampling), salt=reply.id))
        except PromptTooLong as error:
            if not self._is_policy:
                raise
            if not self.ends_overflows or reply.ending == "context":  # The second time, or a loop might never end.
                raise ContextOverflow(str(error)) from None
            reply.ending = "context"
            return reply

    @property
    def ends_overflows(self) -> bool:
        return self._ctx.ends_overflows

    async def act(
        self,
        messages: Sequence[Message] | str,
        tools: Sequence[Callable[..., Any]],
        n: int = 1,
        *,
        max_turns: int = 8,
        max_total_tokens: int | None = None,
        tool_timeout_s: float = 120,
        **sampling: Any,
    ) -> list[Reply]:
        self._require_hosted("act")
        if min(max_turns, 1 if max_total_tokens is None else max_total_tokens) < 1:
            raise ValueError("max_turns and max_total_tokens must be at least 1")
        toolbox, budget = Toolbox(tools), Budget(max_turns, max_total_tokens, tool_timeout_s)
        each_turn = self.sampling(sampling)
        replies = await self.sample(
            toolbox.offered_in(messages), n, **_at_most(each_turn, max_total_tokens).model_dump()
        )
        for reply in replies:
            reply.sampling = each_turn
        return await all_of(act_from(it, self, toolbox, budget) for it in replies)

    def endpoint(self) -> OpenEndpoint:
        self._require_hosted("endpoint")
        trajectory_id = f"{self._ctx.episode_id}/{self._ctx.next_group()}"
        return OpenEndpoint(self, self._ctx.job.chat(self._target), trajectory_id, is_eval=self._ctx.is_eval)

    def read_calls(self, reply: Reply) -> Parsed:
        if not (tools := reply.prompt[0].get("tools")):
            return Parsed(reply.text)
        return self._ctx.job.chat(self._target).read_calls(reply.token_ids, tools, reply.prefill)

    def ids_after(self, reply: Reply, turns: list[Message]) -> list[int]:
        if reply.model != self._target:
            raise ValueError(f"{self.name} cannot continue from the tokens of {reply.model}")
        if self._is_remote:
            return []
        added = self._ctx.job.chat(self._target).encode_next_turn(reply.prompt, reply.token_ids, turns)
        return (reply.prompt_ids or self._encoded(reply.prompt)) + reply.token_ids + added

    async def next_turn(
        self, reply: Reply, said: Message, turns: list[Message], sampling: Sampling, limit: int | None
    ) -> Reply | None:
        """`said` is the reply as a message. None if the tokens so far reach `limit`."""
        prompt, ids = [*split_prefill(reply.prompt)[0], said, *turns], self.ids_after(reply, turns)
        if limit and len(ids) >= limit:
            return None
        return self._ctx.join(reply, await self.one_turn(prompt, ids, sampling, limit and limit - len(ids), reply.id))

    async def one_turn(
        self, prompt: list[Message], ids: list[int], sampling: Sampling, most: int | None = None, salt: str = ""
    ) -> Reply:
        """In no group yet. `salt` names its trajectory, so that its seed does not depend on which comes first."""
        (reply,) = await self._sampled(Question(prompt, 1, _at_most(sampling, most)), ids, salt)
        reply.sampling = sampling  # The loss and the overlong penalty go by the run's budget, not by what was left.
        return reply

    def _require_hosted(self, method: str) -> None:
        if self._is_remote:
            raise UsageError(f"`{method}` needs a model that raylrl hosts, and {self.name} has a url")

    async def ask(
        self, prompt: list[Message], n: int = 1, *, key: str, form: Form | None = None, pattern: str | None = None
    ) -> Answers:
        """For verdicts, which are text and are never trained on, even if the judge is the policy."""
        sampling = self.sampling({})
        question = Question(prompt, n, sampling, form.pattern(sampling.max_tokens) if form else pattern, form, key)
        return await self._answers(question, self._encoded(prompt))

    def _encoded(self, prompt: list[Message]) -> list[int]:
        return [] if self._is_remote else self._ctx.job.chat(self._target).encode_prompt(prompt)

    def sampling(self, changes: dict[str, Any]) -> Sampling:
        job = self._ctx.job
        is_evaluated = self._ctx.is_eval and self.name.removesuffix(START) in job.task.policies
        for_eval = job.settings.eval.sampling.given() if is_evaluated else {}
        return job.settings.models[self.name].sampling.changed(for_eval | changes)

    async def _replies(self, question: Question, ids: list[int], parent: str | None) -> list[Reply]:
        replies = await self._sampled(question, ids)
        for reply in replies:
            reply.parent = parent
        return self._ctx.keep(replies)

    async def _sampled(self, question: Question, ids: list[int], salt: str = "") -> list[Reply]:
        if uses_tools(question.messages):
            self._require_hosted("tools")
        prompt = split_prefill(question.messages)[0] if self._is_remote else question.messages  # The protocol has none.
        return [
            Reply(
                model=self._target,
                text=it.text or "",
                finish_reason=it.finish_reason,
                prompt=prompt,
                prompt_ids=ids,
                token_ids=it.token_ids,
                logprobs=it.logprobs,
                versions=it.versions,
                version_starts=it.version_starts,
                sampling=question.sampling,
            )
            for it in (await self._answers(replace(question, messages=prompt), ids, salt)).completions
        ]

    async def _answers(self, question: Question, ids: list[int], salt: str = "") -> Answers:
        """Adds the call to the episode's usage, unless it is a policy's."""
        if question.n < 1:
            raise ValueError(f"n must be at least 1, not {question.n}")
        work = (
            self._ctx.route(self._target, "answer", (question,), 1)
            if self._is_remote
            else whole_verdicts(question, lambda asked: self._run(asked, ids, salt))
        )
        if self._is_policy:
            return await work
        usage = self._ctx.usage[self.name]
        try:
            answers = await work
        except ModelFailure as error:
            usage.calls += question.n
            usage.failures[error.kind] += question.n
            raise
        usage.add(answers)
        return answers

    async def _run(self, question: Question, ids: list[int], salt: str) -> Answers:
        chat, n, sampling = self._ctx.job.chat(self._target), question.n, question.sampling
        chat.check_fits(len(ids), sampling.max_tokens, self.name)
        request, started = (
            Request(ids, n, sampling, self._ctx.next_seed(self.name + salt, ids), question.pattern),
            time.time(),
        )
        load = len(ids) + n * sampling.max_tokens
        sampled: list[Completion] = await self._ctx.route(self._target, "generate", (request,), load)
        completions = [replace(it, text=chat.decode(it.token_ids)) for it in sampled]
        return Answers(completions, len(ids), sum(len(it.token_ids) for it in sampled), time.time() - started)


def _at_most(sampling: Sampling, tokens: int | None) -> Sampling:
    if tokens is None or tokens >= sampling.max_tokens:
        return sampling
    return sampling.changed({"max_tokens": tokens, "min_tokens": min(sampling.min_tokens, tokens)})


def dialogue_after(reply: Reply, turns: list[Message]) -> list[Message]:
    return [*split_prefill(reply.prompt)[0], {"role": "assistant", "content": reply.prefill + reply.text}, *turns]
