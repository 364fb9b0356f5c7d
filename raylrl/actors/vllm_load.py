"""Measures how full a vLLM engine is, so that the autoscaler can tell when its pool needs another replica.

vLLM's scheduler hands its statistics to a logger after each step. Importing this file imports vLLM.
"""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

# As a training step begins, nearly all requests wait for their prefill, however much room the cache has. Without this
# limit, that moment would count as a need for very many replicas.
MAX_LOAD = 2


class LoadLogger(StatLoggerBase):
    def __init__(self) -> None:
        self.load = 0.0
        """How many engines like this one its present work would fill. Above 1, requests are waiting."""

    def record(self, scheduler_stats: Any, *other_stats: Any, **others: Any) -> None:
        if scheduler_stats is None:
            return
        running = scheduler_stats.num_running_reqs
        # This counts the requests that vLLM has pre-empted, but not those whose pattern is being compiled.
        waiting = scheduler_stats.num_waiting_reqs
        if waiting:
            self.load = min(1 + waiting / max(running, 1), MAX_LOAD)
        else:
            # If no queue counted as no load, a pool that had grown out of its queue would shrink right back into it.
            self.load = scheduler_stats.kv_cache_usage

    def log_engine_initialized(self) -> None:
        """Does nothing. vLLM requires the method."""
