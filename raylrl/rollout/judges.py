"""The methods of a task's `ctx` that ask a judge: `grade`, `compare` and `judge`.

Each asks for a verdict, may ask again if the answer is unusable, and records the outcome on the reply and in the
`usage` of the episode (one run of the task on one row), which counts each judge's calls and failures. A "fault" is a
sentence that says why there is no usable verdict. Each request has a "key": requests with the same key share one
verdict, so equal replies are judged once.

A `Job` is the task with its settings. A "prefill" is text that a reply is made to begin with. It is the last message
of the reply's prompt, and a judge is not shown it as part of the conversation.

Replies compare by identity, so two replies with the same text are different keys of a dictionary.
"""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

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
from raylrl.tasks.votes import DEFAULT_VOTE_QUESTION, PairVotes, VoteFormat

VOTE_FORMAT = VoteFormat()  # Writes the prompt that compares two replies, and reads "A" or "B" from an answer.
REFUSAL_FAULT = "the judge refused to answer"
RETRY_INSTRUCTION = (
    "\n\nAn earlier answer could not be used. Be brief, and keep exactly to the form that was asked for."
)

Votes = list[str | None]  # Each is "A" for the reply that was shown first, "B" for the other, or None to abstain.


class Comparison(NamedTuple):
    """What `compare` was asked to do with each pair of replies."""

    criterion: str
    question: str
    votes_per_order: int
    model: str


class JudgingContext(EpisodeState, ABC):
    """The part of a context that judges. It implements those methods of `raylrl.tasks.api.Context`."""

    def __init__(self, job: Job, pools: PoolClient, episode_id: str, *, is_eval: bool = False) -> None:
        super().__init__(job, pools, episode_id, is_eval=is_eval)
        self._times_asked_by_prompt: Counter[tuple[str, object]] = Counter()
        """By a prompt's digest and the reply or pair that it is about, how often the judge has been asked."""
        self._custom_prompt_keys: dict[tuple[str, str], str] = {}
        """The keys that `_next_key_for_custom_prompt` has given out."""

    @abstractmethod
    def model(self, name: str) -> Sampler:
        """Returns the model of that name."""

    async def grade(
        self,
        reply: Reply,
        rubric: Rubric,
        material: Material | None = None,
        *,
        reference: str | None = None,
        model: str = "judge",
    ) -> dict[str, float]:
        """Has a judge grade the reply by the rubric. Returns each score by name, and adds them to `reply.metrics`.

        The judge sees `material`, which is by default the reply's prompt and answer, and any `reference` answer. If
        no attempt gives a usable verdict, each missing score is 0 and `reply.judge_failure` is set. The setting
        `on_judge_failure` then decides what becomes of the reward.
        """
        if material is None:
            conversation, _ = split_prefill(reply.prompt)
            material = {"conversation": conversation, "reply": reply.answer}
        judge = self.model(model)
        self._note_judged([reply], model)
        prompt = rubric.prompt(material, reference)
        key = self._next_key(prompt, subject=reply)
        read_scores: dict[str, float] = {}
        fault = None
        for attempt_prompt in _prompts_for_attempts(prompt, self.settings.models[model].attempts):
            try:
                result = await judge.sample_verdicts(attempt_prompt, verdict_format=rubric, key=key)
            except ModelFailure as error:  # The model's client has retried the request already.
                _blame_if_caused_by(reply, error.kind)
                fault = str(error)
                break
            _record_verdict(result, [reply])
            (answer,) = result.completions
            read_scores = rubric.read(answer.text or "") if answer.finish_reason == "stop" else {}
            fault = self._check_answer(answer, rubric, model)
            if not fault:
                break
            if answer.finish_reason == "refused":
                _blame_if_caused_by(reply, "refused")
                break

        reply.judge_failure = reply.judge_failure or fault
        scores = dict.fromkeys(rubric.scores, 0.0) | read_scores
        # The zeros of a failed verdict go into the metrics only if they also count as the reward.
        if not fault or self.settings.on_judge_failure == "zero":
            reply.metrics |= scores
        return scores

    async def compare(
        self,
        replies: Sequence[Reply],
        criterion: str,
        *,
        votes: int = 3,
        question: str = DEFAULT_VOTE_QUESTION,
        model: str = "judge",
    ) -> list[float]:
        """Has a judge compare replies to one prompt. Returns each reply's mean lead over the others, from -0.5 to 0.5.

        The judge casts `votes` votes on each pair in each of the two orders, by the `criterion`. A reply that could be
        compared with no other gets 0, and a `judge_failure`.
        """
        if votes < 1:
            raise ValueError(f"votes must be at least 1, not {votes}")
        pairs = list(itertools.combinations(replies, 2))
        self.model(model)  # This raises if the run has no such model, even when there is no pair to compare.
        self._note_judged(replies if pairs else [], model)
        comparison = Comparison(criterion, question, votes, model)
        outcomes = await gather_or_cancel(self._compare_pair(pair, comparison) for pair in pairs)

        leads_by_reply: dict[Reply, list[float]] = {reply: [] for reply in replies}
        failed_pairs = []
        for (first, second), outcome in zip(pairs, outcomes, strict=True):
            if isinstance(outcome, ModelFailure):
                failed_pairs.append(((first, second), outcome))
            else:
                leads_by_reply[first].append(outcome)
                leads_by_reply[second].append(0.0 - outcome)  # Plain negation would turn a tie into -0.0.
        for pair, failure in failed_pairs:
            for reply in pair:
                # A failed pair counts against a reply only if none of the reply's pairs was judged.
                if not leads_by_reply[reply] and not reply.judge_failure:
                    _blame_if_caused_by(reply, failure.kind)
                    reply.judge_failure = str(failure)
        return [fmean(leads_by_reply[reply] or [0.0]) for reply in replies]

    async def judge(
        self, reply: Reply, messages: Sequence[Message], *, pattern: str | None = None, model: str = "judge"
    ) -> str | None:
        """Asks a judge about the reply with a prompt of your own. Returns its answer, also kept as `reply.verdict`.

        `pattern` is a regular expression that the answer should match. If there is no answer, or if it is empty or cut
        off, this sets `reply.judge_failure` and returns None. Equal replies with the same prompt share a verdict, and
        asking again about the same reply draws a new one.
        """
        prompt = list(messages)
        judge = self.model(model)
        self._note_judged([reply], model)
        key = self._next_key_for_custom_prompt(prompt, reply)
        fault = None
        for attempt_prompt in _prompts_for_attempts(prompt, self._attempts_if_set(model)):
            try:
                result = await judge.sample_verdicts(attempt_prompt, pattern=pattern, key=key)
            except ModelFailure as error:
                _blame_if_caused_by(reply, error.kind)
                fault = str(error)
                break
            _record_verdict(result, [reply])
            (answer,) = result.completions
            fault = self._check_answer(answer, verdict_format=None, model=model)
            if not fault:
                return answer.text
            if answer.finish_reason == "refused":
                _blame_if_caused_by(reply, "refused")
                break
        reply.judge_failure = fault
        return None

    async def _compare_pair(self, pair: tuple[Reply, Reply], comparison: Comparison) -> float | ModelFailure:
        """Returns the first reply's lead over the second, from -0.5 to 0.5, or the failure that left it unknown."""
        first, second = pair
        first_text = first.answer
        second_text = second.answer
        if first_text == second_text:
            return 0.0
        faults: list[str] = []
        in_order, swapped = await gather_or_cancel(
            [
                self._collect_votes(pair, first_text, second_text, comparison, faults),
                self._collect_votes(pair, second_text, first_text, comparison, faults),
            ]
        )
        # Both orders are needed, since a single order would also measure the judge's bias towards a position.
        if isinstance(in_order, ModelFailure):
            return in_order
        if isinstance(swapped, ModelFailure):
            return swapped

        all_votes = in_order + swapped
        vote_counts = self.usage[comparison.model].votes
        vote_counts.update(vote or "abstained" for vote in all_votes)
        if not any(all_votes):
            return ModelFailure(faults[0], kind="unreadable")
        poll = PairVotes(in_order, swapped)
        # A margin is the votes for the first reply minus the votes for the second.
        margin_in_order, margin_swapped = poll.first_reply_margins
        if margin_in_order != 0 and margin_swapped != 0:
            have_same_winner = margin_in_order * margin_swapped > 0
            vote_counts["orders agreed" if have_same_winner else "orders differed"] += 1
        first.info.setdefault("votes", []).append({"against": second.id, "as_A": in_order, "as_B": swapped})
        return poll.first_reply_lead

    async def _collect_votes(
        self, pair: tuple[Reply, Reply], text_a: str, text_b: str, comparison: Comparison, faults: list[str]
    ) -> Votes | ModelFailure:
        """Returns the judge's votes on the pair's texts, shown in this order. Adds to `faults` why any abstained."""
        model = comparison.model
        conversation, _ = split_prefill(pair[0].prompt)
        max_answer_tokens = self.settings.models[model].sampling.max_tokens
        prompt = VOTE_FORMAT.prompt(
            comparison.criterion, conversation, text_a, text_b, question=comparison.question, budget=max_answer_tokens
        )
        key = self._next_key(prompt, subject=frozenset(pair))
        votes: Votes = []
        for attempt_prompt in _prompts_for_attempts(prompt, self._attempts_if_set(model)):
            try:
                judge = self.model(model)
                result = await judge.sample_verdicts(
                    attempt_prompt, comparison.votes_per_order, verdict_format=VOTE_FORMAT, key=key
                )
            except ModelFailure as error:
                return error
            _record_verdict(result, pair)
            votes = []
            for answer in result.completions:
                fault = self._check_answer(answer, VOTE_FORMAT, model)
                if fault:
                    faults.append(fault)
                    votes.append(None)
                else:
                    votes.append(VOTE_FORMAT.read(answer.text or ""))
            if all(answer.finish_reason == "refused" for answer in result.completions):
                return ModelFailure(REFUSAL_FAULT, kind="refused")
            if any(votes):
                break
        return votes

    def _attempts_if_set(self, model: str) -> int:
        """Returns the model's `attempts` if that setting was given, and else 1.

        `compare` and `judge` ask once by default, since a vote may abstain, and a task may retry a prompt of its own.
        """
        model_settings = self.settings.models[model]
        return model_settings.attempts if "attempts" in model_settings.model_fields_set else 1

    def _note_judged(self, replies: Sequence[Reply], model: str) -> None:
        """Notes in the usage of the judge `model` that it is asked about these replies."""
        usage = self.usage[model]
        usage.judged_replies += [reply for reply in replies if reply not in usage.judged_replies]

    def _next_key(self, prompt: list[Message], subject: object = None) -> str:
        """Returns the key for a verdict: a digest of the prompt, and of how often it has been asked about `subject`.

        So two replies with the same prompt get the same key. Asking again about one reply gives a new key, as the task
        then wants a second opinion.
        """
        prompt_digest = digest(prompt)
        self._times_asked_by_prompt[prompt_digest, subject] += 1
        return digest([prompt_digest, self._times_asked_by_prompt[prompt_digest, subject]])

    def _next_key_for_custom_prompt(self, prompt: list[Message], reply: Reply) -> str:
        """Returns the key for a verdict under the task's own prompt. Only replies with equal texts share such a key.

        The prompt alone cannot decide the key, as a task may send the very same prompt once for each reply, and want
        an independent vote each time. So there is a new key for each combination of the prompt, the reply's text, and
        how many times that reply has been asked about.
        """
        nth_question_key = self._next_key(prompt, subject=reply)
        question_and_text = (nth_question_key, reply.prefill + reply.text)
        if question_and_text not in self._custom_prompt_keys:
            # With no subject, the count runs over all replies, so this key has not been given to another combination.
            self._custom_prompt_keys[question_and_text] = self._next_key(prompt)
        return self._custom_prompt_keys[question_and_text]

    def _check_answer(self, answer: Completion, verdict_format: VerdictFormat | None, model: str) -> str | None:
        """Returns why the answer is no usable verdict, or None. A fault is counted in the model's usage, by cause."""
        text = answer.text or ""
        if answer.finish_reason == "refused":
            cause = "refused"
            fault: str | None = REFUSAL_FAULT
        elif answer.finish_reason != "stop":
            cause = "cut_off"
            fault = f"the verdict was cut off at models.{model}.sampling.max_tokens"
        elif not text.strip():
            cause = "empty"
            fault = "the verdict is empty"
        else:
            cause = "unreadable"
            fault = verdict_format.fault(text) if verdict_format else None
        if not fault:
            return None
        self.usage[model].failures[cause] += 1
        return fault


def _prompts_for_attempts(prompt: list[Message], attempts: int) -> list[list[Message]]:
    """Returns the prompt for each attempt. All but the first say that an earlier answer could not be used."""
    *earlier_messages, last_message = prompt
    retry_prompt = [*earlier_messages, last_message | {"content": last_message["content"] + RETRY_INSTRUCTION}]
    return [prompt] + [retry_prompt] * (attempts - 1)


def _blame_if_caused_by(reply: Reply, failure_kind: str) -> None:
    """Marks the reply as failed, so that it ranks last, if its own text can cause this kind of failure in a judge.

    Those kinds are a refusal, and a prompt that is too long.
    """
    if failure_kind in CAUSED_BY_INPUT:
        reply.failure = failure_kind


def _record_verdict(result: ChatResult, replies: Sequence[Reply]) -> None:
    """Stores the judge's first answer on each reply, and whether all of that reply's verdicts so far were reused."""
    for reply in replies:
        # The driver takes a new verdict as proof that the judge is up. So once a reply has had a new verdict, a later
        # reused verdict must not mark it as reused.
        has_new_verdict = reply.verdict is not None and not reply.is_verdict_reused
        reply.verdict = result.completions[0].text
        reply.is_verdict_reused = result.is_reused and not has_new_verdict
