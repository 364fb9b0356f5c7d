"""Shows progress on standard error: as one live line on a terminal, and as plain lines in a log."""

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
STEPS_AVERAGED = 20  # The time that is left is estimated from this many recent steps.


class Progress:
    """Shows the phase that a command is in, and how far training is. The live line lasts for the `with` block."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._display = widgets.Progress(
            widgets.SpinnerColumn(),
            # With `markup=False`, rich does not read square brackets in a text as styles.
            widgets.TextColumn("{task.fields[status]}", markup=False),
            widgets.BarColumn(bar_width=20),
            widgets.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,  # The line is erased at the end of the `with` block.
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not self._is_live,
        )
        self._line = self._display.add_task("Starting", total=None, status="")  # With no total, the bar pulses.
        self._recent_step_seconds: deque[float] = deque(maxlen=STEPS_AVERAGED)
        self._started_at = time.monotonic()
        self.current_phase = "Starting"
        """The text of the current phase, which `raylrl status` also shows."""

    def __enter__(self) -> Self:
        if self._is_live:
            self._display.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            self._display.stop()

    def show_phase(self, text: str, *, is_routine: bool = False) -> None:
        """Shows what the command is doing. A routine phase recurs in every step, and is left out of a log."""
        self.current_phase = text
        self._display.update(self._line, description=text)
        if not self._is_live and not is_routine:
            self._log(text)

    def show_step(self, step: int, steps: int, value: float | None, step_s: float, name: str = "reward") -> None:
        """Shows that `step` of `steps` is done and took `step_s` seconds, with the `value` of the metric `name`."""
        self._recent_step_seconds.append(step_s)
        seconds_left = (steps - step) * sum(self._recent_step_seconds) / len(self._recent_step_seconds)
        value_text = "none" if value is None else f"{value:.3f}"
        status = f"step {step}/{steps}  {name} {value_text}  {_format_duration(seconds_left)} left"
        self._display.update(self._line, completed=step, total=steps, status=status)
        if not self._is_live:
            self._log(status)

    async def gather_with_count(self, phase: str, work: Iterable[Awaitable[T]]) -> list[T]:
        """Awaits all of `work` at once, and returns the results in order. Meanwhile, shows how many are done."""
        from raylrl.cluster.waiting import gather_or_cancel  # That module imports Ray, which is slow to import.

        awaitables = list(work)
        done_count = 0
        self.show_phase(phase)

        async def await_and_count(awaitable: Awaitable[T]) -> T:
            nonlocal done_count
            result = await awaitable
            done_count += 1
            self.show_phase(f"{phase} {done_count}/{len(awaitables)}", is_routine=True)
            return result

        return await gather_or_cancel(await_and_count(awaitable) for awaitable in awaitables)

    def _log(self, text: str) -> None:
        elapsed_s = time.monotonic() - self._started_at
        say(f"[{_format_duration(elapsed_s)}] {text}")


def _format_duration(seconds: float) -> str:
    """Returns a text such as "0:02:05"."""
    return str(timedelta(seconds=round(seconds)))
