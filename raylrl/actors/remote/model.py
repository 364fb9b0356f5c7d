"""A remote model as a service. All workers' calls pass through one of these, and so share its limits and verdicts."""

import asyncio
from dataclasses import replace
from pathlib import Path

from raylrl.actors.remote.client import Client
from raylrl.actors.remote.verdicts import VerdictFile
from raylrl.config.settings import Settings
from raylrl.judging.constrained import whole_verdicts
from raylrl.records import Answers, Completion, Question, digest
from raylrl.waiting import all_of


class RemoteModel:
    def __init__(self, name: str, settings: Settings, api_key: str | None, is_patient: bool = False) -> None:
        self._name, self._settings = name, settings.models[name]
        self._client = Client(name, self._settings, api_key, is_patient=is_patient)
        self._kept = VerdictFile(Path(settings.verdicts) / f"{name}.jsonl") if settings.verdicts else None
        self._in_flight: dict[str, asyncio.Task[Answers]] = {}

    async def start(self) -> None:
        await self._client.connect()
        # A server may move, so its URL identifies the judge only if its model has no name of its own.
        model = self._settings.url if self._client.model == self._name else self._client.model
        self._identity = [model, self._settings.extra_body]

    async def health(self) -> str | None:
        return self._client.patience.outage if self._client.patience else None

    async def answer(self, question: Question) -> Answers:
        if question.key is None:
            return await self._buy(question)
        key = digest([self._identity, question.key, question.n, question.pattern, question.sampling.model_dump()])
        if self._kept and (completions := self._kept.get(key)):
            return Answers(completions, is_reused=True)
        if key in self._in_flight:
            return Answers((await asyncio.shield(self._in_flight[key])).completions, is_reused=True)
        self._in_flight[key] = asyncio.create_task(self._buy_and_keep(question, key))
        return await asyncio.shield(self._in_flight[key])

    async def _buy_and_keep(self, question: Question, key: str) -> Answers:
        try:
            answers = await (
                whole_verdicts(question, self._buy) if self._client.takes_patterns else self._buy(question)
            )
        finally:
            del self._in_flight[key]
        if self._kept and any(_is_verdict(it, question) for it in answers.completions):
            self._kept.add(key, answers.completions)
        return answers

    async def _buy(self, question: Question) -> Answers:
        if question.n > 1 and not question.sampling.temperature:  # They would be alike, and vLLM refuses the request.
            one = await self._client.complete(question, 1)
            return replace(one, completions=one.completions * question.n)
        first = [await self._client.complete(question, question.n)] if self._client.takes_n else []
        missing = question.n - sum(len(it.completions) for it in first)
        parts = first + await all_of(self._client.complete(question, 1) for _ in range(missing))
        return Answers(
            completions=[it for part in parts for it in part.completions],
            prompt_tokens=sum(it.prompt_tokens for it in parts),
            completion_tokens=sum(it.completion_tokens for it in parts),
            latency_s=max(it.latency_s for it in parts),
            notes=parts[-1].notes,
        )


def _is_verdict(completion: Completion, question: Question) -> bool:
    text = (completion.text or "").strip()
    return completion.finish_reason == "stop" and bool(text) and not (question.form and question.form.fault(text))
