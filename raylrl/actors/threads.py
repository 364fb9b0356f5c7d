"""Shares a node's cores among the roles that compute at the same time. More threads than cores is very slow."""

import os

import psutil

from raylrl.config.settings import Settings


def thread_count(settings: Settings, name: str, peers: int) -> int:
    """Threads for one of the `peers` processes of a role of the model `name`."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(usable, psutil.cpu_count(logical=False) or usable)
    roles_at_once = 2 if settings.staleness else 1  # Without overlap, sampling and learning take turns.
    return max(round(cores * settings.models[name].cpu_share) // (peers * roles_at_once), 1)
