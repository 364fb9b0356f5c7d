"""The Ray cluster: the one that is running, as under `ray job submit`, or else one of our own on this machine."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

import psutil

from raylrl.cluster.gpu_memory import local_cards_gb
from raylrl.cluster.nodes import Inventory, inventory, live_nodes
from raylrl.cluster.placement import check_fit, wait_for_room
from raylrl.cluster.resources import Resources, total_gpus
from raylrl.config.settings import Settings
from raylrl.console import only_results, print_results
from raylrl.errors import RunError, UsageError, first_line

T = TypeVar("T")
QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
EXIT_TIMEOUT_S, CONNECT_TIMEOUT_S = 3, 20


def local_gpus() -> float:
    return len(local_cards_gb())


def cluster_gpus() -> float:
    """Includes GPUs that an autoscaler could bring, or a cluster that has scaled to zero would pass for a laptop."""
    if not is_attached():
        return local_gpus()
    nodes = inventory()
    if not nodes.is_whole:
        raise UsageError(
            "This cluster autoscales, and its node types cannot be read, so its GPUs cannot be counted. "
            "Set profile=cpu, gpu or paper, or $RAYLRL_PROFILE."
        )
    return nodes.most("GPU")


def run_on_cluster(work: Callable[[], Coroutine[Any, Any, T]], settings: Settings, resources: Sequence[Resources]) -> T:
    """Runs `work` with Ray connected, if `claims` can ever fit. A cluster that we start always ends with it."""

    async def once_workers_have_room() -> T:
        await wait_for_room([it for it in resources if not (it.pool or it.learner)], settings.timeouts.start_s)
        return await work()

    if is_attached():
        check_fit(resources, inventory(), settings)
        return _run(once_workers_have_room)
    if total_gpus(resources) > local_gpus():
        listed = ", ".join(f"{it.role} {total_gpus([it]):g}" for it in resources if it.gpus)
        raise UsageError(
            f"These settings need more GPUs ({listed}) than this machine's {local_gpus():g}. "
            "Leave out gpus= to plan for this machine, choose profile=cpu, or submit the job to a cluster."
        )
    with _own_cluster():
        check_fit(resources, Inventory(live_nodes()), settings)
        return _run(work)


def hold_own_cluster() -> None:
    """Prints the address of a new cluster on this machine, and keeps that up until standard input ends."""
    import ray

    with only_results(), _own_cluster():
        print_results([ray.get_runtime_context().gcs_address])
        sys.stdin.read()


@contextlib.contextmanager
def _own_cluster() -> Iterator[None]:
    import ray

    before = set(psutil.Process().children(recursive=True))
    try:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Each role is a process, and Ray warns when those outnumber this fourfold. Its default is the core count.
        os.environ.setdefault("RAY_worker_maximum_startup_concurrency", str(max(os.cpu_count() or 1, 8)))
        ray.init(address="local", include_dashboard=False, **QUIET)
        yield
    finally:
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second Ctrl-C would strand the processes.
        ours = set(psutil.Process().children(recursive=True)) - before
        ray.shutdown()
        end_processes(ours)  # Ray leaves its agents and workers to notice, in their own time, that it has gone.
        signal.signal(signal.SIGINT, interrupt)


def configured_address() -> str | None:
    """That of $RAY_ADDRESS or of `ray start`. Not "auto", which would also find another command's private cluster."""
    from ray._private.utils import read_ray_address

    address = os.environ.get("RAY_ADDRESS") or read_ray_address()
    return None if address == "local" else address


def is_attached() -> bool:
    """Connects to the cluster that is running, if there is one."""
    import ray

    if ray.is_initialized():
        return True
    if not (address := configured_address()):
        return False
    if address.startswith(("http://", "https://")):
        raise UsageError(f"RAY_ADDRESS={address} is a job server. Use `ray job submit`, or set RAY_ADDRESS=local.")
    try:
        if re.fullmatch(r"[^/]+:\d+", address):  # Ray itself would try a dead cluster's address for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
        ray.init(address=address, **QUIET)
    except (OSError, ValueError) as error:
        advice = "Set RAY_ADDRESS=local to run without it."
        raise RunError(
            f"Cannot reach the Ray cluster at {address}: {first_line(error).rstrip('.')}. {advice}"
        ) from None
    return True


def _run(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    def unwind(*handler_arguments: object) -> None:
        """As Ctrl-C does, where Ray's own handler would exit on the spot. A repeat must not cut the saving short."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        return asyncio.run(work())
    finally:
        signal.signal(signal.SIGTERM, previous)


def end_processes(processes: Collection[psutil.Process], timeout_s: float = EXIT_TIMEOUT_S) -> None:
    """Kills them, and waits until they are gone."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=timeout_s)
