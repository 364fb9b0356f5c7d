"""Counts what a run has spent since it began, across resumes, and compares that with the `budget.*` limits."""

import time

from raylrl.config.supervision import BudgetSettings
from raylrl.store.checkpoints import Spent

HOUR_S = 3600


class Budget:
    """The hours, GPU hours and judge tokens that a run has spent. Time counts from when the object is made."""

    def __init__(self, limits: BudgetSettings, *earlier: Spent) -> None:
        """`earlier` are records of what the run had spent at earlier moments, as its lock file and checkpoint have.

        Totals only grow, so the budget starts from the highest value of each total.
        """
        self._limits = limits
        self._spent = Spent(
            hours=max(record.hours for record in earlier),
            gpu_hours=max(record.gpu_hours for record in earlier),
            judge_tokens=max(record.judge_tokens for record in earlier),
        )
        self._counted_at = time.monotonic()
        """The moment up to which `_spent` counts."""
        self._gpus_held = 0.0

    def spent(self) -> Spent:
        """Returns the totals up to this moment."""
        counted = self._spent
        hours_since = (time.monotonic() - self._counted_at) / HOUR_S
        return counted.replace(
            hours=counted.hours + hours_since, gpu_hours=counted.gpu_hours + self._gpus_held * hours_since
        )

    def record_usage(self, *, gpus_held: float, judge_tokens: int = 0) -> None:
        """Adds `judge_tokens` to the total, and notes that the run holds `gpus_held` GPUs from this moment on."""
        spent = self.spent()
        self._counted_at = time.monotonic()
        self._gpus_held = gpus_held
        self._spent = spent.replace(judge_tokens=spent.judge_tokens + judge_tokens)

    def exceeded_limit_message(self) -> str | None:
        """Returns a message that names the first limit that has been reached, or None if none has."""
        spent = self.spent()
        # A pydantic model iterates as (field name, value). Each limit has the same name as its total in `Spent`.
        for name, limit in self._limits:
            if limit is not None and getattr(spent, name) >= limit:
                return f"budget.{name}={limit:g} is spent. To go on, raise it."
        return None
