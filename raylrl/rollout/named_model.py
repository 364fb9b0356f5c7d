"""A model as a task's code sees it: by name, with tokens in and tokens out."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raylrl.config.models import START, Sampling
from raylrl.data.messages import as_turns, split_prefill
from raylrl.errors import ModelFailure
from raylrl.judging.form import Form
from raylrl.records import Answers, Completion, Message, Question, Reply, Request

if TYPE_CHECKING:
    from raylrl.rollout.context import EpisodeContext


class NamedModel:
    """An alias samples from its target, with its own sampling settings."""

    def __init__(self, name: str, ctx: "EpisodeContext") -> None:
        self._name, self._ctx = name, ctx
        self._target = ctx.settings.target_of(name)
        self._is_remote = bool(ctx.settings.models[self._target].url)
        self._is_policy = name in ctx.job.task.policies

    async def sample(
        self, messages: Sequence[Message] | str, n: int = 1, *, pattern: str | None = None, **sampling: Any
    ) -> list[Reply]:
        if pattern and self._is_policy and not self._ctx.is_eval:
            raise ValueError("a trained model cannot be held to a pattern: the learner would not apply the same mask")
        question = Question(as_turns(messages), n, self._sampling(sampling), pattern)
        return await self._replies(question, self._encoded(question.messages), parent=None)

    async def continue_from(
        self, reply: Reply, messages: Sequence[Message] | str, n: int = 1, **sampling: Any
    ) -> list[Reply]:
        if reply.model != self._target:
            raise ValueError(f"{self._name} cannot continue from the tokens of {reply.model}")
        turns, ids = as_turns(messages), []
        if not self._is_remote:
            added = self._ctx.job.chat(self._target).encode_next_turn(reply.prompt, reply.token_ids, turns)
            ids = (reply.prompt_ids or self._encoded(reply.prompt)) + reply.token_ids + added
        return await self._replies(Question(dialogue_after(reply, turns), n, self._sampling(sampling)), ids, reply.id)

    async def ask(
        self, prompt: list[Message], n: int = 1, *, key: str, form: Form | None = None, pattern: str | None = None
    ) -> Answers:
        """For verdicts, which are text and are never trained on, even if the judge is the policy."""
        sampling = self._sampling({})
        question = Question(prompt, n, sampling, form.pattern(sampling.max_tokens) if form else pattern, form, key)
        return await self._answers(question, self._encoded(prompt))

    def _encoded(self, prompt: list[Message]) -> list[int]:
        return [] if self._is_remote else self._ctx.job.chat(self._target).encode_prompt(prompt)

    def _sampling(self, changes: dict[str, Any]) -> Sampling:
        job = self._ctx.job
        is_evaluated = self._ctx.is_eval and self._name.removesuffix(START) in job.task.policies
        for_eval = job.settings.eval.sampling.given() if is_evaluated else {}
        return job.settings.models[self._name].sampling.changed(for_eval | changes)

    async def _replies(self, question: Question, ids: list[int], parent: str | None) -> list[Reply]:
        prompt = split_prefill(question.messages)[0] if self._is_remote else question.messages  # The protocol has none.
        replies = [
            Reply(
                model=self._target,
                text=it.text or "",
                finish_reason=it.finish_reason,
                parent=parent,
                prompt=prompt,
                prompt_ids=ids,
                token_ids=it.token_ids,
                logprobs=it.logprobs,
                versions=it.versions,
                version_starts=it.version_starts,
                sampling=question.sampling,
            )
            for it in (await self._answers(replace(question, messages=prompt), ids)).completions
        ]
        return self._ctx.keep(replies)

    async def _answers(self, question: Question, ids: list[int]) -> Answers:
        """Adds the call to the episode's usage, unless it is a policy's."""
        if question.n < 1:
            raise ValueError(f"n must be at least 1, not {question.n}")
        work = self._ctx.route(self._target, "answer", (question,), 1) if self._is_remote else self._run(question, ids)
        if self._is_policy:
            return await work
        usage = self._ctx.usage[self._name]
        try:
            answers = await work
        except ModelFailure as error:
            usage.calls += question.n
            usage.failures[error.kind] += question.n
            raise
        usage.add(answers)
        return answers

    async def _run(self, question: Question, ids: list[int]) -> Answers:
        chat, n, sampling = self._ctx.job.chat(self._target), question.n, question.sampling
        chat.check_fits(len(ids), sampling.max_tokens, self._name)
        request, started = (
            Request(ids, n, sampling, self._ctx.next_seed(self._name, ids), question.pattern),
            time.time(),
        )
        load = len(ids) + n * sampling.max_tokens
        sampled: list[Completion] = await self._ctx.route(self._target, "generate", (request,), load)
        completions = [replace(it, text=chat.decode(it.token_ids)) for it in sampled]
        return Answers(completions, len(ids), sum(len(it.token_ids) for it in sampled), time.time() - started)


def dialogue_after(reply: Reply, turns: list[Message]) -> list[Message]:
    return [*split_prefill(reply.prompt)[0], {"role": "assistant", "content": reply.prefill + reply.text}, *turns]
