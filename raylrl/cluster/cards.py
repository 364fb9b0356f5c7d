"""The GPUs on which roles take turns.

Ray gives a GPU to one actor, or cuts it into fractions that it may place anywhere. So actors that do nothing hold the
cards for the whole run, and each role is sent to them by node and by index, and reserves none itself.
"""

import asyncio

from raylrl.cluster.placement import wait_for_room
from raylrl.cluster.replica import Replica, Service, SharedGpu
from raylrl.cluster.resources import colocated_replicas, holder_resources, shared_gpu_count
from raylrl.cluster.turns import Turns
from raylrl.cluster.waiting import gather_or_cancel, race, until_unhealthy
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles


class Cards:
    """They are taken when a role first needs them. Without a GPU, a card is only a place on a node."""

    def __init__(self, job: Job, roles: Roles) -> None:
        self.turns = Turns()
        self._job = job
        self._roles = roles
        self._resources = holder_resources(job, roles)
        self._holders: list[Replica] = []
        self._cards: list[SharedGpu] = []
        self._taking: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[Exception] | None = None

    @property
    def gpus(self) -> float:
        return sum(self._resources.gpus for it in self._holders if it.node) if self._resources else 0

    def replicas_of(self, pool: str) -> int:
        return colocated_replicas(self._job, self._roles, pool)

    def are_ready_for(self, pool: str) -> bool:
        """If they are not, they are now on their way. Raises as `check` does."""
        self.check()
        return not self.replicas_of(pool) or (self._take().done() and bool(self._cards))

    async def held(self) -> list[SharedGpu]:
        """Node by node. Empty if no role takes turns."""
        await asyncio.shield(self._take())
        return self._cards

    def seats_of(self, pool: str) -> list[list[SharedGpu]]:
        """The cards of each of the pool's replicas that takes turns."""
        widths = [self._job.settings.models[pool].tensor_parallel for _ in range(self.replicas_of(pool))]
        return [self._cards[number * width : (number + 1) * width] for number, width in enumerate(widths)]

    def check(self) -> None:
        """Raises if the cards never came, or if their node is lost."""
        if self._taking and self._taking.done():
            self._taking.result()
        if self._watching and self._watching.done():
            raise self._watching.result()

    def release(self) -> None:
        self.turns.stop()
        for task in filter(None, (self._taking, self._watching)):
            task.cancel()
        for holder in self._holders:
            holder.stop()

    def _take(self) -> asyncio.Task[None]:
        self._taking = self._taking or asyncio.create_task(self._place_holders())
        return self._taking

    async def _place_holders(self) -> None:
        if not (resources := self._resources):
            return
        timeouts, service = self._job.settings.timeouts, Service("The holder of the shared GPUs", "", (), resources)
        await wait_for_room([resources], timeouts.start_s)
        self._holders = [Replica(service, number, timeouts) for number in range(resources.count)]
        await gather_or_cancel(it.wait_for_node() for it in self._holders)
        gpus = await gather_or_cancel(it.wait(it.actor.gpu_ids.remote(), "start_s") for it in self._holders)
        width = shared_gpu_count(self._job, self._roles) // resources.count
        holders = sorted(zip((str(it.node) for it in self._holders), gpus, strict=True))
        places = [(node, gpu) for node, ids in holders for gpu in ids or [None] * width]
        self._cards = [SharedGpu(number, *place) for number, place in enumerate(places)]
        self._watching = asyncio.create_task(race(until_unhealthy(it.check_health) for it in self._holders))
