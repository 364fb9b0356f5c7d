import asyncio
import gc
import inspect
import os
import shutil
import tempfile
from dataclasses import dataclass

import pytest

# Set before Ray or DeepSpeed is imported. Tests use no GPU, and never a cluster or a cache of the user's.
SCRATCH = tempfile.mkdtemp(prefix="raylrl-")
os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", RAY_ADDRESS="local", RAYLRL_CACHE=f"{SCRATCH}/cache")
os.environ.update(RAYLRL_STORAGE=f"{SCRATCH}/runs", RAY_TMPDIR=SCRATCH, HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ["XDG_STATE_HOME"] = f"{SCRATCH}/state"
os.environ.pop("RAYLRL_PROFILE", None)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # A thread that spins while it waits would take a core from another role.
if "PYTEST_XDIST_WORKER" in os.environ:  # The processes share the cores, and tiny models gain nothing from threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (Or the other process's tests would starve Ray's workers.)


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist one process runs the quick tests that need Ray, on one cluster. Other files are kept whole.

    Tests that need a longer timeout come first, so that no process is left to work alone at the end.
    """
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))
    for item in items:
        is_slow = item.get_closest_marker("slow") or item.get_closest_marker("vllm")
        shares_ray = "cluster" in item.fixturenames and not is_slow
        item.add_marker(pytest.mark.xdist_group("ray" if shares_ray else item.location[0]))


def pytest_collection_finish():
    gc.freeze()  # DeepSpeed collects garbage for each model, and would scan all the imported modules every time.


def pytest_pyfunc_call(pyfuncitem):
    if inspect.iscoroutinefunction(pyfuncitem.obj):
        asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}))
        return True
    return None


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama with tied embeddings."""
    from raylrl.commands.selftest.tiny import save, tiny_model

    return save(tiny_model(), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """The folder of a tiny model that often calls the tool `add`."""
    from tests.support.models import save_caller

    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="session")
def process_group():
    import torch.distributed as dist

    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def cluster():
    """One Ray cluster of two CPUs, which commands run in this process attach to."""
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture
def judge():
    from tests.support.judge import ScriptedJudge

    with ScriptedJudge() as server:
        yield server
        server.shutdown()


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def raylrl(capsys):
    """Runs the command in this process."""
    from raylrl.commands.cli import main

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return Result(status, *capsys.readouterr())

    return run
