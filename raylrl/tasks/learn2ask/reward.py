"""The reward, from its three parts: the decision (a), the question's content (c) and its format (f)."""

import re
from dataclasses import dataclass

from raylrl.tasks.learn2ask.settings import FusionMode, TrainMode

# Cosines of all-MiniLM-L6-v2: an unrelated question lies below the first, and one on target above the second.
UNRELATED, ON_TARGET = 0.15, 0.5
STOP = "<stop />"


def reference_items(info_truth: str | None) -> list[str]:
    return [item for item in (info_truth or "").split(", ") if item.strip()]


def content_score(similarities: list[float]) -> float:
    """With `format_score`, it stands in for the judge where there is no LLM."""
    best = max(similarities, default=0.0)
    return min(max((best - UNRELATED) / (ON_TARGET - UNRELATED), 0.0), 1.0)


def format_score(response: str) -> float:
    questions = len(re.findall(r"\w[^\w?]*\?", response))
    return {1: 1.0, 2: 0.5}.get(questions, 0.0)


@dataclass(frozen=True)
class Scores:
    action: float
    content: float
    format: float

    def reward(self, train_mode: TrainMode, fusion_mode: FusionMode) -> float:
        if train_mode == "Ra":
            return 2 * self.content + self.format
        if train_mode == "Rs":
            return 3 * self.action + self.format
        if fusion_mode == "sum":
            return self.action + self.content + self.format
        return self.action * (1 + 2 * self.content) + self.format


def scores_by_rule(response: str, decision_truth: str | None) -> Scores | None:
    """None for the one case that needs a judge: a question, where one was due."""
    if (STOP in response) != (decision_truth == "stop"):
        return Scores(0.0, 0.0, 0.0)
    if decision_truth == "stop":
        return Scores(1.0, 1.0, float(response.strip() == STOP))
    return None if response.strip() else Scores(1.0, 0.0, 0.0)
