"""A context's judging: it asks, asks again, and records on the reply and in the usage what came of it."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from raylrl.cluster.waiting import gather_or_cancel
from raylrl.conversation.types import Message
from raylrl.errors import CAUSED_BY_INPUT, ModelFailure
from raylrl.messages import split_prefill
from raylrl.records import ChatResult, Completion, Reply, VerdictFormat, digest
from raylrl.rollout.episode import EpisodeState
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.sampler import Sampler
from raylrl.tasks.job import Job
from raylrl.tasks.quoting import Material
from raylrl.tasks.rubric import Rubric
from raylrl.tasks.votes import QUESTION, Poll, Vote

VOTE = Vote()
REFUSAL = "the judge refused to answer"
ASK_AGAIN = "\n\nAn earlier answer could not be used. Be brief, and keep exactly to the form that was asked for."


class Judging(EpisodeState, ABC):
    """The part of a context that judges. `raylrl.tasks.api.Context` documents the public methods."""

    def __init__(self, job: Job, pools: PoolClient, episode_id: str, *, is_eval: bool = False) -> None:
        super().__init__(job, pools, episode_id, is_eval=is_eval)
        self._draws: Counter[object] = Counter()
        self._own_prompt_keys: dict[object, str] = {}

    @abstractmethod
    def model(self, name: str) -> Sampler: ...

    async def grade(
        self,
        reply: Reply,
        rubric: Rubric,
        material: Material | None = None,
        *,
        reference: str | None = None,
        model: str = "judge",
    ) -> dict[str, float]:
        if material is None:
            material = {"conversation": split_prefill(reply.prompt)[0], "reply": reply.answer}
        judge, prompt = self._judge_of([reply], model), rubric.prompt(material, reference)
        key, found, fault = self._key(prompt, reply), {}, None
        for asked in _askings(prompt, self.settings.models[model].attempts):
            try:
                answers = await judge.verdicts(asked, verdict_format=rubric, key=key)
            except ModelFailure as error:  # The client has retried already.
                fault = _blamed(reply, error.kind, str(error))
                break
            (answer,) = _recorded(answers, [reply])
            found = rubric.read(answer.text or "") if answer.finish_reason == "stop" else {}
            fault = self._fault(answer, rubric, model)
            if not fault or answer.finish_reason == "refused":
                _blamed(reply, answer.finish_reason, "")
                break
        reply.judge_failure = reply.judge_failure or fault
        scores = dict.fromkeys(rubric.scores, 0.0) | found
        if not fault or self.settings.on_judge_failure == "zero":
            reply.metrics |= scores
        return scores

    async def compare(
        self,
        replies: Sequence[Reply],
        criterion: str,
        *,
        votes: int = 3,
        question: str = QUESTION,
        model: str = "judge",
    ) -> list[float]:
        if votes < 1:
            raise ValueError(f"votes must be at least 1, not {votes}")
        pairs = list(itertools.combinations(replies, 2))
        self._judge_of(replies if pairs else [], model)
        results = await gather_or_cancel(self._compare_pair(pair, criterion, question, votes, model) for pair in pairs)
        scores: dict[Reply, list[float]] = {reply: [] for reply in replies}
        for (first, second), result in zip(pairs, results, strict=True):
            if not isinstance(result, ModelFailure):
                scores[first].append(result)
                scores[second].append(0.0 - result)
        for pair, result in zip(pairs, results, strict=True):
            for reply in (it for it in pair if not scores[it]):
                assert isinstance(result, ModelFailure)
                reply.judge_failure = reply.judge_failure or _blamed(reply, result.kind, str(result))
        return [fmean(scores[reply] or [0.0]) for reply in replies]

    async def judge(
        self, reply: Reply, messages: Sequence[Message], *, pattern: str | None = None, model: str = "judge"
    ) -> str | None:
        prompt = list(messages)
        judge, key, fault = self._judge_of([reply], model), self._own_prompt_key(prompt, reply), None
        for asked in _askings(prompt, self._attempts_if_set(model)):
            try:
                answers = await judge.verdicts(asked, pattern=pattern, key=key)
            except ModelFailure as error:
                fault = _blamed(reply, error.kind, str(error))
                break
            (answer,) = _recorded(answers, [reply])
            fault = self._fault(answer, None, model)
            if not fault:
                return answer.text
            if answer.finish_reason == "refused":
                _blamed(reply, "refused", fault)
                break
        reply.judge_failure = fault
        return None

    async def _compare_pair(
        self, pair: tuple[Reply, Reply], criterion: str, question: str, votes: int, model: str
    ) -> float | ModelFailure:
        """The first reply's score, or why there is none."""
        texts = [reply.answer for reply in pair]
        conversation, _ = split_prefill(pair[0].prompt)
        if texts[0] == texts[1]:
            return 0.0
        faults: list[str] = []

        async def cast(first: str, second: str) -> list[str | None] | ModelFailure:
            budget = self.settings.models[model].sampling.max_tokens
            prompt = VOTE.prompt(criterion, conversation, first, second, question=question, budget=budget)
            key = self._key(prompt, frozenset(pair))
            cast_votes: list[str | None] = []
            for asked in _askings(prompt, self._attempts_if_set(model)):
                try:
                    answers = await self.model(model).verdicts(asked, votes, verdict_format=VOTE, key=key)
                except ModelFailure as error:
                    return error
                cast_votes = []
                for answer in _recorded(answers, pair):
                    if fault := self._fault(answer, VOTE, model):
                        faults.append(fault)
                    cast_votes.append(None if fault else VOTE.read(answer.text or ""))
                if all(answer.finish_reason == "refused" for answer in answers.completions):
                    return ModelFailure(REFUSAL, "refused")
                if any(cast_votes):
                    break
            return cast_votes

        in_order, swapped = await gather_or_cancel([cast(*texts), cast(*reversed(texts))])
        if isinstance(in_order, ModelFailure):  # One order alone would score the judge's bias.
            return in_order
        if isinstance(swapped, ModelFailure):
            return swapped
        poll, counts = Poll(in_order, swapped), self.usage[model].votes
        counts.update(vote or "abstained" for vote in in_order + swapped)
        if not any(in_order + swapped):
            return ModelFailure(faults[0], "unreadable")
        if all(poll.margins):
            counts["orders agreed" if poll.margins[0] * poll.margins[1] > 0 else "orders differed"] += 1
        pair[0].info.setdefault("votes", []).append({"against": pair[1].id, "as_A": in_order, "as_B": swapped})
        return poll.score

    def _attempts_if_set(self, model: str) -> int:
        """A vote may abstain, and a task may retry a prompt of its own. So by default each is asked for once."""
        settings = self.settings.models[model]
        return settings.attempts if "attempts" in settings.model_fields_set else 1

    def _judge_of(self, replies: Sequence[Reply], model: str) -> Sampler:
        judge = self.model(model)
        self.usage[model].judged += [it for it in replies if it not in self.usage[model].judged]
        return judge

    def _key(self, prompt: list[Message], subject: object = None) -> str:
        """Names a verdict for reuse. To ask the same of the same `subject` again is to want a second opinion."""
        asked = digest(prompt)
        self._draws[asked, subject] += 1
        return digest([asked, self._draws[asked, subject]])

    def _own_prompt_key(self, prompt: list[Message], reply: Reply) -> str:
        """Only equal replies share a verdict, as a task may put one prompt to the judge as a vote for each reply."""
        # The first key counts how often this reply has been asked about. Equal texts at one count share a new draw.
        asked = self._key(prompt, reply), reply.prefill + reply.text
        if asked not in self._own_prompt_keys:
            self._own_prompt_keys[asked] = self._key(prompt)
        return self._own_prompt_keys[asked]

    def _fault(self, answer: Completion, verdict_format: VerdictFormat | None, model: str) -> str | None:
        """Why the answer is no verdict, or None. A fault is also counted in the usage, by its cause."""
        text = answer.text or ""
        if answer.finish_reason == "refused":
            cause, fault = "refused", REFUSAL
        elif answer.finish_reason != "stop":
            cause, fault = "cut_off", f"the verdict was cut off at models.{model}.sampling.max_tokens"
        elif not text.strip():
            cause, fault = "empty", "the verdict is empty"
        elif verdict_format and (unreadable := verdict_format.fault(text)):
            cause, fault = "unreadable", unreadable
        else:
            return None
        self.usage[model].failures[cause] += 1
        return fault


def _askings(prompt: list[Message], attempts: int) -> list[list[Message]]:
    """The prompt for each attempt. All but the first say that an earlier answer could not be used."""
    *earlier, last = prompt
    again = [*earlier, last | {"content": last["content"] + ASK_AGAIN}]
    return [prompt] + [again] * (attempts - 1)


def _blamed(reply: Reply, cause: str, fault: str) -> str:
    """Marks the reply as failed if it brought `cause` about itself. Returns `fault`."""
    if cause in CAUSED_BY_INPUT:
        reply.failure = cause
    return fault


def _recorded(answers: ChatResult, replies: Sequence[Reply]) -> list[Completion]:
    for reply in replies:
        # One new verdict shows that the judge is up, whatever the reply shares with its equals after that.
        has_new_verdict = reply.verdict is not None and not reply.is_verdict_reused
        reply.verdict, reply.is_verdict_reused = answers.completions[0].text, answers.is_reused and not has_new_verdict
    return answers.completions
