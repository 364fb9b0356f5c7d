"""Learn2Ask's reward, which has three parts: the decision to ask or to stop, the question's content, and its format.

The policy plays a doctor, and each row is a real consultation up to some turn. A judge model scores a question's
content and format. In a run without a judge, `content_score` and `format_score` stand in for it.
"""

import re
from dataclasses import dataclass

from raylrl.tasks.learn2ask.settings import FusionMode, TrainMode

STOP_TAG = "<stop />"  # The reply with which the policy ends the consultation.
QUESTION_END = re.compile(r"\w[^\w?]*\?")  # A question mark after a word, so that "???" ends only one question.
FORMAT_SCORE_BY_QUESTION_COUNT = {1: 1.0, 2: 0.5}
# These suit the encoder all-MiniLM-L6-v2.
UNRELATED_COSINE = 0.15  # A question that has nothing to do with a fact has a lower cosine with it than this.
ON_TARGET_COSINE = 0.5  # A question that asks for a fact has a higher cosine with it than this.


@dataclass(frozen=True)
class Scores:
    """The three parts of a reply's reward. Each is from 0 to 1."""

    action: float
    """1 if the reply rightly asked or rightly stopped, and otherwise 0."""
    content: float
    """How directly the question asks for something that the patient went on to disclose."""
    format: float
    """1 for exactly one question, or for the stop tag alone."""

    def reward(self, train_mode: TrainMode, fusion_mode: FusionMode) -> float:
        """Combines the parts into one reward.

        In the paper's terms, Ra rewards what is asked, Rs rewards when to stop, and "Ra+Rs" rewards both. `fusion_mode`
        matters only for "Ra+Rs". Unless it is "sum", content counts only if the decision was right.
        """
        if train_mode == "Ra":
            return 2 * self.content + self.format
        if train_mode == "Rs":
            return 3 * self.action + self.format
        if fusion_mode == "sum":
            return self.action + self.content + self.format
        return self.action * (1 + 2 * self.content) + self.format


def scores_by_rule(response: str, decision_truth: str | None) -> Scores | None:
    """Returns the scores of a response that needs no judge, or None if it rightly asks a question, which needs one.

    `decision_truth` is the row's label: "stop" if the policy should stop, and otherwise "continue".
    """
    has_stopped = STOP_TAG in response
    should_stop = decision_truth == "stop"
    if has_stopped != should_stop:
        return Scores(action=0.0, content=0.0, format=0.0)
    if should_stop:
        is_tag_alone = response.strip() == STOP_TAG
        return Scores(action=1.0, content=1.0, format=float(is_tag_alone))
    if not response.strip():
        return Scores(action=1.0, content=0.0, format=0.0)
    return None


def split_facts(info_truth: str | None) -> list[str]:
    """Splits a row's `info_truth` into the separate facts that the patient disclosed."""
    items = (info_truth or "").split(", ")
    return [item for item in items if item.strip()]


def content_score(similarities: list[float]) -> float:
    """Stands in for the judge's content score, given the question's cosine with each fact that was disclosed.

    The score rises in a straight line from 0 at `UNRELATED_COSINE` to 1 at `ON_TARGET_COSINE`.
    """
    best_cosine = max(similarities, default=0.0)
    score = (best_cosine - UNRELATED_COSINE) / (ON_TARGET_COSINE - UNRELATED_COSINE)
    return min(max(score, 0.0), 1.0)


def format_score(response: str) -> float:
    """Stands in for the judge's format score: 1 for one question, 0.5 for two, and 0 for none or for more."""
    question_count = len(QUESTION_END.findall(response))
    return FORMAT_SCORE_BY_QUESTION_COUNT.get(question_count, 0.0)
