"""The `ctx` that a task's code gets: models by name, with tokens in and tokens out."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from raylrl.config.models import Sampling
from raylrl.data.messages import as_messages, split_prefill
from raylrl.errors import ModelFailure, PromptTooLong, UsageError, did_you_mean
from raylrl.job import Job
from raylrl.records import Completion, Message, Reply, Request, derive_seed
from raylrl.rollout.tools import NamedScorer, Route, RoutedSandbox
from raylrl.waiting import all_of


class EpisodeContext:
    def __init__(self, job: Job, route: Route, episode_id: str, *, is_eval: bool = False) -> None:
        self.job, self.route, self.episode_id, self.is_eval = job, route, episode_id, is_eval
        settings = job.settings
        self.group_size = settings.eval.samples if is_eval else settings.batch.group_size
        self.random = random.Random(derive_seed(settings.seed, episode_id))
        self.sandbox = RoutedSandbox(route)
        self.counts: Counter[str] = Counter()
        self.policy_replies: list[Reply] = []
        self.answers: set[Reply] = set()
        self._groups = itertools.count()
        self._asked: Counter[int] = Counter()

    def model(self, name: str) -> "NamedModel":
        self._require(name)
        return NamedModel(name, self)

    def scorer(self, name: str) -> NamedScorer:
        self._require(name)
        if name not in self.job.task.scorers:
            raise UsageError(f'ctx.scorer("{name}") needs "{name}" among the task\'s `scorers`.')
        return NamedScorer(self.job.settings.target_of(name), self.route)

    async def judge(
        self, reply: Reply, messages: Sequence[Message], *, pattern: str | None = None, model: str = "judge"
    ) -> str | None:
        try:
            (verdict,) = await self.model(model).sample(messages, pattern=pattern)
        except (ModelFailure, PromptTooLong) as error:
            reply.judge_failure = str(error)
            return None
        self.answers.discard(verdict)  # The judged reply records this one.
        reply.verdict = verdict.text
        if verdict.truncated:
            reply.judge_failure = f"the verdict was cut off at models.{model}.sampling.max_tokens"
        elif not verdict.text.strip():
            reply.judge_failure = "the verdict is empty"
        else:
            return verdict.text
        return None

    def count(self, name: str) -> None:
        self.counts[name] += 1

    def next_seed(self, *call: object) -> int:
        """It depends on what is asked, not on the order in which a task's concurrent calls happen to run."""
        key = derive_seed(*call)
        self._asked[key] += 1
        return derive_seed(self.job.settings.seed, self.episode_id, key, self._asked[key])

    def keep(self, replies: list[Reply]) -> list[Reply]:
        """Names one call's replies, as a group."""
        group = str(next(self._groups))
        for index, reply in enumerate(replies):
            reply.group, reply.id = group, f"{self.episode_id}/{group}.{index}"
        if replies[0].model in self.job.task.policies:
            self.policy_replies += replies
        else:
            self.answers.update(replies)
        return replies

    def _require(self, name: str) -> None:
        settings = self.job.settings
        if not settings.has_model(name):
            known = [it for it in settings.models if settings.has_model(it)]
            hint = "" if name in settings.models else f" {did_you_mean(name, known)}"
            raise UsageError(f'The task uses the model "{name}". Set models.{name}.path or models.{name}.url.{hint}')


class NamedModel:
    """An alias samples from its target, with its own sampling settings."""

    def __init__(self, name: str, ctx: EpisodeContext) -> None:
        self._name, self._ctx = name, ctx
        self._target = ctx.job.settings.target_of(name)
        self._is_remote = bool(ctx.job.settings.models[self._target].url)

    async def sample(
        self, messages: Sequence[Message] | str, n: int = 1, *, pattern: str | None = None, **sampling: Any
    ) -> list[Reply]:
        prompt = as_turns(messages)
        ids = [] if self._is_remote else self._ctx.job.chat(self._target).encode_prompt(prompt)
        return await self._replies(prompt, ids, n, self._sampling(sampling), pattern, parent=None)

    async def continue_from(
        self, reply: Reply, messages: Sequence[Message] | str, n: int = 1, **sampling: Any
    ) -> list[Reply]:
        if reply.model != self._target:
            raise ValueError(f"{self._name} cannot continue from the tokens of {reply.model}")
        turns, ids = as_turns(messages), []
        if not self._is_remote:
            added = self._ctx.job.chat(self._target).encode_next_turn(reply.prompt, reply.token_ids, turns)
            ids = reply.prompt_ids + reply.token_ids + added
        return await self._replies(
            dialogue_after(reply, turns), ids, n, self._sampling(sampling), None, parent=reply.id
        )

    def _sampling(self, changes: dict[str, Any]) -> Sampling:
        job = self._ctx.job
        is_evaluated = self._ctx.is_eval and self._name in job.task.policies
        for_eval = job.settings.eval.sampling.given() if is_evaluated else {}
        return job.settings.models[self._name].sampling.changed(for_eval | changes)

    async def _replies(
        self, prompt: list[Message], ids: list[int], n: int, sampling: Sampling, pattern: str | None, parent: str | None
    ) -> list[Reply]:
        if n < 1:
            raise ValueError(f"n must be at least 1, not {n}")
        if pattern and self._name in self._ctx.job.task.policies:
            raise ValueError("a trained model cannot be held to a pattern: the learner would not apply the same mask")
        if self._is_remote:  # One call each, as not every server has `n`.
            prompt, _ = split_prefill(prompt)  # The protocol has none.
            completions = await all_of(
                self._ctx.route(self._target, "complete", (prompt, sampling), 1) for _ in range(n)
            )
        else:
            self._ctx.job.chat(self._target).check_fits(len(ids), sampling.max_tokens)
            request = Request(ids, n, sampling, self._ctx.next_seed(self._name, ids), pattern)
            completions = await self._ctx.route(
                self._target, "generate", (request,), len(ids) + n * sampling.max_tokens
            )
        return self._ctx.keep([self._reply(it, prompt, ids, sampling, parent) for it in completions])

    def _reply(
        self, completion: Completion, prompt: list[Message], ids: list[int], sampling: Sampling, parent: str | None
    ) -> Reply:
        text, tokens = completion.text, completion.token_ids
        return Reply(
            model=self._target,
            text=self._ctx.job.chat(self._target).decode(tokens) if text is None else text,
            finish_reason=completion.finish_reason,
            parent=parent,
            prompt=prompt,
            prompt_ids=ids,
            token_ids=tokens,
            logprobs=completion.logprobs,
            versions=completion.versions,
            sampling=sampling,
        )


def dialogue_after(reply: Reply, turns: list[Message]) -> list[Message]:
    history, prefill = split_prefill(reply.prompt)
    return [*history, {"role": "assistant", "content": prefill + reply.text}, *turns]


def as_turns(messages: Sequence[Message] | str) -> list[Message]:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else as_messages(messages)
