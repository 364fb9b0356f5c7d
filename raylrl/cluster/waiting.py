"""Waiting on other processes: with a deadline, and with errors that name the role, the request and the node."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from raylrl.cluster.nodes import node_name
from raylrl.errors import ModelFailure, RoleException, RoleFailure, RoleTimeout, RunError, SandboxFailure

T = TypeVar("T")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # Ray colours its errors, whatever they are written to.
MAX_NODES_SHOWN = 4
PROBES_PER_DEADLINE = 8
HEALTH_EVERY_S = 1
ProgressProbe = Callable[[], Awaitable[object]]


@dataclass(eq=False)
class Wait:
    """A request that this process is waiting on, as it is described in messages."""

    role: str
    request: str = ""
    nodes: Sequence[str] = ()
    since: float = field(default_factory=time.monotonic)

    @property
    def where(self) -> str:
        names = ", ".join(map(node_name, self.nodes[:MAX_NODES_SHOWN]))
        details = [self.request, names and f"on {names}{', ...' * (len(self.nodes) > MAX_NODES_SHOWN)}"]
        return f" ({', '.join(filter(None, details))})" if any(details) else ""

    def failure(self, kind: type[RoleFailure], what: str, advice: str) -> RoleFailure:
        error = kind(f"{self.role} {what}{self.where}{advice}")
        error.role, error.nodes = self.role, self.nodes
        return error

    def death(self, detail: object) -> RoleFailure:
        return self.failure(RoleFailure, "died", f". Check its node for lack of memory, and Ray's logs.\n{detail}")


_waits: dict[Wait, None] = {}


async def with_deadline(
    timeout_s: float,
    work: Awaitable[T],
    *,
    role: str,
    setting: str,
    request: str = "",
    nodes: Sequence[str] = (),
    progress: ProgressProbe | None = None,
) -> T:
    """The result of `work`, which `role` is doing. `setting` is the one that gives the deadline.

    The deadline starts anew whenever `progress` gives another answer than before.
    """
    _waits[wait := Wait(role, request, nodes)] = None
    renewal = None
    try:
        async with asyncio.timeout(timeout_s) as deadline:
            renewal = asyncio.create_task(_renew(deadline, timeout_s, progress)) if progress else None
            return await work
    except RayTaskError as error:
        if isinstance(error.cause, RunError | ModelFailure | SandboxFailure):
            raise error.cause from None
        raise wait.failure(RoleException, "failed", f":\n{COLOUR.sub('', str(error))}") from None
    except RayError as error:
        raise wait.death(error) from None
    except TimeoutError:
        if isinstance(work, ray.ObjectRef) and ray.wait([work], timeout=0)[0]:  # Only this event loop was held up.
            return await with_deadline(timeout_s, work, role=role, setting=setting, request=request, nodes=nodes)
        advice = f". If it is only slow, raise {setting}. If it never started, `ray status` shows what is lacking."
        what = f"made no progress for {timeout_s:g} s" if progress else f"did not finish within {timeout_s:g} s"
        raise wait.failure(RoleTimeout, what, advice) from None
    finally:
        del _waits[wait]
        if renewal:
            renewal.cancel()


async def _renew(deadline: asyncio.Timeout, timeout_s: float, progress: ProgressProbe) -> None:
    seen: object = None
    with suppress(RayError):  # The work itself then fails, and says why.
        while True:
            await asyncio.sleep(timeout_s / PROBES_PER_DEADLINE)
            if (now := await progress()) != seen and not deadline.expired():
                seen = now
                deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)


async def until_unhealthy(check: Callable[[], Awaitable[object]]) -> RunError:
    """The health check of every role, replica or learner. Repeats `check` until it raises, and returns the error."""
    try:
        while True:
            await check()
            await asyncio.sleep(HEALTH_EVERY_S)
    except RunError as error:
        return error


def stalls(longer_than_s: float) -> list[str]:
    """A line for each role that has left one of this process's requests unanswered for that long."""
    oldest: dict[str, Wait] = {}
    for wait in (it for it in _waits if it.request and time.monotonic() - it.since > longer_than_s):
        oldest.setdefault(wait.role, wait)
    return [f"{it.role} has not answered for {time.monotonic() - it.since:.0f} s{it.where}." for it in oldest.values()]


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    futures = [asyncio.ensure_future(item) for item in work]
    try:
        return list(await asyncio.gather(*futures))
    finally:
        for future in futures:
            future.cancel()


async def race(work: Iterable[Awaitable[T]]) -> T:
    """The result or the error of whichever ends first. The rest are cancelled, and have unwound when this returns."""
    futures = [asyncio.ensure_future(item) for item in work]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return next(it for it in futures if it.done()).result()
    finally:
        for future in futures:
            future.cancel()
        await asyncio.gather(*futures, return_exceptions=True)


@dataclass
class RetryBudget:
    """How often one thing may still fail. A lost node is no fault of the run's, so it is counted apart."""

    after_faults: int
    after_lost_nodes: int

    def spend(self, *, is_node_lost: bool) -> bool:
        """Returns whether a retry was left."""
        self.after_lost_nodes -= is_node_lost
        self.after_faults -= not is_node_lost
        return min(self.after_faults, self.after_lost_nodes) >= 0
