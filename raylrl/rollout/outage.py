"""Holds back updates while the judge is up, and yet gives no usable verdicts.

Replies that need no verdict are still scored then. Training on those alone would teach the model to avoid
the judge.
"""

from collections import Counter
from collections.abc import Sequence

from raylrl.config.settings import Settings
from raylrl.errors import UNREACHABLE, RunError
from raylrl.records import SET_ASIDE, Episode, Reply


class OutageWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cause: str | None = None
        self._is_silent = False  # The judge did not answer at all. That lasts until it does.
        self._steps_held = 0
        self._has_trained = False

    def cause(self, episodes: Sequence[Episode]) -> str | None:
        """Why these episodes must not be trained on, if they must not. Call it once for each step."""
        episodes = [it for it in episodes if not it.counts[SET_ASIDE]]
        replies = [reply for episode in episodes for reply in episode.replies]
        failures = [reply.judge_failure for reply in replies if reply.judge_failure]
        if all(episode.failure for episode in episodes):
            failures += [str(episode.failure) for episode in episodes]
        if any(map(self._has_verdict, replies)) or _answers_directly(episodes) or _is_replay(episodes):
            self._cause, self._is_silent = None, False
        elif failures:
            self._cause = f"no usable verdict or answer came: {Counter(failures).most_common(1)[0][0]}"
            was_asked = any(it.usage for it in episodes) or any(it.judge_failure for it in replies)
            self._is_silent = was_asked and all(reply.verdict is None or reply.is_verdict_reused for reply in replies)
        elif not self._is_silent:
            self._cause = None
        self._steps_held = self._steps_held + 1 if self._cause else 0
        self._has_trained |= not self._cause
        return self._cause

    def end_if_lasting(self, *, at_last_step: bool) -> None:
        ends_in_outage = at_last_step and (self._is_silent or not self._has_trained)
        if self._steps_held >= self._settings.judge_outage_steps or ends_in_outage:
            raise RunError(f"The last {self._steps_held} steps made no update, because {self._cause}.")

    def _has_verdict(self, reply: Reply) -> bool:
        unreadable_counts = self._settings.on_judge_failure == "zero"
        is_new = reply.verdict is not None and not reply.is_verdict_reused  # An old one says nothing of the judge now.
        return is_new and (unreadable_counts or not reply.judge_failure)


def _answers_directly(episodes: Sequence[Episode]) -> bool:
    """For a task that samples its judge by hand. A simulated user's answers say nothing of a judge that fails."""
    whole = [episode for episode in episodes if not episode.failure]
    return any(it.answers for it in whole) and not any(reply.judge_failure for it in whole for reply in it.replies)


def _is_replay(episodes: Sequence[Episode]) -> bool:
    """Kept verdicts, beside the same few inputs on which the judge fails every time."""
    usages = [usage for episode in episodes for usage in episode.usage.values()]
    failures = sum((usage.failures for usage in usages), Counter[str]())
    return bool(failures) and not failures.keys() & UNREACHABLE and sum(it.reused for it in usages) > failures.total()
