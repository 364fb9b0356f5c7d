"""What a run has spent, over all of its starts."""

import time

from raylrl.config.supervision import BudgetSettings
from raylrl.store.checkpoints import Spent

HOUR_S = 3600


class Budget:
    def __init__(self, limits: BudgetSettings, *earlier: Spent) -> None:
        """`earlier` are records of one total, of which the highest is the latest."""
        self._limits, self._read_at = limits, time.monotonic()
        self._spent = Spent(**{name: max(getattr(it, name) for it in earlier) for name in Spent.model_fields})
        self._gpus = 0.0

    def spent(self) -> Spent:
        spent, hours = self._spent, (time.monotonic() - self._read_at) / HOUR_S
        return spent.replace(hours=spent.hours + hours, gpu_hours=spent.gpu_hours + self._gpus * hours)

    def add(self, *, gpus: float, judge_tokens: int = 0) -> None:
        """`gpus` are those that the run holds from now on."""
        spent = self.spent()
        self._read_at, self._gpus = time.monotonic(), gpus
        self._spent = spent.replace(judge_tokens=spent.judge_tokens + judge_tokens)

    def overrun(self) -> str | None:
        spent = self.spent()
        for name, limit in self._limits:
            if limit is not None and getattr(spent, name) >= limit:
                return f"budget.{name}={limit:g} is spent. To go on, raise it."
        return None
