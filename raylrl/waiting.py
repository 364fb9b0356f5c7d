"""Waiting on other processes: with a deadline, and with errors that name the role."""

import asyncio
import re
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from ray.exceptions import RayError, RayTaskError

from raylrl.errors import ModelFailure, RunError, SandboxFailure

T = TypeVar("T")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # Ray colours its errors, whatever they are written to.


async def within(timeout_s: float, work: Awaitable[T], *, role: str, setting: str) -> T:
    """The result of `work`, which `role` is doing. `setting` is the one that gives the deadline."""
    try:
        async with asyncio.timeout(timeout_s):
            return await work
    except RayTaskError as error:
        if isinstance(error.cause, RunError | ModelFailure | SandboxFailure):
            raise error.cause from None
        raise RunError(f"{role} failed:\n{COLOUR.sub('', str(error))}") from None
    except RayError as error:
        raise RunError(f"{role} died. Check its node for lack of memory, and Ray's logs.\n{error}") from None
    except TimeoutError:
        raise RunError(
            f"{role} did not finish within {timeout_s:g} s. If it is only slow, raise {setting}. "
            "If it never started, `ray status` shows what the cluster lacks."
        ) from None


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    futures = [asyncio.ensure_future(item) for item in work]
    try:
        return list(await asyncio.gather(*futures))
    finally:
        for future in futures:
            future.cancel()
