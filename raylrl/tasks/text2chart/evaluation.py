"""The metrics of the Text2Chart paper: the share of programs that fail, and similarities to the references.

In this task, one model writes a plotting program from a chart's description, and another describes that program.
The libraries for these metrics are imported on first use, as only an evaluation needs them.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from raylrl import Episode

CODE_TOKEN = re.compile(r"\w+|[^\w\s]")  # A word, or a single punctuation mark.


class _NoSynonyms:
    """Stands in for WordNet, which NLTK would have to download, and which says little about code."""

    def synsets(self, word: str) -> list[object]:
        return []


def code_similarities(code: str, reference: str) -> dict[str, float]:
    """Returns the METEOR and CodeBLEU scores of a program against the reference program."""
    from codebleu import calc_codebleu
    from nltk.translate.meteor_score import single_meteor_score

    logging.getLogger().addFilter(_is_not_about_data_flow)
    tokens = CODE_TOKEN.findall(code)
    reference_tokens = CODE_TOKEN.findall(reference)
    return {
        "meteor": single_meteor_score(reference_tokens, tokens, wordnet=_NoSynonyms()),
        "codebleu": calc_codebleu([reference], [code], lang="python")["codebleu"],
    }


def _is_not_about_data_flow(record: logging.LogRecord) -> bool:
    """Filters out the warning that codebleu logs for each reference that assigns no variable."""
    return "reference data-flows" not in record.getMessage()


def description_similarities(description: str, reference: str) -> dict[str, float]:
    """Returns the ROUGE-1 and ROUGE-L F-scores of a description against the reference description."""
    from rouge_score.rouge_scorer import RougeScorer

    scores = RougeScorer(["rouge1", "rougeL"]).score(reference, description)
    return {"rouge_1": scores["rouge1"].fmeasure, "rouge_l": scores["rougeL"].fmeasure}


def error_ratios(results: Sequence[Episode]) -> dict[str, float]:
    """Returns the share of programs that failed in each `plot-category`, under "error_ratio/CATEGORY".

    An episode holds a row and the replies to it. A program that the sandbox could not run at all has no "error_ratio"
    among its metrics, and is not counted.
    """
    failures_by_category: dict[str, list[float]] = defaultdict(list)
    for episode in results:
        category_label = episode.row.get("plot-category") or ""
        category = re.sub(r"\W+", "_", category_label.lower()).strip("_")  # "3D Plots" becomes "3d_plots".
        if not category:
            continue
        for reply in episode.replies:
            if "error_ratio" in reply.metrics:  # For one program, this is 1 if it failed, and 0 if it ran to its end.
                failures_by_category[category].append(reply.metrics["error_ratio"])
    return {f"error_ratio/{category}": fmean(failures) for category, failures in sorted(failures_by_category.items())}
