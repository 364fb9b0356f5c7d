"""Computes the evaluation table of the Learn2Ask paper. Each metric is a mean over the policy's replies.

In each row, the policy either asks the patient a question or stops. The row's `decision_truth` is "continue" if a
question was due, and otherwise "stop". A reply has three scores from 0 to 1: `action` for deciding rightly, `content`
for asking about something that the patient went on to disclose, and `format` for asking exactly one question.
"""

from collections.abc import Sequence
from statistics import fmean

from raylrl import Episode
from raylrl.tasks.learn2ask.reward import Scores


def evaluation_table(results: Sequence[Episode]) -> dict[str, float]:
    """Returns the table's metrics by name. A metric that no reply counts toward is left out.

    The decision to ask or to stop needs no judge, so it counts even for a reply on which the judge failed.
    """
    all_decisions = []
    decisions_by_truth: dict[str, list[float]] = {"continue": [], "stop": []}
    all_scores = []
    scores_where_question_was_due = []
    for episode in results:
        for reply in episode.replies:
            decision_truth = episode.row["decision_truth"]
            action_score = reply.metrics["action_score"]
            all_decisions.append(action_score)
            if decision_truth in decisions_by_truth:
                decisions_by_truth[decision_truth].append(action_score)
            if "content_score" not in reply.metrics:  # The judge failed.
                continue
            scores = Scores(action_score, reply.metrics["content_score"], reply.metrics["format_score"])
            all_scores.append(scores)
            if decision_truth == "continue":
                scores_where_question_was_due.append(scores)

    content_scores = [scores.content for scores in scores_where_question_was_due]
    content_scores_when_correct = [scores.content for scores in scores_where_question_was_due if scores.action]
    values_by_metric: dict[str, Sequence[float]] = {
        "content": content_scores,
        "content_hit_rate": [score == 1 for score in content_scores],
        "content_when_correct": content_scores_when_correct,
        "content_hit_rate_when_correct": [score == 1 for score in content_scores_when_correct],
        "continue_accuracy": decisions_by_truth["continue"],
        "stop_accuracy": decisions_by_truth["stop"],
        "decision_accuracy": all_decisions,
        "format": [scores.format for scores in all_scores],
        # The paper's main reward, whatever the run trains with: action * (1 + 2 * content) + format.
        "default_reward": [scores.reward(train_mode="Ra+Rs", fusion_mode="default") for scores in all_scores],
    }
    return {metric: fmean(values) for metric, values in values_by_metric.items() if values}
