"""How often, and for how long, one thing may fail."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_exponential

from raylrl.console import say
from raylrl.errors import RunError, StorageError


@dataclass
class Retries:
    """A lost node is no fault of the run's, so it has a budget of its own."""

    after_faults: int
    after_lost_nodes: int

    def spend(self, *, is_node_lost: bool) -> bool:
        """Returns whether one was left."""
        self.after_lost_nodes -= is_node_lost
        self.after_faults -= not is_node_lost
        return min(self.after_faults, self.after_lost_nodes) >= 0


async def until_stored(write: Callable[[], Awaitable[object]], timeout_s: float) -> None:
    """A full disk, or a bucket that is down, gets time to be seen to."""

    def warn(state: Any) -> None:
        if state.attempt_number == 1:
            say(f"{state.outcome.exception()} The run waits for up to {timeout_s:g} s (timeouts.storage_s).")

    rule = retry_if_exception_type(StorageError)
    waits = {"wait": wait_exponential(0.5, max=30), "stop": stop_after_delay(timeout_s)}
    try:
        async for attempt in AsyncRetrying(retry=rule, before_sleep=warn, reraise=True, **waits):  # type: ignore[arg-type]
            with attempt:
                await write()
    except StorageError as error:
        raise RunError(str(error)) from None
