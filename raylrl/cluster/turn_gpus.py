"""Reserves the GPUs on which a run's roles, such as a learner and its engines, take turns (colocation).

Ray gives a GPU to one actor, or cuts it into fractions that it may place anywhere, and neither lets several roles have
the same whole GPUs. So actors that do nothing, the *holders*, reserve the GPUs for the whole run. Each role that takes
turns is sent to a holder's node and told which GPU to use, and reserves none itself.

A `Job` is the task with its settings. A *pool* is the replicas of one model's engine, or of a *scorer*, which is a
reward model or an encoder. The GPUs of one replica that takes turns are its *seat*.
"""

import asyncio

from raylrl.cluster.placement import wait_for_room
from raylrl.cluster.replica import Replica, Service, SharedGpu
from raylrl.cluster.resources import colocated_replica_count, holder_resources, shared_gpu_count
from raylrl.cluster.turns import Turns
from raylrl.cluster.waiting import first_to_finish, gather_or_cancel, until_unhealthy
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles


class TurnGpus:
    """The GPUs on which roles take turns. They are reserved when a role first needs them.

    Roles may also take turns on CPUs. Each "GPU" is then only a place on a node.
    """

    def __init__(self, job: Job, roles: Roles) -> None:
        self.turns = Turns()
        """Keeps track of which role has the GPUs."""
        self._job = job
        self._roles = roles
        self._holder_resources = holder_resources(job, roles)  # None if no role takes turns.
        self._holders: list[Replica] = []
        self._held_gpus: list[SharedGpu] = []
        self._reserving: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[Exception] | None = None  # It ends, with the error, when a holder is lost.

    @property
    def reserved_gpu_count(self) -> float:
        """How many GPUs Ray has reserved for the holders so far."""
        if self._holder_resources is None:
            return 0
        placed_holders = [holder for holder in self._holders if holder.node]
        return len(placed_holders) * self._holder_resources.gpus_per_process

    def _colocated_replica_count(self, pool: str) -> int:
        """Returns how many replicas of the named pool (a model's engines or scorers) take turns."""
        return colocated_replica_count(self._job, self._roles, pool)

    def are_ready_for(self, pool: str) -> bool:
        """Returns whether the pool can start, because it takes no turns or because the shared GPUs are reserved.

        If the pool needs the GPUs and nobody has asked for them yet, this begins to reserve them. Raises if reserving
        has failed, or if a holder has been lost.
        """
        self.raise_if_failed()
        if not self._colocated_replica_count(pool):
            return True
        return self._reserve().done() and bool(self._held_gpus)

    async def wait_until_reserved(self) -> list[SharedGpu]:
        """Waits until the GPUs are reserved, and returns them node by node. There are none if no role takes turns."""
        await asyncio.shield(self._reserve())
        return self._held_gpus

    def gpus_by_replica(self, pool: str) -> list[list[SharedGpu]]:
        """Returns a list of GPUs for each of the pool's replicas that takes turns.

        Every pool begins at the first shared GPU. The pools overlap on purpose, as only one is awake at a time.
        """
        seats = []
        for replica_number in range(self._colocated_replica_count(pool)):
            gpus_per_replica = self._job.settings.models[pool].tensor_parallel
            first_gpu = replica_number * gpus_per_replica
            seats.append(self._held_gpus[first_gpu : first_gpu + gpus_per_replica])
        return seats

    def raise_if_failed(self) -> None:
        """Raises if the GPUs could not be reserved, or if a holder has died since, as when its node is lost."""
        if self._reserving and self._reserving.done():
            self._reserving.result()  # This raises if the task failed.
        if self._watching and self._watching.done():
            raise self._watching.result()

    def release(self) -> None:
        """Ends the holders, which gives the GPUs back to Ray."""
        self.turns.stop()
        if self._reserving:
            self._reserving.cancel()
        if self._watching:
            self._watching.cancel()
        for holder in self._holders:
            holder.stop()

    def _reserve(self) -> asyncio.Task[None]:
        """Returns the one task that reserves the GPUs, and starts it on the first call."""
        if self._reserving is None:
            self._reserving = asyncio.create_task(self._place_holders())
        return self._reserving

    async def _place_holders(self) -> None:
        """Starts the holders, waits until Ray has placed them, and then watches their health in the background."""
        resources = self._holder_resources
        if resources is None:
            return
        timeouts = self._job.settings.timeouts
        await wait_for_room([resources], timeouts.start_s)
        # A holder is an actor in which no service is ever started.
        service = Service("The holder of the shared GPUs", import_path="", arguments=(), resources=resources)
        self._holders = [Replica(service, number, timeouts) for number in range(resources.process_count)]
        await gather_or_cancel(holder.wait_for_node() for holder in self._holders)
        self._held_gpus = await self._list_held_gpus()
        health_watches = (until_unhealthy(holder.check_health) for holder in self._holders)
        self._watching = asyncio.create_task(first_to_finish(health_watches))

    async def _list_held_gpus(self) -> list[SharedGpu]:
        """Asks each holder which GPUs Ray gave it, and numbers them all node by node."""
        holders = self._holders
        # The deadline is the setting `timeouts.start_s`.
        ids_by_holder = await gather_or_cancel(
            holder.wait(holder.actor.gpu_ids.remote(), timeout_key="start_s") for holder in holders
        )
        nodes = [str(holder.node) for holder in holders]
        places_per_holder = shared_gpu_count(self._job, self._roles) // len(holders)
        held_gpus: list[SharedGpu] = []
        for node, gpu_ids in sorted(zip(nodes, ids_by_holder, strict=True)):
            if not gpu_ids:  # The roles take turns on CPUs.
                gpu_ids = [None] * places_per_holder
            for gpu_id in gpu_ids:
                held_gpus.append(SharedGpu(number=len(held_gpus), node=node, device_id=gpu_id))
        return held_gpus
