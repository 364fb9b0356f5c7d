"""The records that pass between processes.

Request -> engine -> Completion -> task -> Reply, Episode -> advantages -> Example, Batch -> learner
"""

from __future__ import annotations

import hashlib
import json
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self

from raylrl.conversation.answers import answer_in
from raylrl.conversation.types import Message
from raylrl.list_table import ListTable
from raylrl.messages import as_turns

if TYPE_CHECKING:
    import numpy as np

    from raylrl.config.models import Sampling

Row = dict[str, Any]
Status = Literal["ok", "error", "timeout", "memory", "output", "file_size", "processes"]
Metrics = dict[str, float | None]
Span = tuple[float, float]  # A start and an end, in seconds since the epoch.
BusySpans = dict[str, dict[int, list[Span]]]  # By pool, and by replica number.
UNAPPLIED = "endpoint/unapplied/"  # In an episode's counts, before a field of an agent's requests that had no effect.
SET_ASIDE = "rows/set_aside"  # This key in an episode's counts marks a row that kept failing.
GROWING_LISTS = ("prompt", "prompt_ids", "earlier")  # In these, each turn of a dialogue repeats the turn before.


def derive_seed(*parts: object) -> int:
    """A 31-bit seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def digest(value: object) -> str:
    """A name for a JSON value, the same in every process and release."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()


def without_reasoning(text: str) -> str:
    """What follows a model's reasoning. It is empty if the text opens with reasoning that is never closed."""
    # Some chat templates open the reasoning themselves, so only its end is in the text.
    after_reasoning = text.rpartition("</think>")[2]
    return "" if after_reasoning.lstrip().startswith("<think>") else after_reasoning


@dataclass(frozen=True)
class Request:
    """Asks one engine for `n` completions of a prompt."""

    prompt_ids: list[int]
    n: int
    sampling: Sampling
    seed: int
    pattern: str | None = None
    """A regular expression, for constrained decoding."""
    stop: Sequence[str] = ()
    """A completion ends with the token that completes one of these strings."""


@dataclass
class Completion:
    """An engine's answer, in tokens, or a remote model's, in text."""

    finish_reason: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    version_starts: list[int] = field(default_factory=list)
    text: str | None = None
    cached_tokens: int = 0
    """Of its prompt, those that the engine had computed already: for an earlier request, or for another of its `n`."""


@dataclass(frozen=True)
class ChatQuery:
    """Asks a model, hosted or remote, for `n` answers to messages."""

    messages: list[Message]
    n: int
    sampling: Sampling
    pattern: str | None = None
    """A regular expression, for constrained decoding."""
    verdict_format: VerdictFormat | None = None
    key: str | None = None
    """Set for a verdict, which is reused for the same key."""
    stop: Sequence[str] = ()
    """Stop strings, which only a hosted model is given."""


@dataclass(frozen=True)
class ChatResult:
    """What a `ChatQuery` got, and what that cost."""

    completions: list[Completion]
    prompt_tokens: int = 0
    completion_tokens: int = 0
    latency_s: float = 0.0
    is_reused: bool = False
    notes: Sequence[str] = ()
    """What the user should be told, once."""


@dataclass(eq=False)
class Reply:
    """One completion or, with `earlier`, a trajectory's last turn. A task reads `text` and sets `reward`."""

    model: str
    text: str
    finish_reason: str
    """"stop", "length" if the reply was cut off, or "refused" from a remote model."""
    id: str = ""
    group: str = ""
    """Replies of one episode, model and group share a baseline. By default, those of one `sample` call."""
    parent: str | None = None
    """The id of the reply that this one continues."""
    prompt: list[Message] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-prob of each token."""
    versions: list[int] = field(default_factory=list)
    """The weight versions that sampled it, oldest first. Version v has had v RL steps."""
    version_starts: list[int] = field(default_factory=list, kw_only=True)
    """For each of those, the first token that it sampled."""
    sampling: Sampling | None = None
    starts_in_reasoning: bool = field(default=False, kw_only=True)
    """Whether the chat template opened the reasoning for it, so that `text` has no opening tag."""
    earlier: list[Reply] = field(default_factory=list, kw_only=True, repr=False)
    """The turns before it, if it is the last of a trajectory. They are trained on with its advantage."""
    ending: str | None = field(default=None, kw_only=True)
    """Why a trajectory ended: "answered", or for want of "turns", "tokens", "context" or a turn's "length"."""
    teacher_logprobs: list[float] = field(default_factory=list, kw_only=True)
    """In distillation, the teacher's log-prob of each token of this turn."""

    reward: float | None = None
    """None is unscored, which is not zero: the reply leaves both the baseline and the loss."""
    credit: float | None = None
    """The reward to train on, if that differs from the logged `reward`, as after a length penalty."""
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    """Goes into the sample files. A value of bytes is kept as a file, whose type is the suffix of its key."""
    verdict: str | None = None
    """The judge's answer, as it was written."""
    is_verdict_reused: bool = False
    judge_failure: str | None = None
    """Why the judge gave no usable verdict. `on_judge_failure` then decides what becomes of the reward."""
    failure: str | None = field(default=None, kw_only=True)
    """Why it has no score, by its own fault: "refused", "too_long", "timeout" or "context". It then ranks last."""

    advantage: float | None = None
    dropped: str | None = None
    """Why it was not trained on."""

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def turns(self) -> list[Reply]:
        return [*self.earlier, self]

    @property
    def sampled_tokens(self) -> int:
        """Over all of its turns."""
        return sum(len(it.token_ids) for it in self.turns)

    @property
    def prefill(self) -> str:
        """What the reply was made to begin with. `text` is what the model wrote after it."""
        return str(self.prompt[-1]["content"]) if self.prompt and self.prompt[-1]["role"] == "prefill" else ""

    @property
    def answer(self) -> str:
        """Its prefill and its text, less any reasoning. It is empty if the reply ended while it reasoned."""
        is_known = self.starts_in_reasoning or bool(self.prompt_ids or (self.token_ids and self.versions))
        return answer_in(self.prefill + self.text, self.starts_in_reasoning if is_known else None)

    def under(self, messages: Sequence[Message] | str) -> Self:
        """Moves this reply to another prompt, under which it is judged and trained. Returns it.

        The sampler's log-probs belong to the old prompt, so the learner computes its own, and corrects for nothing.
        """
        if self.earlier:
            raise ValueError("a trajectory of several turns cannot be moved to another prompt")
        self.prompt, self.prompt_ids, self.logprobs = as_turns(messages), [], []
        return self

    def __getstate__(self) -> dict[str, Any]:
        earlier = vars(self).get("earlier")
        if earlier and "earlier" in vars(earlier[-1]):  # Otherwise they are compact already.
            compact_earlier_turns([self])
        return vars(self)

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name):
            """Rebuilds one of a compact turn's `GROWING_LISTS`. Assigning to it makes it an ordinary list again."""
            if name in GROWING_LISTS and "_compact" in vars(self):
                table, numbers = self._compact
                return table.get(numbers[name])
            raise AttributeError(f"a Reply has no attribute {name!r}", name=name, obj=self)


def compact_earlier_turns(replies: Sequence[Reply]) -> None:
    """Has each turn that another continues keep only what it adds to the turn before, as it is about to be pickled.

    A dialogue then takes room in proportion to its length. Such a turn's `GROWING_LISTS` read as they did.
    """
    parents = {turn.parent for reply in replies for turn in reply.turns}
    table = ListTable()
    numbers: dict[Reply, dict[str, int]] = {}
    by_id: dict[str | None, Reply] = {}
    for reply in sorted(replies, key=lambda reply: len(reply.turns[0].prompt)):  # A parent comes before its child.
        before = None
        for turn in reply.turns if reply.id in parents else reply.earlier:
            if turn not in numbers:
                base = by_id.get(turn.parent, before)
                numbers[turn] = {}
                for name in GROWING_LISTS:
                    numbers[turn][name] = table.add(getattr(turn, name), numbers[base][name] if base else None)
                    vars(turn).pop(name, None)
                vars(turn)["_compact"] = table, numbers[turn]
                by_id[turn.id] = turn
            before = turn


def training_reward(scored: Reply) -> float:
    """The number that a reply's advantage is computed from."""
    assert scored.reward is not None
    return scored.reward if scored.credit is None else scored.credit


@dataclass(frozen=True)
class Execution:
    """How a program ended in the sandbox. If it exceeded a limit, it has neither files nor figures."""

    status: Status
    exit_code: int
    """Negative for a signal."""
    stdout: str
    stderr: str
    files: dict[str, bytes] = field(default_factory=dict)
    """Those that it wrote or changed, by relative path."""
    figures: list[bytes] = field(default_factory=list)
    """If it is "ok": a PNG of each Matplotlib figure in which some data can be seen."""


@dataclass(frozen=True)
class BertScore:
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Health:
    """What a replica that works says in its health check."""

    outage: str | None = None
    """Why the server behind it is down, if it is."""
    load: float = 0.0
    """How many replicas its work would fill, if it knows of a limit beside its slots. Above 1, work queues in it."""


@dataclass
class Usage:
    """How one frozen model served an episode. `+=` adds another to it."""

    calls: int = 0
    """Answers asked for, less those that were `reused`."""
    reused: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    latencies_s: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    votes: Counter[str] = field(default_factory=Counter)
    """Of a pairwise judge, by "A", "B", "abstained", "orders agreed" and "orders differed"."""
    judged: list[Reply] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, answers: ChatResult) -> None:
        if answers.is_reused:
            self.reused += len(answers.completions)
            return
        self.calls += len(answers.completions)
        self.prompt_tokens += answers.prompt_tokens
        self.completion_tokens += answers.completion_tokens
        self.latencies_s.append(answers.latency_s)
        self.notes = list(answers.notes)

    def __iadd__(self, other: Usage) -> Self:
        """In place, as copying the lists for each of a step's episodes would take quadratic time."""
        for name in (it.name for it in fields(self)):
            setattr(self, name, operator.iadd(getattr(self, name), getattr(other, name)))
        return self


@dataclass
class Episode:
    """The replies that a task returned for one row."""

    id: str
    row_id: str
    row: Row
    replies: list[Reply]
    counts: Counter[str] = field(default_factory=Counter)
    answers: int = 0
    """How often a frozen model answered the task directly, not as a judge."""
    failure: str | None = None
    """The failed call that cut the rollout short."""
    usage: dict[str, Usage] = field(default_factory=dict)
    source: str = ""
    """The key of the row's source, such as `data.train.math`, if there are named ones."""
    cached_tokens: Counter[str] = field(default_factory=Counter)
    """By pool of engines, the prompt tokens that were not computed again. Each completion counts its prompt."""
    prefill_tokens: Counter[str] = field(default_factory=Counter)
    """Likewise, those that were computed."""
    identity: str = ""
    """A digest of what its row asks, whatever the row's spelling or place."""

    def __getstate__(self) -> dict[str, Any]:
        compact_earlier_turns(self.replies)
        return vars(self)


class ForwardOutput(NamedTuple):
    """A learner's forward pass over one example. Each array is [trained tokens], and zeros if it does not apply."""

    logprobs: np.ndarray
    reference_logprobs: np.ndarray
    values: np.ndarray


class TokenTargets(NamedTuple):
    """Each array is [trained tokens]. The old ones are from before the step's first update."""

    advantages: np.ndarray
    old_logprobs: np.ndarray
    old_values: np.ndarray
    returns: np.ndarray


@dataclass(frozen=True)
class Example:
    """One sequence to train on: a prompt, then the tokens that get a loss, perhaps with observations between them."""

    ids: np.ndarray
    prompt_length: int
    advantage: float = 1.0
    sampler_logprobs: np.ndarray | None = None
    """[trained tokens], under the distribution that the sampler drew from. None if it did not sample this sequence."""
    temperature: float = 1.0
    min_tokens: int = 0
    reward: float = 0.0
    """The reply's training reward, from which PPO and REINFORCE++ compute `targets`."""
    max_tokens: int = 1
    """The most tokens that the reply was allowed."""
    observations: tuple[tuple[int, int], ...] = ()
    """Where each starts and ends in `ids`. They get no loss."""
    targets: TokenTargets | None = None
    """For PPO and REINFORCE++, whose advantages differ from token to token."""
    teacher_advantages: np.ndarray | None = None
    """[trained tokens]; in distillation, what is added to each token's advantage."""
    group: int = 0
    """The same for the replies to one prompt."""
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @property
    def needs_replay(self) -> bool:
        """Whether `sampler_logprobs` are from a truncated or penalised distribution, which the loss's is not."""
        is_plain = self.top_k == 0 and self.top_p == 1 and self.repetition_penalty == 1
        return self.sampler_logprobs is not None and not is_plain

    @property
    def has_token_advantages(self) -> bool:
        return self.targets is not None

    @property
    def turns(self) -> list[range]:
        """The positions in `ids` that get a loss."""
        bounds = [self.prompt_length, *(bound for span in self.observations for bound in span), len(self.ids)]
        return list(map(range, bounds[::2], bounds[1::2]))

    @property
    def trained_tokens(self) -> int:
        return len(self.ids) - self.prompt_length - sum(end - start for start, end in self.observations)


@dataclass(frozen=True)
class Batch:
    """One model's work for one step."""

    kind: Literal["sft", "weighted_sft", "rl"]
    """A weighted_sft batch multiplies each example's loss by its `advantage`."""
    examples: list[Example]
    lr: float
    kl_coef: float | None = None
    """None takes `kl.coef`."""
    step: int = 0
    """The SFT step, which seeds LoRA's dropout. Unused in RL."""
    metrics: dict[str, float] = field(default_factory=dict)
    """What was measured in making it, such as a KL that went into the rewards."""


class VerdictFormat(Protocol):
    """The shape that a judge's answer must have, such as a rubric's JSON or a vote's box."""

    def pattern(self, max_tokens: int) -> str:
        """A regular expression. Every text that matches it is a verdict, and fits in `max_tokens`."""

    def schema(self) -> dict[str, Any] | None:
        """A JSON schema, if the verdict is JSON."""

    def fault(self, answer: str) -> str | None:
        """Why `answer` is no verdict, or None."""
