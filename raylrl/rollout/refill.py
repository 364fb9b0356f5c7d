"""Dynamic sampling: groups with equal rewards are dropped, and other rows take their places, up to a bound."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence

from raylrl.config.settings import Settings
from raylrl.data.items import Item
from raylrl.errors import RunError
from raylrl.records import Episode, derive_seed, return_of

FLAT = "equal rewards"


class Refill:
    def __init__(
        self,
        settings: Settings,
        policies: Collection[str],
        items: Sequence[Item],
        rollout: Callable[[Item, str], Awaitable[Episode]],
    ) -> None:
        self._settings, self._policies, self._items, self._rollout = settings, policies, items, rollout
        self._empty_steps = 0

    async def fill(self, item: Item, place: str) -> list[Episode]:
        """All episodes of one place in a batch. Further rows are drawn by the seed, beside the epoch's order."""
        episodes, bound = [await self._rollout(item, place)], self._settings.batch.refills
        while bound and self._drop_flat(episodes[-1]) and len(episodes) <= bound:
            name = f"{place}+{len(episodes)}"
            spare = self._items[derive_seed(self._settings.seed, "refill", name) % len(self._items)]
            episodes.append(await self._rollout(spare, name))
            episodes[-1].counts["rows/refilled"] += 1
        return episodes

    def end_if_fruitless(self, episodes: Sequence[Episode]) -> None:
        """Call it once for each step."""
        batch = self._settings.batch
        is_empty = batch.refills and not any(self._is_useful(it) or _has_failed(it) for it in episodes)
        self._empty_steps = self._empty_steps + 1 if is_empty else 0
        if self._empty_steps >= batch.max_empty_steps:
            causes = sorted({reply.dropped or "unscored" for it in episodes for reply in it.replies}) or ["no replies"]
            raise RunError(
                f"For {self._empty_steps} steps, no group had different rewards, though each place in the batch tried "
                f"{batch.refills + 1} rows ({', '.join(causes)}). The rows are too easy or too hard for the policy, "
                "or the reward cannot tell its replies apart. To go on regardless, raise batch.max_empty_steps."
            )

    def _drop_flat(self, episode: Episode) -> bool:
        """Returns whether another row should take its place. A failing judge is not asked for more."""
        groups = defaultdict(list)
        for reply in (it for it in episode.replies if it.model in self._policies and it.reward is not None):
            groups[reply.model, reply.group].append(reply)
        for group in groups.values():
            if len({return_of(it) for it in group}) == 1:
                for reply in group:
                    reply.dropped = reply.dropped or FLAT
        return not self._is_useful(episode) and not _has_failed(episode)

    def _is_useful(self, episode: Episode) -> bool:
        return any(it.model in self._policies and it.reward is not None and not it.dropped for it in episode.replies)


def _has_failed(episode: Episode) -> bool:
    return bool(episode.failure) or any(reply.judge_failure for reply in episode.replies)
