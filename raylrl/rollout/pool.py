"""Replicas of one service. A call goes whole to the least loaded, so a group stays on one engine.

A replica that dies or fails its health check is replaced, and its calls go to another, or wait for the replacement.
"""

import asyncio
import itertools
from collections.abc import Coroutine
from typing import Any

from raylrl.config.settings import Settings
from raylrl.errors import CallFailed, Overdue, ReplicaLost, RoleFailed, RoleLost, RunError, first_sentence
from raylrl.recovery.retries import Retries
from raylrl.rollout.member import Member, Service
from raylrl.waiting import all_of

HEALTH_EVERY_S, POLL_S, RESTART_AFTER_S = 1, 0.05, 2


class Pool:
    def __init__(self, service: Service, replicas: int, settings: Settings, *, tries: int = 2) -> None:
        """`tries` is the number of replicas that one call may see die."""
        self._service, self._settings, self._tries, self._numbers = service, settings, tries, itertools.count()
        self._members = [Member(service, next(self._numbers), settings.timeouts) for _ in range(replicas)]
        self._chores: dict[Member, asyncio.Task[None]] = {}
        self._failure: RunError | None = None
        self.news: list[str] = []

    @property
    def handles(self) -> list[Any]:
        return [member.handle for member in self._in_state("serving")]

    @property
    def gpus(self) -> float:
        return sum(self._service.claim.gpus for it in self._members if it.node) if self._service.claim else 0

    @property
    def trouble(self) -> str | None:
        """Why no call is answered now."""
        serving = self._in_state("serving")
        return serving[0].trouble if serving else "it is being replaced"

    def busy_spans(self) -> dict[int, list[tuple[float, float]]]:
        """Each replica's, since it was last asked."""
        return {member.number: member.activity.take() for member in self._in_state("serving", "leaving")}

    def check_alive(self) -> None:
        """Raises if no replica is left, and none will come."""
        if self._failure and not self._in_state("starting", "loaded", "serving"):
            raise self._failure

    async def place(self) -> None:
        """Returns once each replica has its node."""
        await all_of(member.place() for member in self._in_state("serving"))

    async def start(self) -> None:
        members = list(self._members)
        await all_of(member.start() for member in members)
        for member in (it for it in members if it.state == "serving"):
            self._assign(member, self._watch(member))

    async def call(
        self, method: str, *arguments: Any, load: int = 1, deadline: str = "episode_s", request: str = ""
    ) -> Any:
        """`load` is the call's size, in any unit that this pool's calls share. `deadline` is one of `timeouts`."""
        retries = Retries(self._tries - 1, self._settings.recovery.node_retries)
        while True:
            member = await self._least_loaded()
            try:
                return await member.call(method, arguments, load=load, deadline=deadline, request=request)
            except RoleLost as error:
                if error.role != self._service.role:  # It only passes on the loss of another role.
                    raise
                if isinstance(error, Overdue | RoleFailed) and await self._is_well(member):
                    raise CallFailed(str(error)) from None
                self.lose(member, error)
                if not retries.spend(is_node_lost=await member.went_with_its_node()):
                    raise ReplicaLost(str(error)) from None

    async def call_all(self, method: str, *arguments: Any) -> None:
        """For the rest of starting up."""
        members = self._in_state("serving")
        await all_of(it.call(method, arguments, load=0, deadline="start_s", request="") for it in members)

    def lose(self, member: Member, cause: RunError) -> None:
        if member.state in ("leaving", "ended"):
            self._end(member)
            return
        has_served, recovery = member.state == "serving", self._settings.recovery
        retries = Retries(recovery.retries, recovery.node_retries) if has_served else member.retries
        if retries is None:
            self._give_up(member, cause)
            return
        self._end(member)
        self.news.append(f"{first_sentence(cause)} It is being replaced.")
        successor = self._add(retries)
        self._assign(successor, self._welcome(successor) if has_served else self._try_again(successor, member, cause))

    def stop(self) -> None:
        self._failure = RunError(f"{self._service.role} has been stopped.")
        for member in list(self._members):
            self._end(member)

    def _in_state(self, *states: str) -> list[Member]:
        return [member for member in self._members if member.state in states]

    async def _least_loaded(self) -> Member:
        while not (serving := self._in_state("serving")):
            self.check_alive()
            await asyncio.sleep(POLL_S)
        return min(serving, key=lambda it: it.load)

    def _add(self, retries: Retries | None) -> Member:
        self._members.append(member := Member(self._service, next(self._numbers), self._settings.timeouts, "starting"))
        member.retries = retries
        return member

    def _assign(self, member: Member, chore: Coroutine[Any, Any, None]) -> None:
        if member in self._chores:
            self._chores[member].cancel()
        self._chores[member] = asyncio.create_task(chore)

    async def _try_again(self, member: Member, failed: Member, cause: RunError) -> None:
        assert member.retries is not None
        if member.retries.spend(is_node_lost=await failed.went_with_its_node()):
            await asyncio.sleep(RESTART_AFTER_S)
            await self._welcome(member)
        else:
            self._give_up(member, cause)

    async def _welcome(self, member: Member) -> None:
        try:
            await member.start()
        except RunError as error:
            self.lose(member, error)
            return
        self._admit(member)
        await self._watch(member)

    def _admit(self, member: Member) -> None:
        member.state = "loaded" if self._service.needs_weights else "serving"
        if member.retries:
            self.news.append(f"{self._service.role} has been replaced.")

    async def _watch(self, member: Member) -> None:
        while await self._is_well(member):
            await asyncio.sleep(HEALTH_EVERY_S)

    async def _is_well(self, member: Member) -> bool:
        """If it is not, it is replaced."""
        try:
            await member.check_health()
        except RunError as error:
            self.lose(member, error)
        return member.state != "ended"

    def _give_up(self, member: Member, cause: RunError) -> None:
        self._end(member)
        if self._in_state("starting", "loaded", "serving"):
            self.news.append(f"{first_sentence(cause)} The run goes on without that replica.")
        else:
            self._failure = RunError(f"No replacement came to serve, and recovery.retries are spent. {cause}")

    def _end(self, member: Member) -> None:
        if member.state != "ended":
            member.end()
            self._members.remove(member)
        if member in self._chores:
            self._chores.pop(member).cancel()
