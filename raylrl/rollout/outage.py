"""Holds back updates while the judge gives no verdicts.

Replies that need no verdict are still scored in an outage. Training on those alone would teach the model to avoid
the judge.
"""

from collections import Counter
from collections.abc import Sequence

from raylrl.config.settings import Settings
from raylrl.records import Episode, Reply


class OutageWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._steps_held = 0
        self._steps_allowed = 0
        self.cause: str | None = None
        """Why updates are being held back. An outage lasts until the next good verdict."""

    def observe(self, episodes: Sequence[Episode]) -> None:
        """Call once for each step, before its update."""
        replies = [reply for episode in episodes for reply in episode.replies]
        failures = Counter(reply.judge_failure for reply in replies if reply.judge_failure)
        if any(map(self._has_verdict, replies)):
            self.cause = None
        elif failures:
            self.cause = f"the judge gave no usable verdict: {failures.most_common(1)[0][0]}"
        self._steps_held = self._steps_held + 1 if self.cause else 0
        self._steps_allowed += not self.cause

    def is_fatal(self, *, at_last_step: bool) -> bool:
        never_trained = at_last_step and not self._steps_allowed
        return self._steps_held >= self._settings.judge_outage_steps or never_trained

    def _has_verdict(self, reply: Reply) -> bool:
        unreadable_counts = self._settings.on_judge_failure == "zero"
        return reply.verdict is not None and (unreadable_counts or not reply.judge_failure)
