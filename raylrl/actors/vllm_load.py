"""Measures how full a vLLM engine is, so that the autoscaler can tell when the model needs another engine.

vLLM's scheduler hands its statistics to a logger after each step. Importing this file imports vLLM.
"""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

# As a training step begins, nearly all requests wait for their prefill, however much room the cache has. Without this
# limit, that moment would count as a need for very many replicas.
MAX_LOAD = 2


class LoadLogger(StatLoggerBase):
    """A vLLM statistics logger that logs nothing, and only keeps the engine's latest load."""

    def __init__(self) -> None:
        self.load = 0.0
        """How many engines like this one the present work would fill. Above 1, requests are waiting."""

    def record(self, scheduler_stats: Any, *other_stats: Any, **others: Any) -> None:
        """Updates `load`. vLLM calls this after each step, though not always with the scheduler's statistics."""
        if scheduler_stats is None:
            return
        running = scheduler_stats.num_running_reqs
        # This counts the requests that vLLM has pre-empted, but not those that are waiting for the regular
        # expression of their constrained decoding to be compiled.
        waiting = scheduler_stats.num_waiting_reqs
        if waiting:
            self.load = min(1 + waiting / max(running, 1), MAX_LOAD)
        else:
            # Without a queue, the load is the share of the KV cache in use. With a load of 0, the autoscaler would
            # remove the engine that it had just added to clear the queue, and the queue would come back.
            self.load = scheduler_stats.kv_cache_usage

    def log_engine_initialized(self) -> None:
        """Does nothing. vLLM requires the method."""
