"""How full vLLM is, by the statistics that its scheduler sends after each step. Importing this imports vLLM."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

MAX_LOAD = 2  # As a step begins, nearly all requests wait for their prefill, however much room the cache has.


class LoadLogger(StatLoggerBase):
    def __init__(self) -> None:
        self.load = 0.0
        """As `raylrl.records.Health.load`."""

    def record(self, scheduler_stats: Any, *other_stats: Any, **others: Any) -> None:
        if scheduler_stats is None:
            return
        # Requests that it has pre-empted wait too. Those whose pattern is being compiled are counted apart.
        running, waiting = scheduler_stats.num_running_reqs, scheduler_stats.num_waiting_reqs
        # Without the cache's share, a pool that had grown out of its queue would shrink right back into it.
        self.load = min(1 + waiting / max(running, 1), MAX_LOAD) if waiting else scheduler_stats.kv_cache_usage

    def log_engine_initialized(self) -> None:
        pass
