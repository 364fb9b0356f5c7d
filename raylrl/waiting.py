"""Waiting on other processes: with a deadline, and with errors that name the role, the request and the node."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from ray.exceptions import RayError, RayTaskError

from raylrl.cluster.losses import node_name
from raylrl.errors import ModelFailure, Overdue, RoleFailed, RoleLost, RunError, SandboxFailure

T = TypeVar("T")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # Ray colours its errors, whatever they are written to.
MAX_NODES_SHOWN = 4
LOOKS_PER_DEADLINE = 8
Progress = Callable[[], Awaitable[object]]


@dataclass(eq=False)
class Wait:
    role: str
    request: str = ""
    nodes: Sequence[str] = ()
    since: float = field(default_factory=time.monotonic)

    @property
    def where(self) -> str:
        names = ", ".join(map(node_name, self.nodes[:MAX_NODES_SHOWN]))
        details = [self.request, names and f"on {names}{', ...' * (len(self.nodes) > MAX_NODES_SHOWN)}"]
        return f" ({', '.join(filter(None, details))})" if any(details) else ""

    def ended_by(self, kind: type[RoleLost], what: str, advice: str) -> RoleLost:
        error = kind(f"{self.role} {what}{self.where}{advice}")
        error.role, error.nodes = self.role, self.nodes
        return error

    def death(self, detail: object) -> RoleLost:
        return self.ended_by(RoleLost, "died", f". Check its node for lack of memory, and Ray's logs.\n{detail}")


_waits: dict[Wait, None] = {}


async def within(
    timeout_s: float,
    work: Awaitable[T],
    *,
    role: str,
    setting: str,
    request: str = "",
    nodes: Sequence[str] = (),
    progress: Progress | None = None,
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
        raise wait.ended_by(RoleFailed, "failed", f":\n{COLOUR.sub('', str(error))}") from None
    except RayError as error:
        raise wait.death(error) from None
    except TimeoutError:
        advice = f". If it is only slow, raise {setting}. If it never started, `ray status` shows what is lacking."
        what = f"made no progress for {timeout_s:g} s" if progress else f"did not finish within {timeout_s:g} s"
        raise wait.ended_by(Overdue, what, advice) from None
    finally:
        del _waits[wait]
        if renewal:
            renewal.cancel()


async def _renew(deadline: asyncio.Timeout, timeout_s: float, progress: Progress) -> None:
    seen: object = None
    with suppress(RayError):  # The work itself then fails, and says why.
        while True:
            await asyncio.sleep(timeout_s / LOOKS_PER_DEADLINE)
            if (now := await progress()) != seen and not deadline.expired():
                seen = now
                deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)


def stalls(longer_than_s: float) -> list[str]:
    """This process's oldest request to each role, if it is so old."""
    oldest: dict[str, Wait] = {}
    for wait in (it for it in _waits if it.request and time.monotonic() - it.since > longer_than_s):
        oldest.setdefault(wait.role, wait)
    return [f"{it.role} has not answered for {time.monotonic() - it.since:.0f} s{it.where}." for it in oldest.values()]


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    futures = [asyncio.ensure_future(item) for item in work]
    try:
        return list(await asyncio.gather(*futures))
    finally:
        for future in futures:
            future.cancel()


async def first_of(work: Iterable[Awaitable[T]]) -> T:
    """The result or the error of whichever ends first. The rest are cancelled, and have unwound when this returns."""
    futures = [asyncio.ensure_future(item) for item in work]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return next(it for it in futures if it.done()).result()
    finally:
        for future in futures:
            future.cancel()
        await asyncio.gather(*futures, return_exceptions=True)
