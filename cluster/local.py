"""Runs Ray's autoscaler on this machine until interrupted. Each worker node is a group of processes.

Once the job API answers, standard output has the lines that point another shell at it, and then "# ready".
"""

import argparse
import contextlib
import ctypes
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import psutil

HOST = "127.0.0.1"
PROVIDER = "raylrl.cluster.local_nodes.LocalNodes"
HEAD_ID, HEAD_TYPE = "f" * 51 + "00000", "ray.head.default"  # As the provider knows the head.
OBJECT_STORE_BYTES = 500_000_000  # By default, each node would take 30% of the machine's memory.
START_TIMEOUT_S, STOP_TIMEOUT_S, POLL_S = 180, 20, 0.2
PR_SET_CHILD_SUBREAPER = 36


def parse_flags() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 0:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--nodes", type=count, default=4, help="the most worker nodes")
    parser.add_argument("--cpus", type=count, default=2, help="logical CPUs of a worker node")
    parser.add_argument("--gpus", type=count, default=0, help="logical GPUs of a worker node")
    parser.add_argument("--head-cpus", type=count, default=0, help="logical CPUs of the head")
    parser.add_argument("--idle-s", type=float, default=30, help="how long an idle node stays")
    parser.add_argument("--port", type=int, default=6379, help="of Ray's control store")
    parser.add_argument("--dashboard-port", type=int, default=8265, help="of the dashboard and the job API")
    parser.add_argument("--metrics-port", type=int, default=8080, help="of the head's Prometheus metrics")
    parser.add_argument("--temp-dir", type=Path, help="keeps Ray's logs here, not in a folder that is removed")
    flags = parser.parse_args()
    if not flags.idle_s >= 0:
        parser.error("--idle-s must be 0 or more")
    for name in ("port", "dashboard_port", "metrics_port"):
        if not is_free(port := getattr(flags, name)):
            parser.error(f"port {port} is not free; choose another with --{name.replace('_', '-')}")
    return flags


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError):
        return False
    return port > 0


def autoscaling_config(flags: argparse.Namespace) -> dict:
    """A node is on-demand or spot, as on a cloud. `--nodes` limits the two together."""
    resources = {"CPU": flags.cpus, "object_store_memory": OBJECT_STORE_BYTES}
    resources |= {"GPU": flags.gpus} if flags.gpus else {}
    worker = {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": flags.nodes}
    node_types = {it: worker | {"labels": {"raylrl/capacity": it}} for it in ("on-demand", "spot")}
    node_types[HEAD_TYPE] = {"resources": {"CPU": flags.head_cpus}, "node_config": {}, "max_workers": 0}
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "local",
        "max_workers": flags.nodes,
        "idle_timeout_minutes": flags.idle_s / 60,
        "upscaling_speed": 1000,
        "available_node_types": node_types,
        "head_node_type": HEAD_TYPE,
        "provider": {
            "type": "external",
            "module": PROVIDER,
            "gcs_address": f"{HOST}:{flags.port}",
            "head_node_id": HEAD_ID,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
        },
        # Ray fills in no defaults for an external provider.
        **{f"{it}_commands": [] for it in commands},
        **{it: {} for it in ("auth", "docker", "file_mounts")},
        **{it: [] for it in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        "file_mounts_sync_continuously": False,
    }


def token_file(private: Path) -> Path:
    if given := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        if not Path(given).is_file() or not Path(given).read_text().strip():
            sys.exit(f"RAY_AUTH_TOKEN_PATH names {given}, which holds no token. Unset it to have one made.")
        return Path(given).resolve()
    (private / "token").write_text(secrets.token_hex(32))
    return private / "token"


def head_environment(flags: argparse.Namespace, token: Path) -> dict[str, str]:
    dropped = {"RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_TOKEN"}
    if len([it for it in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if it]) < flags.gpus:
        dropped.add("CUDA_VISIBLE_DEVICES")  # Ray refuses to start a node with more GPUs than this lists.
    return {name: value for name, value in os.environ.items() if name not in dropped} | {
        # A job's `python` is this one, whether or not its environment is active.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this gives every node the loopback address.
        "RAY_enable_autoscaler_v2": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_worker_maximum_startup_concurrency": "8",  # Or Ray warns of each actor on a head with no CPUs.
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }


def head_command(flags: argparse.Namespace, config: Path, temp_dir: Path) -> list[str]:
    options = {
        "num-cpus": flags.head_cpus,
        "num-gpus": 0,
        "object-store-memory": OBJECT_STORE_BYTES,
        "port": flags.port,
        "dashboard-host": HOST,
        "dashboard-port": flags.dashboard_port,
        "metrics-export-port": flags.metrics_port,
        # Any free ports, so that two clusters can share a machine.
        "dashboard-agent-listen-port": 0,
        "min-worker-port": 0,
        "max-worker-port": 0,
        "autoscaling-config": config,
        "temp-dir": temp_dir,
    }
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--disable-usage-stats"]
    return [*start, *(f"--{name}={value}" for name, value in options.items())]


def exports(flags: argparse.Namespace, token: Path) -> dict[str, str]:
    return {
        "RAY_ADDRESS": f"{HOST}:{flags.port}",
        "RAY_API_SERVER_ADDRESS": f"http://{HOST}:{flags.dashboard_port}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
    } | ({"RAY_AUTH_TOKEN": ""} if os.environ.get("RAY_AUTH_TOKEN") else {})  # It would win over the file.


def job_api_answers(port: int, token: Path) -> bool:
    headers = {"Authorization": f"Bearer {token.read_text().strip()}"}
    request = urllib.request.Request(f"http://{HOST}:{port}/api/jobs/", headers=headers)
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=2).close()
    except OSError:
        return False
    return True


def watch(head: subprocess.Popen, log: Path, until: Callable[[], object], timeout_s: float = float("inf")) -> None:
    deadline = time.monotonic() + timeout_s
    while not until():
        if head.poll() is not None:
            sys.exit(f"{log.read_text()}\nRay's head ended with status {head.returncode}. Its output is above.")
        if time.monotonic() > deadline:
            sys.exit(f"{log.read_text()}\nThe job API did not answer in {timeout_s} s. Ray's output is above.")
        reap_orphans(head)
        time.sleep(POLL_S)


def adopt_orphans() -> None:
    """A node's agents and workers can outlive their parents. On Linux they then become our children."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_orphans(head: subprocess.Popen) -> None:
    if sys.platform == "linux":
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != head.pid:
            os.waitpid(ended.si_pid, 0)


def end_descendants() -> None:
    """Not `ray stop`, which ends every cluster on the machine. This repeats, as a node may be starting."""
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while processes := psutil.Process().children(recursive=True):
        if time.monotonic() > deadline:
            sys.exit(f"These processes did not end: {[it.pid for it in processes]}")
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


def main() -> None:
    flags = parse_flags()
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    adopt_orphans()
    # Under /tmp, because Ray's socket paths must stay within 107 bytes.
    with tempfile.TemporaryDirectory(prefix="raylrl-", dir="/tmp") as folder:
        private = Path(folder)
        token, config, log = token_file(private), private / "autoscaler.json", private / "head.log"
        config.write_text(json.dumps(autoscaling_config(flags)))
        temp_dir = (flags.temp_dir or private / "ray").resolve()
        with log.open("w") as output:
            command, env = head_command(flags, config, temp_dir), head_environment(flags, token)
            head = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
        address_file = temp_dir / "ray_current_cluster"  # The last thing that `ray start` writes.

        def is_ready() -> bool:
            return address_file.exists() and job_api_answers(flags.dashboard_port, token)

        try:
            print(f"Starting Ray. Its logs are in {temp_dir}/session_latest/logs. Ctrl-C ends it.", file=sys.stderr)
            watch(head, log, lambda: signals or is_ready(), START_TIMEOUT_S)
            if not signals:
                lines = [f"export {name}={shlex.quote(value)}" for name, value in exports(flags, token).items()]
                print(*lines, "# ready", sep="\n", flush=True)
            watch(head, log, lambda: signals)
        finally:
            end_descendants()
            if address_file.exists() and address_file.read_text().strip() == f"{HOST}:{flags.port}":
                address_file.unlink()


if __name__ == "__main__":
    main()
