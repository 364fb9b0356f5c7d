"""The published evaluation table. Each metric is a mean over samples."""

from collections.abc import Sequence
from statistics import fmean

from raylrl import Episode
from raylrl.tasks.learn2ask.reward import Scores


def evaluation_table(results: Sequence[Episode]) -> dict[str, float]:
    """Decisions need no judge, so they count even where it failed. A metric with no samples is left out."""
    samples = [(episode.row["decision_truth"], reply.metrics) for episode in results for reply in episode.replies]
    scored = [
        (truth, Scores(parts["action_score"], parts["content_score"], parts["format_score"]))
        for truth, parts in samples
        if "content_score" in parts
    ]
    asked = [scores for truth, scores in scored if truth == "continue"]
    columns: dict[str, Sequence[float]] = {
        "content": [it.content for it in asked],
        "content_hit_rate": [it.content == 1 for it in asked],
        "content_when_correct": [it.content for it in asked if it.action],
        "content_hit_rate_when_correct": [it.content == 1 for it in asked if it.action],
        "continue_accuracy": [parts["action_score"] for truth, parts in samples if truth == "continue"],
        "stop_accuracy": [parts["action_score"] for truth, parts in samples if truth == "stop"],
        "decision_accuracy": [parts["action_score"] for _, parts in samples],
        "format": [scores.format for _, scores in scored],
        "default_reward": [scores.reward("Ra+Rs", "default") for _, scores in scored],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
