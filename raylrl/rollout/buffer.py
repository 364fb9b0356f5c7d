"""Holds episodes between sampling and learning. The buffer alone owns the bound on staleness.

An `Item` is a data row with its id and the key of its data source. A row that the policy has solved is "retired":
other rows are sampled in its place.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from raylrl.cluster.waiting import gather_or_cancel
from raylrl.data.items import Item
from raylrl.data.order import shuffled_batches
from raylrl.records import Episode
from raylrl.rollout.refill import SlotFiller
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.checkpoints import RunState


class Buffer:
    """A context manager that gives the training loop each step's episodes, and samples later steps' meanwhile.

    An episode is all that one row produced. Each step in flight is one asyncio task, with a "slot" for each row:

        shuffled rows --> step s + 1: slot, slot, ... --+   up to staleness + 1 steps are in flight
                          step s:     slot, slot, ... --+--> sample_episodes() --> learn --> send weights --+
                              ^         |    ^                                                              |
                              |         v    |                                                              |
                              |      rollout workers, which call the engines and judges                     |
                              +---------------- the next call starts one more step <------------------------+

    Who waits for what:
    - A step does not start until the training loop calls `sample_episodes` with room in flight. So step s starts once
      step s - 1 - staleness is done and its weights, if due, are on the engines. A reply then lags the learner by at
      most staleness + sync.every - 1 steps. With staleness=0, this is synchronous training.
    - A slot waits for its row's episode. If the episode has nothing to train on, the slot may try other rows, which
      are called "refills". The slot then returns the episodes of all the rows that it tried.
    - The training loop waits for the slowest slot of its own step, as dropping late episodes would favour short
      replies. It then waits until no judge is down.
    - With deterministic=true, the training loop also waits for all later steps in flight, so that no reply depends on
      when new weights arrived.
    """

    def __init__(self, rollouts: Rollouts, items: Sequence[Item], rows_in_all: int, state: RunState) -> None:
        """`rows_in_all` counts the rows to train on over all epochs. `state` says where a resumed run stands."""
        self._settings = rollouts.job.settings
        self._outages = rollouts.outages
        self._rows_in_all = rows_in_all
        self._slot_filler = SlotFiller(rollouts.job, items, rollout=rollouts.rollout, retired=state.retired)
        batches = shuffled_batches(
            items,
            self._settings.batch.prompts,
            rows_in_all,
            self._settings.seed,
            skip=state.rows_trained,
            earlier_seeds=state.earlier_seeds,  # These shuffled the rows in the runs that this one was forked from.
        )
        self._steps_to_start = enumerate(batches, start=state.step + 1)
        self._steps_in_flight: deque[asyncio.Task[list[Episode]]] = deque()  # The earliest step is first.
        self.rows_taken = state.rows_trained
        """How many rows the training loop has been given, not counting refills."""
        self.judge_outage_cause: str | None = None
        """Why the episodes from the latest `sample_episodes` must not be trained on, or None if they may be."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Cancels the steps that are still in flight."""
        for task in self._steps_in_flight:
            if not task.done():
                task.cancel()
            elif not task.cancelled():
                task.exception()  # Reading a task's error keeps asyncio from logging it. The run is ending anyway.

    @property
    def resume_state(self) -> dict[str, Any]:
        """The fields of `RunState` that a resume needs, to go on with the same rows."""
        return {"rows_trained": self.rows_taken, "retired": sorted(self._slot_filler.retired_rows.retired)}

    async def sample_episodes(self) -> list[Episode]:
        """Returns the next step's episodes. Calling this says that all earlier steps are done."""
        self._start_steps()
        if self._settings.deterministic:
            await gather_or_cancel(self._steps_in_flight)
        episodes = await self._steps_in_flight.popleft()
        await self._outages.until_judges_are_up()
        # A step is not trained on if calls failed, and no usable verdict or answer came.
        self.judge_outage_cause = self._outages.record_step(episodes)
        if not self.judge_outage_cause:
            self._slot_filler.retired_rows.note_solved(episodes)
        self.rows_taken = min(self.rows_taken + self._settings.batch.prompts, self._rows_in_all)
        return episodes

    def raise_if_stalled(self, episodes: Sequence[Episode]) -> None:
        """Raises if too many steps in a row have trained nothing. Call it after each step.

        A step trains nothing if the judge gave no usable verdict, or if no group had different rewards. At the last
        step, this also raises if the judge has stopped answering, or if its outages have let no step train.
        """
        self._outages.raise_if_outage_lasts(at_last_step=self.rows_taken == self._rows_in_all)
        self._slot_filler.raise_if_steps_stay_empty(episodes)

    def _start_steps(self) -> None:
        """Starts to sample further steps, until staleness + 1 are in flight or no row is left."""
        while len(self._steps_in_flight) <= self._settings.staleness:
            step_and_items = next(self._steps_to_start, None)
            if step_and_items is None:
                return
            step, items = step_and_items
            self._steps_in_flight.append(asyncio.create_task(self._sample_step(step, items)))

    async def _sample_step(self, step: int, items: list[Item]) -> list[Episode]:
        """Fills all of the step's slots at once, and returns their episodes in the order of the slots."""
        slot_fillings = []
        for index, item in enumerate(items):
            slot = f"{step}-{index}"
            chosen_item = self._slot_filler.replace_if_retired(item, slot)
            slot_fillings.append(self._slot_filler.fill(chosen_item, slot, step))
        episodes_by_slot = await gather_or_cancel(slot_fillings)
        return [episode for episodes in episodes_by_slot for episode in episodes]
