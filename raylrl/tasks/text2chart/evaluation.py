"""The published evaluation: the error ratio, and similarities to the references. The libraries load on first use."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from raylrl import Episode


class _NoSynonyms:
    """Stands in for WordNet, which NLTK would have to download, and which says little about code."""

    def synsets(self, word: str) -> list[object]:
        return []


def code_similarities(code: str, reference: str) -> dict[str, float]:
    from codebleu import calc_codebleu
    from nltk.translate.meteor_score import single_meteor_score

    logging.getLogger().addFilter(_is_not_about_data_flow)
    tokens, reference_tokens = (re.findall(r"\w+|[^\w\s]", it) for it in (code, reference))
    return {
        "meteor": single_meteor_score(reference_tokens, tokens, wordnet=_NoSynonyms()),
        "codebleu": calc_codebleu([reference], [code], lang="python")["codebleu"],
    }


def _is_not_about_data_flow(record: logging.LogRecord) -> bool:
    """codebleu warns of each reference that assigns no variable."""
    return "reference data-flows" not in record.getMessage()


def description_similarities(description: str, reference: str) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    scores = RougeScorer(["rouge1", "rougeL"]).score(reference, description)
    return {"rouge_1": scores["rouge1"].fmeasure, "rouge_l": scores["rougeL"].fmeasure}


def error_ratios(results: Sequence[Episode]) -> dict[str, float]:
    """By category. A program that could not be run counts in none."""
    errors: dict[str, list[float]] = defaultdict(list)
    for episode in results:
        category = re.sub(r"\W+", "_", (episode.row.get("plot-category") or "").lower()).strip("_")
        if category:
            errors[category] += [it.metrics["error_ratio"] for it in episode.replies if "error_ratio" in it.metrics]
    return {f"error_ratio/{category}": fmean(each) for category, each in sorted(errors.items()) if each}
