"""The files in cluster/, checked without a cluster."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from functools import reduce
from importlib.resources import files
from operator import getitem
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config

from raylrl.commands.arguments import load_job
from raylrl.errors import UsageError

CLUSTER = Path(__file__).parents[2] / "cluster"
LAUNCHERS = ["aws.yaml", "gcp.yaml"]
MANIFESTS = ["kuberay/raycluster.yaml", "kuberay/rayjob.yaml"]
EXAMPLES = {"7b-16gpu.yaml": 16, "32b-64gpu.yaml": 64}
CAPACITY = "raylrl/capacity"
HEAD_CONTAINER = "headGroupSpec.template.spec.containers.0"


def read(name):
    return json.loads(json.dumps(yaml.safe_load((CLUSTER / name).read_text())))  # Anchors become separate copies.


def changed(tree, path, value):
    """Sets the value at a dotted path, in which a number is a list's index. Returns the tree."""
    keys = [int(key) if key.isdigit() else key for key in path.split(".")]
    *parents, last = keys
    reduce(getitem, parents, tree)[last] = value
    return tree


def ray_cluster(name):
    spec = read(name)["spec"]
    return spec.get("rayClusterSpec", spec)


def groups_of(spec):
    return [spec["headGroupSpec"], *spec["workerGroupSpecs"]]


def as_the_autoscaler_reads(spec):
    return _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": spec})


def autoscaling_config(name):
    return prepare_config(read(name)) if name in LAUNCHERS else as_the_autoscaler_reads(ray_cluster(name))


# Schemas


def check_launcher_schema(config):
    jsonschema.validate(config, json.loads((files("ray.autoscaler") / "ray-schema.json").read_text()))


@pytest.mark.parametrize("name", LAUNCHERS)
def test_launcher_files_match_rays_schema(name):
    check_launcher_schema(read(name))
    with pytest.raises(jsonschema.ValidationError, match="'label' was unexpected"):
        check_launcher_schema(changed(read(name), "available_node_types.spot.label", {}))


def check_pods(spec):
    for group in groups_of(spec):
        template = {"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]}
        kubernetes_validate.validate(template, "1.34", strict=True)


@pytest.mark.parametrize("name", MANIFESTS)
def test_pods_match_the_schema_of_kubernetes(name):
    check_pods(ray_cluster(name))
    with pytest.raises(jsonschema.ValidationError, match="'envfrom' was unexpected"):
        check_pods(changed(ray_cluster(name), f"{HEAD_CONTAINER}.envfrom", []))


def closed(schema):
    """Kubernetes refuses a field that a CRD does not list, where JSON Schema would allow it."""
    schema = schema | {key: closed(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if "properties" in schema:
        schema["properties"] = {name: closed(property_schema) for name, property_schema in schema["properties"].items()}
        schema.setdefault("additionalProperties", schema.get("x-kubernetes-preserve-unknown-fields", False))
    return schema


def check_against_crd(manifest, crd):
    version_name = manifest["apiVersion"].rpartition("/")[2]
    (version,) = [version for version in crd["spec"]["versions"] if version["name"] == version_name]
    jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"])).validate(manifest)


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="set KUBERAY_CRDS to KubeRay's config/crd/bases folder")
@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_match_kuberays_crds(name):
    crd = yaml.safe_load(Path(os.environ["KUBERAY_CRDS"], f"ray.io_{Path(name).stem}s.yaml").read_text())
    check_against_crd(read(name), crd)
    with pytest.raises(jsonschema.ValidationError, match="'typo' was unexpected"):
        check_against_crd(changed(read(name), "spec.typo", 1), crd)


def test_the_job_runs_on_the_same_cluster_as_the_standing_one():
    assert ray_cluster("kuberay/rayjob.yaml") == ray_cluster("kuberay/raycluster.yaml")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_slurm_script_passes_shellcheck():
    def findings(script):
        result = subprocess.run(["shellcheck", "-"], input=script, capture_output=True, text=True, check=False)
        return result.stdout + result.stderr

    script = (CLUSTER / "slurm.sh").read_text()
    assert findings(script) == ""
    assert "SC2068" in findings(script.replace('"$@"', "$@"))


# Safe defaults


def check_manifest_defaults(spec):
    head = spec["headGroupSpec"]
    assert spec["authOptions"]["mode"] == "token"
    assert spec["enableInTreeAutoscaling"] and spec["autoscalerOptions"]["version"] == "v2"
    assert head["serviceType"] == "ClusterIP"
    assert not head["enableIngress"]
    assert "headService" not in head
    for group in groups_of(spec):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        assert not pod.get("hostNetwork")
        assert not any("hostPort" in port for port in container["ports"])
        metrics_port = int(group["rayStartParams"]["metrics-export-port"])
        assert {"name": "metrics", "containerPort": metrics_port} in container["ports"]
        assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
        assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
        for variable in container.get("env", []):
            if "value" in variable:
                assert not re.search("AUTH|KEY|TOKEN", variable["name"])
    env = {variable["name"]: variable.get("value") for variable in head["template"]["spec"]["containers"][0]["env"]}
    assert env.get("RAYLRL_PROFILE") == "paper"
    assert {"RAY_CLUSTER_NAME", "RAY_CLUSTER_NAMESPACE"} <= env.keys()


def check_launcher_defaults(config):
    config = prepare_config(config)  # With Ray's own defaults, which open the dashboard.
    start = " ".join(config["head_start_ray_commands"])
    assert config.get("auth_mode") == "token"
    assert re.findall(r"--dashboard-host[= ](\S+)", start) == ["127.0.0.1"]
    assert "RAY_enable_autoscaler_v2=1" in start
    assert "security_group" not in config["provider"]
    assert "--env RAYLRL_PROFILE=paper" in config["docker"]["run_options"]
    assert all("CPU" in node_type["resources"] for node_type in config["available_node_types"].values())


def check_slurm_defaults(script):
    assert re.findall(r"RAY_AUTH_MODE=(\S+)", script) == ["token"]
    assert re.findall(r"--dashboard-host[= ](\S+)", script) == ["127.0.0.1"]
    assert not re.search("ray stop|pkill|killall", script)


def test_defaults_keep_the_job_api_private_and_authenticated():
    for name in MANIFESTS:
        check_manifest_defaults(ray_cluster(name))
    for name in LAUNCHERS:
        check_launcher_defaults(read(name))
    check_slurm_defaults((CLUSTER / "slurm.sh").read_text())


# The example settings


def settings_of(*words):
    return load_job(words, count_gpus=lambda: 0).settings


def most_gpus(settings):
    """By kind of node, with every pool at its maximum."""
    gpus, learner = Counter(), settings.models["policy"].learner
    gpus[learner.labels[CAPACITY]] += learner.workers * learner.gpus
    for model in settings.models.values():
        if model.is_hosted:
            gpus[model.labels[CAPACITY]] += model.max_replicas * model.tensor_parallel * model.gpus
    return gpus


def check_fit(gpus, config):
    types = config["available_node_types"].values()
    gpu_types = [node_type for node_type in types if node_type["resources"].get("GPU")]
    by_capacity = {node_type.get("labels", {}).get(CAPACITY): node_type for node_type in gpu_types}
    assert by_capacity.keys() == gpus.keys()
    for capacity, node in by_capacity.items():
        assert node["min_workers"] == 0
        assert node["resources"]["CPU"] >= node["resources"]["GPU"] == 8
        assert gpus[capacity] % 8 == 0 and gpus[capacity] <= 8 * node["max_workers"]
    assert gpus.total() <= 8 * config["max_workers"]


@pytest.mark.parametrize(("example", "total"), EXAMPLES.items())
def test_examples_claim_their_gpus_in_whole_nodes_that_every_cluster_can_add(example, total):
    settings = settings_of(f"config={CLUSTER / example}")
    assert settings.profile == "paper" and settings.models["judge"].is_hosted
    assert settings.models["policy"].learner.labels == {CAPACITY: "on-demand"}
    assert most_gpus(settings).total() == total
    for name in LAUNCHERS + MANIFESTS:
        check_fit(most_gpus(settings), autoscaling_config(name))


def test_the_jobs_command_loads_and_names_a_lasting_output():
    command = read("kuberay/rayjob.yaml")["spec"]["entrypoint"].replace("/opt/raylrl/cluster", str(CLUSTER))
    words = command.removeprefix("python -m raylrl.run ").split()
    assert settings_of(*words).output.startswith("s3://")
    with pytest.raises(UsageError):
        settings_of(*words, "models.policy.replica=2")
