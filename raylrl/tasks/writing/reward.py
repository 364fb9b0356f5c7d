"""The reward for a pair of texts that two models write together, from the MAGRPO paper (arXiv 2508.04652).

The reward has four levels. The first three are gates: a pair that fails one earns nothing from the later levels.

1. Both texts have an allowed number of words.
2. The second text is longer than the first by the right ratio, in characters.
3. The second text has more distinct words than the first by the right ratio.
4. The texts use transition words, such as "however", and share some vocabulary.

A `Band` is four ascending ratios: where a score starts to rise, reaches 1, starts to fall, and is back at 0.
"""

import math
import re
from pathlib import Path

import yaml

from raylrl.tasks.writing.settings import Band, RewardSettings

_WORD_LISTS = yaml.safe_load(Path(__file__).with_name("words.yaml").read_text("utf-8"))
STOP_WORDS = frozenset(_WORD_LISTS["stop_words"])
TRANSITIONS_BY_KIND: dict[str, list[str]] = _WORD_LISTS["transitions"]  # The kinds include "concession".

WORD_COUNT_REWARD = 0.5
VOCABULARY_WEIGHT = 0.5
TRANSITION_WEIGHT = 0.4
OVERLAP_WEIGHT = 0.6
FIRST_TRANSITION_KIND_SCORE = 0.4
FURTHER_TRANSITION_KIND_SCORE = 0.05


def pair_metrics(first: str, second: str, settings: RewardSettings) -> dict[str, float]:
    """Returns the metrics of a pair of texts, of which "gated_total_reward" is the reward.

    Each level's own reward, and "ungated_total_reward", are reported whether or not the earlier gates were passed.
    """
    first_word_count = len(first.split())
    second_word_count = len(second.split())
    first_vocabulary = _vocabulary(first)
    second_vocabulary = _vocabulary(second)
    length_ratio = len(second) / len(first) if first else 0.0
    vocabulary_ratio = len(second_vocabulary) / len(first_vocabulary) if first_vocabulary else 0.0
    jaccard = _jaccard(first_vocabulary - STOP_WORDS, second_vocabulary - STOP_WORDS)
    # With "both", the texts are joined with no space between them. Changing that would change the rewards.
    searched_text = first + second if settings.transitions_in == "both" else second
    transition_kinds = _count_transition_kinds(searched_text, settings.whole_words)

    level_rewards = [  # None stands for a gate that was failed.
        _word_count_reward([first_word_count, second_word_count], settings),
        _band_score(length_ratio, settings.length_ratio),
        _vocabulary_reward(vocabulary_ratio, settings),
        _coherence_reward(transition_kinds, jaccard, settings),
    ]
    gated_rewards = []
    for level_reward in level_rewards:
        if level_reward is None:
            break
        gated_rewards.append(level_reward)
    ungated_rewards = [level_reward or 0.0 for level_reward in level_rewards]

    metrics: dict[str, float] = {
        "words_0": first_word_count,
        "words_1": second_word_count,
        "characters_0": len(first),
        "characters_1": len(second),
        "distinct_words_0": len(first_vocabulary),
        "distinct_words_1": len(second_vocabulary),
        "length_ratio": length_ratio,
        "vocabulary_ratio": vocabulary_ratio,
        "jaccard": jaccard,
        "transition_kinds": transition_kinds,
    }
    for level, level_reward in enumerate(ungated_rewards, start=1):
        metrics[f"level_{level}_reward"] = level_reward
    metrics["gated_total_reward"] = sum(gated_rewards)
    metrics["ungated_total_reward"] = sum(ungated_rewards)
    return metrics


def _word_count_reward(word_counts: list[int], settings: RewardSettings) -> float | None:
    min_words, max_words = settings.words
    if all(min_words <= count <= max_words for count in word_counts):
        return WORD_COUNT_REWARD
    return None


def _vocabulary_reward(vocabulary_ratio: float, settings: RewardSettings) -> float | None:
    score = _band_score(vocabulary_ratio, settings.vocabulary_ratio)
    return None if score is None else VOCABULARY_WEIGHT * score


def _coherence_reward(transition_kinds: int, jaccard: float, settings: RewardSettings) -> float:
    transition_score = 0.0
    if transition_kinds:
        transition_score = FIRST_TRANSITION_KIND_SCORE + FURTHER_TRANSITION_KIND_SCORE * (transition_kinds - 1)
    # An overlap of `jaccard_cap` or more earns the full score.
    overlap_score = min(jaccard / settings.jaccard_cap, 1)
    return TRANSITION_WEIGHT * transition_score + OVERLAP_WEIGHT * overlap_score


def _band_score(value: float, band: Band) -> float | None:
    """Returns a score that rises from 0 to 1, stays there, and falls back to 0, between the band's four bounds.

    Returns None for a value below the first bound or above the last. A bound of None is infinity.
    """
    bounds = [_or_infinity(bound) for bound in band]
    start, full_from, full_until, end = bounds
    if not start <= value <= end:
        return None
    if value < full_from:
        return (value - start) / (full_from - start)
    if value <= full_until or end == math.inf:
        return 1.0
    return (end - value) / (end - full_until)


def _or_infinity(bound: float | None) -> float:
    return math.inf if bound is None else bound


def _vocabulary(text: str) -> set[str]:
    """Returns the text's distinct words, in lower case."""
    return set(re.findall(r"\w+", text.lower()))


def _jaccard(first_words: set[str], second_words: set[str]) -> float:
    """Returns the share of all the words that both sets have. Two empty sets count as equal."""
    all_words = first_words | second_words
    if not all_words:
        return 1.0
    return len(first_words & second_words) / len(all_words)


def _count_transition_kinds(text: str, whole_words: bool) -> int:
    """Returns how many kinds of transition the text uses. Unless `whole_words` is set, "so" is found in "also"."""
    text = text.lower()

    def occurs(phrase: str) -> bool:
        if whole_words:
            return bool(re.search(rf"\b{re.escape(phrase)}\b", text))
        return phrase in text

    kind_count = 0
    for phrases in TRANSITIONS_BY_KIND.values():
        if any(occurs(phrase) for phrase in phrases):
            kind_count += 1
    return kind_count
