"""What the driver does while a judge gives no verdicts. An outage must train nothing.

If the judge is down, its client holds the calls (`raylrl.actors.remote.retry`), and the next step waits. If it is up
and its verdicts are of no use, steps make no update: training only on the replies that need no verdict would teach the
model to avoid the judge. Either ends the run if it lasts.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import CAUSED_BY_OUTAGE, RunError
from raylrl.records import SET_ASIDE, Episode, Reply


class OutageWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cause: str | None = None
        self._is_silent = False  # The judge did not answer at all. That lasts until it does.
        self._steps_held = 0
        self._has_trained = False
        self._down_since: dict[str, float] = {}
        self._judges_are_up = asyncio.Event()
        self._judges_are_up.set()
        self.last_seen_at = -math.inf
        """When any pool was last seen to answer no request."""

    def observe(self, outages: Mapping[str, str], policies: Collection[str]) -> None:
        """`outages` has the cause for each pool that is down now. Raises if a remote judge has been for too long."""
        models, limit_s, now = self._settings.models, self._settings.judge_outage_s, time.monotonic()
        self.last_seen_at = now if outages else self.last_seen_at
        down = {name: it for name, it in outages.items() if name in models and name not in policies}
        for name in self._down_since.keys() - down.keys():
            say(f"{name} answers again, after {now - self._down_since.pop(name):.0f} s.")
        for name, cause in down.items():
            if name not in self._down_since:
                say(f"{name} is down: {cause.rstrip('.')}. Episodes wait, and no step is taken.")
            if now - self._down_since.setdefault(name, now) > limit_s and models[name].url:
                raise RunError(f"{name} has been down for {limit_s:g} s (judge_outage_s): {cause.rstrip('.')}.")
        (self._judges_are_up.clear if down else self._judges_are_up.set)()

    async def until_judges_are_up(self) -> None:
        await self._judges_are_up.wait()

    def record_step(self, episodes: Sequence[Episode]) -> str | None:
        """Call it once for each step. Returns why its episodes must not be trained on, if they must not."""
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

    def check_not_lasting(self, *, at_last_step: bool) -> None:
        ends_in_outage = at_last_step and (self._is_silent or not self._has_trained)
        if self._steps_held >= self._settings.judge_outage_steps or ends_in_outage:
            raise RunError(f"The last {self._steps_held} steps made no update, because {self._cause}.")

    def _has_verdict(self, reply: Reply) -> bool:
        unreadable_counts = self._settings.on_judge_failure == "zero"
        is_new = reply.verdict is not None and not reply.is_verdict_reused  # An old one says nothing of the judge now.
        return is_new and (unreadable_counts or not reply.judge_failure)


def _answers_directly(episodes: Sequence[Episode]) -> bool:
    """Whether a judge that the task samples directly has answered. A simulated user's answers do not hide failures."""
    whole = [episode for episode in episodes if not episode.failure]
    return any(it.answers for it in whole) and not any(reply.judge_failure for it in whole for reply in it.replies)


def _is_replay(episodes: Sequence[Episode]) -> bool:
    """Whether the step mostly reused stored verdicts, and failed only on inputs that the judge never could answer."""
    usages = [usage for episode in episodes for usage in episode.usage.values()]
    failures = sum((usage.failures for usage in usages), Counter[str]())
    return (
        bool(failures) and not failures.keys() & CAUSED_BY_OUTAGE and sum(it.reused for it in usages) > failures.total()
    )
