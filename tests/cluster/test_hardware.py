import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from raylrl.cluster import gpu_memory as cards
from raylrl.cluster import hardware
from raylrl.cluster.nodes import Inventory, Node, with_node_types
from raylrl.cluster.resources import total_gpus, training_run_resources
from raylrl.errors import UsageError
from raylrl.sizing.fitting import fit_to_gpus
from tests.sizing.shapes import one_policy, write_folders
from tests.support.messages import lines_naming, naming

H100 = {"GPU": 8, "CPU": 64, "accelerator_type:H100": 1}
LISTING = "0, GPU-aaaa, 81559\n1, GPU-bbbb, 23034\n2, GPU-cccc, [N/A]\n"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("shapes"))


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """A stand-in that lists three cards."""
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\nprintf '{LISTING}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(hardware, "connect_if_cluster_runs", lambda: False)


@pytest.fixture
def ray_cluster(monkeypatch):
    """Describes a cluster in Ray's place: its nodes that are up, and the types that its autoscaler has."""

    def describe(*up, busy=0, **kinds):
        live = [Node({}, id="head"), *(replace(node, id=f"up-{n}") for n, node in enumerate(up))]
        types = {
            name: {"resources": resources, "max_workers": 8, "labels": {"kind": name}}
            for name, resources in kinds.items()
        }
        nodes = with_node_types(live, Counter(), {"available_node_types": types}) if kinds else Inventory(live)
        monkeypatch.setattr(hardware, "connect_if_cluster_runs", lambda: True)
        monkeypatch.setattr(hardware, "cluster_inventory", lambda: nodes)
        monkeypatch.setattr(hardware, "unclaimed_inventory", lambda: Inventory(live[: len(live) - busy]))
        monkeypatch.setattr(cards, "_with_reported_sizes", lambda nodes: nodes)

    return describe


def gpus_of(job):
    return total_gpus(training_run_resources(fit_to_gpus(job)))


@pytest.mark.usefixtures("nvidia_smi")
@pytest.mark.parametrize(
    ("visible", "sizes_gb"),
    [
        (None, [79.647, 22.494, None]),
        ("1", [22.494]),
        ("GPU-bb,0", [22.494, 79.647]),
        ("", []),
        ("0,-1,1", [79.647]),
        ("MIG-dddd", [None]),
    ],
)
def test_a_machines_cards_are_those_that_cuda_would_show(monkeypatch, visible, sizes_gb):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cards.local_gpu_sizes_gb() == pytest.approx(sizes_gb, abs=1e-3)


@pytest.mark.usefixtures("nvidia_smi")
def test_a_machine_is_planned_for_its_smallest_card_and_a_declared_size_must_be_true(folders, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    job = one_policy(folders["1.5B"], profile="gpu")
    assert gpus_of(job) == 2 and lines_naming(capsys.readouterr().err, "2", "2 x 22.5 GB")
    assert gpus_of(job.with_settings({"cluster": {"gpus": 1}})) == pytest.approx(1, abs=0.01)
    assert gpus_of(job.with_settings({"cluster": {"gpu_memory_gb": 24}})) == 2
    with pytest.raises(UsageError, match=naming("gpu_memory_gb", "80", "policy learner", "22.5")):
        fit_to_gpus(job.with_settings({"cluster": {"gpus": 2, "gpu_memory_gb": 80}}))
    with pytest.raises(UsageError, match=naming("cluster.gpus", "3", "machine", "2")):
        fit_to_gpus(job.with_settings({"cluster": {"gpus": 3}}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(UsageError, match=naming("memory", "nvidia-smi", "gpu_memory_gb=")):
        fit_to_gpus(job)


def test_an_autoscaler_starts_the_profiles_gpus_or_the_least_that_fit_or_those_asked_for(folders, ray_cluster):
    ray_cluster(a=H100)
    job = one_policy(folders["7B"])
    assert gpus_of(job) == 8 and gpus_of(job.with_settings({"cluster": {"gpus": 24}})) == 24
    assert gpus_of(one_policy(folders["32B"], "learner.offload=false")) == 16
    ray_cluster(a={"GPU": 1, "CPU": 4, "accelerator_type:L4": 1})
    assert gpus_of(one_policy(folders["1.5B"], profile="gpu")) == pytest.approx(1, abs=0.01)


def test_all_gpus_that_are_up_are_used_but_not_those_of_another_job(folders, ray_cluster):
    job = one_policy(folders["7B"])
    ray_cluster(*[Node(H100)] * 3, a=H100)
    assert gpus_of(job) == 24
    ray_cluster(*[Node(H100)] * 3, busy=3, a=H100)
    assert gpus_of(job) == 8
    ray_cluster(*[Node(H100)] * 3, busy=1)
    assert gpus_of(job) == 16


def test_a_role_is_sized_for_the_nodes_that_suit_it_and_stays_within_them(folders, ray_cluster):
    ray_cluster(Node(H100 | {"GPU": 2}, {"kind": "large"}), Node({"GPU": 8, "CPU": 7}, gpu_memory_gb=22.5))
    policy = fit_to_gpus(one_policy(folders["1.5B"], "learner.labels.kind=large")).settings.models["policy"]
    # Seven CPUs leave room for seven engines.
    assert (policy.learner.workers, policy.learner.zero, policy.replicas) == (2, 0, 7)
    with pytest.raises(UsageError, match=naming("no node", "labels", "models.policy")):
        fit_to_gpus(one_policy(folders["1.5B"], "labels.kind=absent"))


def test_a_type_of_two_sizes_takes_that_of_a_node_that_is_up_or_must_be_declared(folders, ray_cluster):
    a100 = {"GPU": 4, "CPU": 64, "accelerator_type:A100": 1}
    job = one_policy(folders["7B"])
    ray_cluster(a=a100)
    with pytest.raises(UsageError, match=naming("nvidia-smi", "gpu_memory_gb=80")):
        fit_to_gpus(job)
    assert gpus_of(job.with_settings({"cluster": {"gpu_memory_gb": 80}})) == 8
    ray_cluster(Node(a100, gpu_memory_gb=80), a=a100)
    assert gpus_of(job) == 8


def test_nodes_that_are_yet_to_join_are_taken_to_be_like_those_that_have(folders, ray_cluster):
    ray_cluster(Node(H100))
    job = one_policy(folders["7B"], "learner.workers=8")
    with pytest.raises(UsageError, match=naming("GPUs", "1 more", "8")):
        fit_to_gpus(job.with_settings({"colocate": False}))
    assert gpus_of(job) == 8  # In turns.
    assert gpus_of(job.with_settings({"cluster": {"wait_for_nodes": True}})) == 16


def test_offload_on_declared_gpus_is_refused_if_the_real_hosts_are_too_small(folders, ray_cluster):
    ray_cluster(a=H100 | {"memory": 100 * 2**30})
    job = one_policy(folders["7B"], "learner.workers=1", "/gpus=8", "/gpu_memory_gb=80")
    with pytest.raises(UsageError, match=naming("141.9 GB", "host memory", "51.9 more")):
        fit_to_gpus(job)


@pytest.mark.slow
@pytest.mark.usefixtures("nvidia_smi")
def test_a_node_that_is_up_is_asked_for_its_cards_and_its_host_memory():
    script = "import ray; from raylrl.cluster.hardware import find_hardware; "
    script += "ray.init(address='local', num_cpus=1, num_gpus=1, include_dashboard=False); "
    script += "print([[node.gpus, node.gpu_memory_gb, node.host_gb] for node in find_hardware().gpu_nodes]); "
    script += "ray.shutdown()"
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"CUDA_VISIBLE_DEVICES": "1"})
    assert json.loads(output.splitlines()[-1]) == [[1, 23034 / 1024, cards.local_host_memory_gb()]]
