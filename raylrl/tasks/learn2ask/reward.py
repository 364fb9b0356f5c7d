"""The reward, from its three parts: the decision (a), the question's content (c) and its format (f)."""

from dataclasses import dataclass

from raylrl.tasks.learn2ask.settings import FusionMode, TrainMode

STOP = "<stop />"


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
