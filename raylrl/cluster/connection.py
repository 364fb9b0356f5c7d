"""Connects to a Ray cluster: the one that is running, as under `ray job submit`, or else a new one on this machine.

Ray is imported only inside functions, since commands that merely check settings import this file too.

A "role" is a group of processes with one purpose, such as a learner or a model's engines. A "pool" is the replicas
(Ray actors) that serve one model, or the sandbox. A "profile" is a preset of model sizes for some hardware: cpu, gpu
or paper.
"""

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

from raylrl.cluster.gpu_memory import local_gpu_sizes_gb
from raylrl.cluster.nodes import Inventory, cluster_inventory, live_nodes
from raylrl.cluster.placement import check_fit, wait_for_room
from raylrl.cluster.resources import Resources, total_gpus
from raylrl.config.settings import Settings
from raylrl.console import print_results, stdout_reserved_for_results
from raylrl.errors import RunError, UsageError, first_line

T = TypeVar("T")
QUIET_RAY_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
EXIT_TIMEOUT_S = 3
CONNECT_TIMEOUT_S = 20
MIN_STARTUP_CONCURRENCY = 8
HOST_AND_PORT = re.compile(r"[^/]+:\d+")


def count_local_gpus() -> float:
    """Returns how many GPUs this process may use on this machine."""
    return len(local_gpu_sizes_gb())


def count_cluster_gpus() -> float:
    """Returns how many GPUs the running cluster can have, or this machine's GPUs if no cluster is running.

    GPUs that an autoscaler could add are counted too. Otherwise a cluster that has scaled to zero would be taken for a
    machine without GPUs.
    """
    if not connect_if_cluster_runs():
        return count_local_gpus()
    nodes = cluster_inventory()  # These are the nodes that are up, and those that the autoscaler could start.
    if not nodes.lists_all_nodes:
        raise UsageError(
            "This cluster autoscales, and its node types cannot be read, so its GPUs cannot be counted. "
            "Set profile=cpu, gpu or paper, or $RAYLRL_PROFILE."
        )
    return nodes.max_total("GPU")


def run_on_cluster(work: Callable[[], Coroutine[Any, Any, T]], settings: Settings, resources: Sequence[Resources]) -> T:
    """Runs `work` with Ray connected, and returns its result. If no cluster is running, one is started just for it.

    `resources` are what each of the run's roles will ask for. Raises at once if the roles can never fit.
    """

    async def work_once_there_is_room() -> T:
        # Pools and learners wait for their own room as they start. The other roles, such as rollout workers, do not.
        other_roles = [role for role in resources if not role.pool_name and not role.learner_name]
        await wait_for_room(other_roles, settings.timeouts.start_s)
        return await work()

    if connect_if_cluster_runs():
        check_fit(resources, cluster_inventory(), settings)
        return _run_interruptibly(work_once_there_is_room)
    if total_gpus(resources) > count_local_gpus():
        gpus_of_roles = [
            f"{needs.display_name} {total_gpus([needs]):g}" for needs in resources if needs.gpus_per_process
        ]
        listed = ", ".join(gpus_of_roles)
        raise UsageError(
            f"These settings need more GPUs ({listed}) than this machine's {count_local_gpus():g}. "
            "Leave out gpus= to plan for this machine, choose profile=cpu, or submit the job to a cluster."
        )
    with _own_cluster():
        check_fit(resources, Inventory(live_nodes()), settings)
        return _run_interruptibly(work)


def hold_own_cluster() -> None:
    """Prints the address of a new cluster on this machine, and keeps the cluster up until standard input ends."""
    import ray

    # raylrl's Python API runs this in a subprocess, and reads the address from its standard output. So nothing else may
    # be printed there.
    with stdout_reserved_for_results(), _own_cluster():
        print_results([ray.get_runtime_context().gcs_address])
        sys.stdin.read()


@contextlib.contextmanager
def _own_cluster() -> Iterator[None]:
    """Keeps a new cluster on this machine for the length of the block, and then ends all of its processes."""
    import ray

    children_before = set(psutil.Process().children(recursive=True))
    try:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Ray warns when there are four times as many processes as this setting, whose default is the number of cores.
        # Each role is a process, so on a small machine the default would always give that warning.
        startup_concurrency = max(os.cpu_count() or 1, MIN_STARTUP_CONCURRENCY)
        os.environ.setdefault("RAY_worker_maximum_startup_concurrency", str(startup_concurrency))
        ray.init(address="local", include_dashboard=False, **QUIET_RAY_OPTIONS)
        yield
    finally:
        previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second Ctrl-C would strand the processes.
        cluster_processes = set(psutil.Process().children(recursive=True)) - children_before
        ray.shutdown()
        end_processes(cluster_processes)  # `ray.shutdown` returns while Ray's agents and workers are still running.
        signal.signal(signal.SIGINT, previous_handler)


def configured_ray_address() -> str | None:
    """Returns the address in $RAY_ADDRESS, or else that of a cluster from `ray start`, or None.

    Ray's own address "auto" is not used, as it would also find the private cluster of another raylrl command.
    """
    from ray._private.utils import read_ray_address

    # `read_ray_address` is private to Ray. It reads the file in which `ray start` records its cluster's address.
    address = os.environ.get("RAY_ADDRESS") or read_ray_address()
    return None if address == "local" else address


def connect_if_cluster_runs() -> bool:
    """Returns whether a cluster is running, and connects to it if this process has not yet."""
    import ray

    if ray.is_initialized():
        return True
    address = configured_ray_address()
    if not address:
        return False
    if address.startswith(("http://", "https://")):
        raise UsageError(f"RAY_ADDRESS={address} is a job server. Use `ray job submit`, or set RAY_ADDRESS=local.")
    try:
        # A plain connection is tried first, as `ray.init` would go on trying a dead cluster's address for minutes.
        if HOST_AND_PORT.fullmatch(address):
            host, _, port = address.rpartition(":")
            host = host.strip("[]")  # An IPv6 address is written in brackets.
            socket.create_connection((host, int(port)), CONNECT_TIMEOUT_S).close()
        ray.init(address=address, **QUIET_RAY_OPTIONS)
    except (OSError, ValueError) as error:
        cause = first_line(error).rstrip(".")
        raise RunError(
            f"Cannot reach the Ray cluster at {address}: {cause}. Set RAY_ADDRESS=local to run without it."
        ) from None
    return True


def _run_interruptibly(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Runs `work` in an event loop, with SIGTERM acting as Ctrl-C does, so that a run can save before it ends.

    Ray's own handler of SIGTERM would exit on the spot.
    """

    def interrupt(*handler_arguments: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second SIGTERM must not cut the saving short.
        signal.raise_signal(signal.SIGINT)

    previous_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        return asyncio.run(work())
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def end_processes(processes: Collection[psutil.Process], timeout_s: float = EXIT_TIMEOUT_S) -> None:
    """Kills the processes, and waits up to `timeout_s` for them to be gone."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=timeout_s)
