"""Episodes between sampling and learning. The buffer alone owns the staleness bound.

The rows of step s start once step s - 1 - staleness is done and its weights, if due, are on the engines. So a reply
lags the learner by at most staleness + sync.every - 1 steps. The learner waits for the slowest episode of its step:
dropping late ones would favour short replies. With staleness=0, this is synchronous training.

With deterministic=true it also waits for later steps' episodes, so that no reply depends on when new weights came.
"""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Self

from raylrl.cluster.waiting import gather_or_cancel
from raylrl.data.items import Item, Mixture, shuffled_batches
from raylrl.errors import RunError
from raylrl.records import Episode, derive_seed, training_reward
from raylrl.rollout.retirement import Retirement
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.checkpoints import RunState
from raylrl.tasks.job import Job

FLAT = "equal rewards"
MAX_DRAWS = 100


class Refill:
    """Chooses rows for their signal. Other rows take the places of retired ones, and of groups with equal rewards.

    Those others are drawn by seed, from the same source and outside the epoch's order.
    """

    def __init__(
        self,
        job: Job,
        items: Sequence[Item],
        rollout: Callable[[Item, str, int], Awaitable[Episode]],
        retired: Iterable[str] = (),
    ) -> None:
        self._settings, self._policies, self._items, self._rollout = job.settings, job.task.policies, items, rollout
        self._empty_steps = 0
        self.retirement = Retirement(job, retired)

    def unless_retired(self, item: Item, slot: str) -> Item:
        if not self.retirement.has(item):
            return item
        comes_back = (
            random.Random(derive_seed(self._settings.seed, "comeback", slot)).random() < self._settings.retire.comeback
        )
        return item if comes_back else self._spare(item, slot)

    async def fill(self, item: Item, slot: str, step: int) -> list[Episode]:
        """The episodes of one slot in a batch, refills included."""
        episodes, batch = [await self._episode(item, slot, step)], self._settings.batch
        while (batch.refills or batch.drop_flat) and self._drop_flat(episodes[-1]) and len(episodes) <= batch.refills:
            name = f"{slot}+{len(episodes)}"
            episodes.append(await self._episode(self._spare(item, name), name, step))
            episodes[-1].counts["rows/refilled"] += 1
        return episodes

    async def _episode(self, item: Item, name: str, step: int) -> Episode:
        self.retirement.note_sampled(item, name)
        return await self._rollout(item, name, step)

    def _spare(self, like: Item, name: str) -> Item:
        """If nearly all rows are retired, it may be one of those."""
        items = self._items.parts[like.source] if isinstance(self._items, Mixture) else self._items
        for draw in range(MAX_DRAWS):
            spare = items[derive_seed(self._settings.seed, "refill", name + "'" * draw) % len(items)]
            if not self.retirement.has(spare):
                break
        return spare

    def check_not_starved(self, episodes: Sequence[Episode]) -> None:
        """Call it once for each step."""
        batch = self._settings.batch
        is_empty = batch.refills and not any(self._is_useful(it) or _has_failed(it) for it in episodes)
        self._empty_steps = self._empty_steps + 1 if is_empty else 0
        if self._empty_steps >= batch.max_empty_steps:
            causes = sorted({reply.dropped or "unscored" for it in episodes for reply in it.replies}) or ["no replies"]
            raise RunError(
                f"For {self._empty_steps} steps, no group had different rewards, though each slot in the batch tried "
                f"{batch.refills + 1} rows ({', '.join(causes)}). The rows are too easy or too hard for the policy, "
                "or the reward cannot tell its replies apart. To go on regardless, raise batch.max_empty_steps."
            )

    def _drop_flat(self, episode: Episode) -> bool:
        """Returns whether another row should take its place. A failing judge is not asked for more."""
        groups = defaultdict(list)
        for reply in (it for it in episode.replies if it.model in self._policies and it.reward is not None):
            groups[reply.model, reply.group].append(reply)
        for group in groups.values():
            if len({training_reward(it) for it in group}) == 1 and not self._settings.distill.coef:
                for reply in group:
                    reply.dropped = reply.dropped or FLAT
        return not self._is_useful(episode) and not _has_failed(episode)

    def _is_useful(self, episode: Episode) -> bool:
        return any(it.model in self._policies and it.reward is not None and not it.dropped for it in episode.replies)


def _has_failed(episode: Episode) -> bool:
    return bool(episode.failure) or any(reply.judge_failure for reply in episode.replies)


class Buffer:
    """A context manager that gives each step's episodes, from where `state` says that the run stands."""

    def __init__(self, rollouts: Rollouts, items: Sequence[Item], rows_in_all: int, state: RunState) -> None:
        """`rows_in_all` counts the rows to train on over all epochs."""
        self._settings = settings = rollouts.job.settings
        self._outages, self._rows_in_all = rollouts.outages, rows_in_all
        self._refill = Refill(rollouts.job, items, rollouts.rollout, state.retired)
        size, taken = settings.batch.prompts, state.rows_trained
        batches = shuffled_batches(
            items, size, rows_in_all, settings.seed, skip=taken, earlier_seeds=state.earlier_seeds
        )
        self._batches = enumerate(batches, state.step + 1)
        self._in_flight: deque[asyncio.Task[list[Episode]]] = deque()
        self.rows_taken = state.rows_trained
        self.judge_outage: str | None = None
        """Why the episodes that were taken last must not be trained on, if they must not."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for task in self._in_flight:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Marks it as seen. The run is already ending, for this cause or another.

    @property
    def state(self) -> dict[str, Any]:
        """The fields of `RunState` that a resume needs, to go on with the same rows."""
        return {"rows_trained": self.rows_taken, "retired": sorted(self._refill.retirement.retired)}

    async def sample_episodes(self) -> list[Episode]:
        """The next step's episodes. Calling it says that all earlier steps are done."""
        while len(self._in_flight) <= self._settings.staleness and (batch := next(self._batches, None)):
            self._in_flight.append(asyncio.create_task(self._roll_out(*batch)))
        if self._settings.deterministic:
            await gather_or_cancel(self._in_flight)
        episodes = await self._in_flight.popleft()
        await self._outages.until_judges_are_up()
        self.judge_outage = self._outages.record_step(episodes)
        if not self.judge_outage:
            self._refill.retirement.note_solved(episodes)
        self.rows_taken = min(self.rows_taken + self._settings.batch.prompts, self._rows_in_all)
        return episodes

    def raise_if_stalled(self, episodes: Sequence[Episode]) -> None:
        """Call it after each step. Raises if an outage, or a lack of groups with different rewards, has lasted."""
        self._outages.check_not_lasting(at_last_step=self.rows_taken == self._rows_in_all)
        self._refill.check_not_starved(episodes)

    async def _roll_out(self, step: int, items: list[Item]) -> list[Episode]:
        refill, named = self._refill, {f"{step}-{index}": item for index, item in enumerate(items)}
        slots = await gather_or_cancel(
            refill.fill(refill.unless_retired(it, name), name, step) for name, it in named.items()
        )
        return [episode for slot in slots for episode in slot]
