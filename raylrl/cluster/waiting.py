"""Waiting for other processes: with a deadline, and with errors that name the role, the request and the node.

A role is any part of a run that has processes of its own, such as a learner, an engine or a rollout worker.
"""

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
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")  # Ray colours its errors, even when they do not go to a terminal.
MAX_NODES_SHOWN = 4
PROBES_PER_DEADLINE = 8
HEALTH_EVERY_S = 1
ProgressProbe = Callable[[], Awaitable[object]]
"""Asks a role for a value that changes whenever the role has done some work."""


@dataclass(eq=False)
class PendingRequest:
    """A request that this process is waiting for, as messages describe it."""

    role: str
    """The subject of a sentence, such as "The learner of policy"."""
    request: str = ""
    nodes: Sequence[str] = ()
    """The ids of the nodes that the role is on."""
    since: float = field(default_factory=time.monotonic)

    @property
    def where(self) -> str:
        """The request and the nodes, as in " (loading, on node 1a2b3c4d at 10.0.0.7)", or "" if neither is known."""
        details = []
        if self.request:
            details.append(self.request)
        if self.nodes:
            names = [node_name(node) for node in self.nodes[:MAX_NODES_SHOWN]]
            if len(self.nodes) > MAX_NODES_SHOWN:
                names.append("...")
            details.append(f"on {', '.join(names)}")
        return f" ({', '.join(details)})" if details else ""

    def make_error(self, kind: type[RoleFailure], what: str, advice: str) -> RoleFailure:
        """Returns an error of the class `kind`, with a message that names the role, the request and the nodes.

        `what` says what the role did, such as "died". `advice` ends the message, and brings its own punctuation.
        """
        error = kind(f"{self.role} {what}{self.where}{advice}")
        error.role = self.role
        error.nodes = self.nodes
        return error

    def death_error(self, detail: object) -> RoleFailure:
        """Returns the error for a role whose process has died. `detail` is Ray's own error."""
        return self.make_error(RoleFailure, "died", f". Check its node for lack of memory, and Ray's logs.\n{detail}")


# This process's waits, oldest first. A dictionary serves as an ordered set.
_open_waits: dict[PendingRequest, None] = {}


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
    """Returns the result of `work`, which `role` is doing, or raises an error that names the role.

    The error is a `RoleTimeout` after `timeout_s`, a `RoleFailure` if the role died, and a `RoleException` if the
    role raised an exception. But a `RunError`, `ModelFailure` or `SandboxFailure` is raised as it is. `setting` names
    the setting that gives `timeout_s`. The deadline starts anew whenever `progress` returns a new value.
    """
    wait = PendingRequest(role, request, nodes)
    _open_waits[wait] = None
    renewal = None
    try:
        async with asyncio.timeout(timeout_s) as deadline:
            if progress:
                renewal = asyncio.create_task(_renew_on_progress(deadline, timeout_s, progress))
            return await work
    except RayTaskError as error:
        if isinstance(error.cause, RunError | ModelFailure | SandboxFailure):
            raise error.cause from None
        remote_traceback = COLOUR_CODE.sub("", str(error))
        raise wait.make_error(RoleException, "failed", f":\n{remote_traceback}") from None
    except RayError as error:
        raise wait.death_error(error) from None
    except TimeoutError:
        if _has_result(work):
            # The role did answer, but this process's event loop was held up. Waiting again gets the result at once.
            return await with_deadline(timeout_s, work, role=role, setting=setting, request=request, nodes=nodes)
        what = f"made no progress for {timeout_s:g} s" if progress else f"did not finish within {timeout_s:g} s"
        advice = f". If it is only slow, raise {setting}. If it never started, `ray status` shows what is lacking."
        raise wait.make_error(RoleTimeout, what, advice) from None
    finally:
        del _open_waits[wait]
        if renewal:
            renewal.cancel()


def _has_result(work: Awaitable[object]) -> bool:
    """Returns whether `work` is a call to Ray whose result has arrived."""
    if not isinstance(work, ray.ObjectRef):
        return False
    ready, _ = ray.wait([work], timeout=0)
    return bool(ready)


async def _renew_on_progress(deadline: asyncio.Timeout, timeout_s: float, progress: ProgressProbe) -> None:
    """Runs until it is cancelled, and moves `deadline` to `timeout_s` from now whenever there has been progress."""
    last_value: object = None
    with suppress(RayError):  # If the role has died, the work itself fails too, and says why.
        while True:
            await asyncio.sleep(timeout_s / PROBES_PER_DEADLINE)
            value = await progress()
            if value != last_value and not deadline.expired():
                last_value = value
                deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)


async def until_unhealthy(check: Callable[[], Awaitable[object]]) -> RunError:
    """Repeats a role's health `check` until it raises, and returns the error."""
    try:
        while True:
            await check()
            await asyncio.sleep(HEALTH_EVERY_S)
    except RunError as error:
        return error


def describe_stalls(longer_than_s: float) -> list[str]:
    """Returns a sentence for each role that this process has waited for too long. Unnamed requests are left out."""
    sentence_by_role: dict[str, str] = {}
    for wait in _open_waits:
        waited_s = time.monotonic() - wait.since
        if wait.request and waited_s > longer_than_s and wait.role not in sentence_by_role:
            sentence_by_role[wait.role] = f"{wait.role} has not answered for {waited_s:.0f} s{wait.where}."
    return list(sentence_by_role.values())


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Returns all the results in order, as `asyncio.gather` does, except that the first failure cancels the rest."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        return list(await asyncio.gather(*futures))
    finally:
        for future in futures:
            future.cancel()


async def first_to_finish(work: Iterable[Awaitable[T]]) -> T:
    """Returns the result, or raises the error, of whichever ends first. The others are cancelled and waited for."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        finished = [future for future in futures if future.done()]
        return finished[0].result()
    finally:
        for future in futures:
            future.cancel()
        await asyncio.gather(*futures, return_exceptions=True)


@dataclass
class RetryBudget:
    """How many more times something may be tried again. Retries after the loss of a node have their own count."""

    after_faults: int
    after_lost_nodes: int

    def spend(self, *, is_node_lost: bool) -> bool:
        """Uses up one retry of the matching kind, and returns whether there was one left to use."""
        if is_node_lost:
            self.after_lost_nodes -= 1
        else:
            self.after_faults -= 1
        return self.after_faults >= 0 and self.after_lost_nodes >= 0
