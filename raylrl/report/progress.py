"""Progress on standard error: a live line on a terminal, and plain lines in a log."""

import sys
import time
from collections import deque
from collections.abc import Awaitable, Iterable
from datetime import timedelta
from typing import Self, TypeVar

from rich import progress as widgets
from rich.console import Console

from raylrl.console import say

T = TypeVar("T")
STEPS_AVERAGED = 20


class Progress:
    """A context manager."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._display = widgets.Progress(
            widgets.SpinnerColumn(),
            widgets.TextColumn("{task.fields[status]}", markup=False),
            widgets.BarColumn(bar_width=20),
            widgets.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not self._is_live,
        )
        self._line = self._display.add_task("Starting", total=None, status="")
        self._step_times: deque[float] = deque(maxlen=STEPS_AVERAGED)
        self._started, self.doing = time.monotonic(), "Starting"

    def __enter__(self) -> Self:
        if self._is_live:
            self._display.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            self._display.stop()

    def phase(self, text: str, *, is_routine: bool = False) -> None:
        """A routine phase comes round in every step, and is left out of a log."""
        self.doing = text
        self._display.update(self._line, description=text)
        if not self._is_live and not is_routine:
            say(f"[{_clock(time.monotonic() - self._started)}] {text}")

    def step(self, step: int, steps: int, value: float | None, step_s: float, name: str = "reward") -> None:
        self._step_times.append(step_s)
        left = _clock((steps - step) * sum(self._step_times) / len(self._step_times))
        status = f"step {step}/{steps}  {name} {'none' if value is None else f'{value:.3f}'}  {left} left"
        self._display.update(self._line, completed=step, total=steps, status=status)
        if not self._is_live:
            say(f"[{_clock(time.monotonic() - self._started)}] {status}")

    async def each(self, phase: str, work: Iterable[Awaitable[T]]) -> list[T]:
        """Awaits all of `work` at once, and shows how much is done."""
        from raylrl.cluster.waiting import gather_or_cancel

        pending, done = list(work), 0
        self.phase(phase)

        async def counted(item: Awaitable[T]) -> T:
            nonlocal done
            result = await item
            done += 1
            self.phase(f"{phase} {done}/{len(pending)}", is_routine=True)
            return result

        return await gather_or_cancel(map(counted, pending))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
