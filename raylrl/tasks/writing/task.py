"""What the tasks `tldr` and `arxiv` share: two agents each write a text about one source, and share one reward.

The agents are trained with MAGRPO, by `joint_rollout`. A joint action is a pair of texts, one from each agent. The
source is the post or abstract that they write about. A baseline is a way to get the two texts from untrained models,
which an evaluation scores for comparison.

`self.prompts`, which `Task` provides, holds the texts of the task's instructions by name. A *request* is the text of a
user's message, made from the source and some of those instructions. A reply's `answer` is its text without any
reasoning.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from raylrl import Context, Episode, JointAction, Message, Reply, Row, Task, Unread, joint_rollout
from raylrl.tasks.writing import baselines
from raylrl.tasks.writing.requests import AGENTS, first_requests, revision_requests
from raylrl.tasks.writing.reward import pair_metrics
from raylrl.tasks.writing.settings import WritingSettings


class Writing(Task, ABC):
    settings_type = WritingSettings
    settings: WritingSettings
    policies = AGENTS
    # `Task.judges` lists every frozen language model that a task may call. These judge nothing: they write baselines.
    judges = (baselines.SINGLE_MODEL, *baselines.UNTRAINED_AGENTS)

    @abstractmethod
    def source(self, row: Row) -> str:
        """Returns the text that the agents write about."""

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        async def score(action: JointAction) -> None:
            action.metrics = self._measure(_texts_of(action))
            action.reward = self._reward(action.metrics)

        async def next_requests(action: JointAction) -> dict[str, str]:
            requests = revision_requests(self.source(row), drafts=_texts_of(action), prompts=self.prompts)
            return dict(zip(AGENTS, requests, strict=True))

        return await joint_rollout(
            ctx,
            self.first_prompts(row),
            score,
            joint_mode=self.settings.joint_mode,  # This pairs the agents' samples by index, or in every combination.
            turns=self.settings.turns,
            transition=next_requests,
            stop_above=self.settings.early_termination_threshold,  # A mean reward above this ends the turns.
            discount=self.settings.discount,
        )

    def _measure(self, texts: list[str]) -> dict[str, float]:
        """Returns the metrics of a pair of texts."""
        first_text, second_text = texts
        return pair_metrics(first_text, second_text, self.settings.reward)

    def _reward(self, metrics: dict[str, float]) -> float:
        """Returns the pair's reward.

        A pair is scored on four things in order: its word counts, its ratio of lengths, its ratio of distinct words and
        its coherence. The gated total sums those scores, and stops at the first test that the pair fails.
        """
        return metrics["gated_total_reward"] * self.settings.reward.scale + self.settings.reward.shift

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        """Returns, for each agent, a conversation that holds only its first request."""
        requests = first_requests(self.source(row), self.prompts)
        messages_by_agent = {}
        for agent, request in zip(AGENTS, requests, strict=True):
            messages_by_agent[agent] = [{"role": "user", "content": request}]
        return messages_by_agent

    def asked_in(self, row: Row) -> object:
        """Returns what identifies the row. Rows with the same source count as the same row."""
        return self.source(row)

    def frozen_models(self) -> list[str]:
        """Returns the untrained models that the chosen baselines need."""
        names: list[str] = []
        for baseline in self.settings.baselines:
            needed_models = [baselines.SINGLE_MODEL] if baseline == "single" else baselines.UNTRAINED_AGENTS
            names += [name for name in needed_models if name not in names]
        return names

    def unread_settings(self, command: str) -> list[Unread]:
        """Returns the settings that would have no effect.

        Each `Unread` lists some such settings. To set one is an error only if its `Unread` has a refusal, which is the
        error's message. `causes` are the settings that make it ineffective.
        """
        unread = []
        if self.settings.turns == 1:
            refusal = "the agents have one turn. Set turns to 2 or more."
            unread.append(Unread(["discount", "early_termination_threshold"], refusal, causes=["turns"]))
        if not self.settings.baselines:
            unread.append(Unread([f"models.{name}" for name in self.judges]))
        return unread

    async def evaluate(self, row: Row, ctx: Context) -> list[Reply]:
        """Returns the agents' final texts, without the drafts that they revised, and then each baseline's replies."""
        all_replies = await self.rollout(row, ctx)
        draft_ids = {reply.parent for reply in all_replies}  # A revision's `parent` is the id of its draft.
        results = [reply for reply in all_replies if reply.id not in draft_ids]
        for baseline in self.settings.baselines:
            baseline_replies, texts = await baselines.write_texts(baseline, self.source(row), self.prompts, ctx)
            for reply in baseline_replies:
                reply.metrics = self._measure(texts)
                reply.info["baseline"] = baseline
                reply.reward = self._reward(reply.metrics)
            results += baseline_replies
        return results

    def summarize(self, results: Sequence[Episode]) -> dict[str, float]:
        """Returns the mean of each metric. A baseline's metrics are kept apart, under "baseline/NAME/"."""
        values_by_name = defaultdict(list)
        for episode in results:
            for reply in episode.replies:
                prefix = f"baseline/{reply.info['baseline']}/" if "baseline" in reply.info else ""
                for name, value in reply.metrics.items():
                    values_by_name[prefix + name].append(value)
        return {name: fmean(values) for name, values in values_by_name.items()}


def _texts_of(action: JointAction) -> list[str]:
    return [reply.answer for reply in action.replies.values()]


def joined_nonempty_text(value: object, field: str) -> str:
    """Returns `value` as one text, with a list of sentences joined by spaces.

    Raises `ValueError`, which names `field`, if the value is empty, or is neither a text nor a list of texts.
    """
    if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
        value = " ".join(value)
    if not isinstance(value, str):
        raise ValueError(f"{field} is {value!r:.60}; expected text")
    if not value.strip():
        raise ValueError(f"{field} is empty")
    return value


def check_is_nonempty_text(value: object, field: str) -> None:
    """Raises `ValueError` for any value that `joined_nonempty_text` refuses."""
    joined_nonempty_text(value, field)
