"""What the two writing tasks share: two agents each write a text about one source, and share one reward."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from raylrl import Context, Episode, JointAction, Message, Reply, Row, Task, Unread, joint_rollout
from raylrl.tasks.writing import baselines
from raylrl.tasks.writing.requests import AGENTS, first_requests, revision_requests
from raylrl.tasks.writing.reward import measure
from raylrl.tasks.writing.settings import WritingSettings


class Writing(Task, ABC):
    settings_type = WritingSettings
    settings: WritingSettings
    policies = AGENTS
    judges = ("single", *baselines.UNTRAINED)

    @abstractmethod
    def source(self, row: Row) -> str:
        """The text to write about."""

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        async def score(action: JointAction) -> None:
            action.metrics = self._measure([reply.answer for reply in action.replies.values()])
            action.reward = self._reward(action.metrics)

        async def revise(action: JointAction) -> dict[str, str]:
            drafts = [reply.answer for reply in action.replies.values()]
            return dict(zip(AGENTS, revision_requests(self.source(row), drafts, self.prompts), strict=True))

        return await joint_rollout(
            ctx,
            self.first_prompts(row),
            score,
            joint_mode=self.settings.joint_mode,
            turns=self.settings.turns,
            transition=revise,
            stop_above=self.settings.early_termination_threshold,
            discount=self.settings.discount,
        )

    def _measure(self, texts: list[str]) -> dict[str, float]:
        return measure(texts[0], texts[1], self.settings.reward)

    def _reward(self, metrics: dict[str, float]) -> float:
        return metrics["gated_total_reward"] * self.settings.reward.scale + self.settings.reward.shift

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        requests = zip(AGENTS, first_requests(self.source(row), self.prompts), strict=True)
        return {agent: [{"role": "user", "content": request}] for agent, request in requests}

    def asked_in(self, row: Row) -> object:
        return self.source(row)

    def frozen_models(self) -> list[str]:
        needs = (["single"] if it == "single" else baselines.UNTRAINED for it in self.settings.baselines)
        return list(dict.fromkeys(name for names in needs for name in names))

    def unread_settings(self, command: str) -> list[Unread]:
        unread = []
        if self.settings.turns == 1:
            refusal = "the agents have one turn. Set turns to 2 or more."
            unread.append(Unread(["discount", "early_termination_threshold"], refusal, ["turns"]))
        if not self.settings.baselines:
            unread.append(Unread([f"models.{name}" for name in self.judges]))
        return unread

    async def evaluate(self, row: Row, ctx: Context) -> list[Reply]:
        replies = await self.rollout(row, ctx)
        drafts = {reply.parent for reply in replies}
        replies = [reply for reply in replies if reply.id not in drafts]
        for baseline in self.settings.baselines:
            written, texts = await baselines.write(baseline, self.source(row), self.prompts, ctx)
            for reply in written:
                reply.metrics, reply.info["baseline"] = self._measure(texts), baseline
                reply.reward = self._reward(reply.metrics)
            replies += written
        return replies

    def summarize(self, results: Sequence[Episode]) -> dict[str, float]:
        values = defaultdict(list)
        for reply in (it for episode in results for it in episode.replies):
            prefix = f"baseline/{reply.info['baseline']}/" if "baseline" in reply.info else ""
            for name, value in reply.metrics.items():
                values[prefix + name].append(value)
        return {name: fmean(each) for name, each in values.items()}


def required_text(value: object, field: str) -> str:
    """Text, or a list of sentences joined."""
    if isinstance(value, list) and all(isinstance(it, str) for it in value):
        value = " ".join(value)
    if not isinstance(value, str):
        raise ValueError(f"{field} is {value!r:.60}; expected text")
    if not value.strip():
        raise ValueError(f"{field} is empty")
    return value
