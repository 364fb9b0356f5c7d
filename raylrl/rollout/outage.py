"""Decides what a run does while a judge gives no verdicts. An outage must train nothing.

There are two cases, and either ends the run if it lasts:
- The judge is down. Its client holds the calls (`raylrl.actors.remote.retry`), and the next step waits.
- The judge is up, but its verdicts are of no use. Steps then make no update, since training only on the replies that
  need no verdict would teach the model to avoid the judge.

An "episode" is all that the task produced for one row. A "verdict" is a judge's answer. A judge is "silent" if it is
asked and gives no new verdict at all. A "frozen" model is any model that is not being trained, such as a judge.
An episode's `usage` has an entry for each frozen model that it called. Its `frozen_reply_count` counts such models'
answers to the task's own prompts, as opposed to verdicts. Its `abort_reason` describes a failed call that cut it short.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import CAUSED_BY_OUTAGE, RunError
from raylrl.records import SET_ASIDE_COUNTER, Episode, Reply


class OutageWatch:
    """Tracks, in the driver, the judges that are down and the steps without a usable verdict.

    A "pool" is the replicas that serve one model, or that serve the sandbox.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

        # These fields are for a judge that is down.
        self._down_since_by_judge: dict[str, float] = {}
        self._judges_are_up = asyncio.Event()
        self._judges_are_up.set()
        self.last_outage_at = -math.inf
        """When any pool was last seen to be down, by `time.monotonic`."""

        # These fields are for steps without a usable verdict.
        self._reason_to_skip: str | None = None
        """Why the latest step must make no update, or None if it may."""
        self._is_judge_silent = False
        """Whether the judge was asked and gave no answer at all. Steps are then skipped until it answers again."""
        self._steps_skipped_in_a_row = 0
        self._has_trained = False

    def record_and_raise_if_down_too_long(self, outages: Mapping[str, str], *, exempt_models: Collection[str]) -> None:
        """Records which judges are down at present, and tells the user when a judge goes down or comes back.

        `outages` has the cause for each pool that is down, by the pool's name. Any model that is not one of the
        `exempt_models` counts as a judge. Raises if a judge behind a URL is down for longer than `judge_outage_s`.
        A judge that raylrl hosts is down only while its replicas are being replaced.
        """
        models = self._settings.models
        limit_s = self._settings.judge_outage_s
        now = time.monotonic()
        if outages:
            self.last_outage_at = now
        down_judges = {name: cause for name, cause in outages.items() if name in models and name not in exempt_models}

        for name in self._down_since_by_judge.keys() - down_judges.keys():
            down_since = self._down_since_by_judge.pop(name)
            say(f"{name} answers again, after {now - down_since:.0f} s.")
        for name, cause in down_judges.items():
            if name not in self._down_since_by_judge:
                self._down_since_by_judge[name] = now
                say(f"{name} is down: {cause.rstrip('.')}. Episodes wait, and no step is taken.")
            if models[name].url and now - self._down_since_by_judge[name] > limit_s:
                raise RunError(f"{name} has been down for {limit_s:g} s (judge_outage_s): {cause.rstrip('.')}.")

        if down_judges:
            self._judges_are_up.clear()
        else:
            self._judges_are_up.set()

    async def until_judges_are_up(self) -> None:
        """Waits until no judge is down."""
        await self._judges_are_up.wait()

    def record_step(self, episodes: Sequence[Episode]) -> str | None:
        """Returns why the step's episodes must not be trained on, or None if they may. Call it once for each step."""
        # A row that was set aside for crashing again and again says nothing of the judge.
        episodes = [episode for episode in episodes if not episode.counts[SET_ASIDE_COUNTER]]
        replies = []
        for episode in episodes:
            replies += episode.replies
        judge_failures = [reply.judge_failure for reply in replies if reply.judge_failure]
        failures = list(judge_failures)
        if all(episode.abort_reason for episode in episodes):  # Not one rollout ran to its end.
            failures += [str(episode.abort_reason) for episode in episodes]

        has_usable_verdict = any(self._has_usable_new_verdict(reply) for reply in replies)
        if has_usable_verdict or _has_direct_answers(episodes) or _mostly_reuses_verdicts(episodes):
            self._reason_to_skip = None
            self._is_judge_silent = False
        elif failures:
            commonest_failure, _ = Counter(failures).most_common(1)[0]
            self._reason_to_skip = f"no usable verdict or answer came: {commonest_failure}"
            was_judge_asked = any(episode.usage for episode in episodes) or bool(judge_failures)
            self._is_judge_silent = was_judge_asked and not any(_has_new_verdict(reply) for reply in replies)
        elif not self._is_judge_silent:  # The step needed no verdict, and so cannot show that a silent judge is back.
            self._reason_to_skip = None

        if self._reason_to_skip:
            self._steps_skipped_in_a_row += 1
        else:
            self._steps_skipped_in_a_row = 0
            self._has_trained = True
        return self._reason_to_skip

    def raise_if_outage_lasts(self, *, at_last_step: bool) -> None:
        """Raises if `judge_outage_steps` steps in a row have made no update.

        At the run's last step, it also raises if the judge is silent, or if no step has made an update.
        """
        skipped_steps = self._steps_skipped_in_a_row
        ends_in_outage = at_last_step and (self._is_judge_silent or not self._has_trained)
        if skipped_steps >= self._settings.judge_outage_steps or ends_in_outage:
            raise RunError(f"The last {skipped_steps} steps made no update, because {self._reason_to_skip}.")

    def _has_usable_new_verdict(self, reply: Reply) -> bool:
        """Returns whether the judge gave the reply a new verdict that can be trained on.

        Under `on_judge_failure=zero`, a verdict that cannot be read is usable too, as it scores 0.
        """
        if not _has_new_verdict(reply):
            return False
        return not reply.judge_failure or self._settings.on_judge_failure == "zero"


def _has_new_verdict(reply: Reply) -> bool:
    """Returns whether the judge answered for this reply. A verdict from a cache does not show that the judge is up."""
    return reply.verdict is not None and not reply.is_verdict_reused


def _has_direct_answers(episodes: Sequence[Episode]) -> bool:
    """Returns whether the task sampled a frozen model directly and got an answer, and no judge failed.

    A task may use a directly sampled model as its judge, and its answers then show that the judge is up. But the
    model may also be a simulated user, so its answers must not hide the failures of a real judge.
    """
    finished_episodes = [episode for episode in episodes if not episode.abort_reason]
    if not any(episode.frozen_reply_count for episode in finished_episodes):
        return False
    replies = []
    for episode in finished_episodes:
        replies += episode.replies
    return not any(reply.judge_failure for reply in replies)


def _mostly_reuses_verdicts(episodes: Sequence[Episode]) -> bool:
    """Returns whether the step mostly reused stored verdicts, and failed only on inputs that the judge cannot answer.

    This happens when a run repeats steps: the inputs that got no verdict before are the only ones to be asked anew.
    """
    failures_by_kind: Counter[str] = Counter()
    reused_count = 0
    for episode in episodes:
        for usage in episode.usage.values():
            failures_by_kind += usage.failures
            reused_count += usage.reused_answers
    # Failures such as a lost connection, a timeout or a rate limit do point to an outage.
    if not failures_by_kind or not CAUSED_BY_OUTAGE.isdisjoint(failures_by_kind):
        return False
    return reused_count > failures_by_kind.total()
