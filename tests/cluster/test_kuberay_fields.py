"""The manifests' fields outside the pod templates, checked against facts read from KubeRay's CRDs.

The facts are those of version v1 in ray-project/kuberay at commit 017710c025a86af5225c0e68cd78fb06e2918296:

    helm-chart/kuberay-operator/crds/ray.io_rayclusters.yaml
    helm-chart/kuberay-operator/crds/ray.io_rayjobs.yaml

The table has only the fields that the manifests use. None of them has a pattern, a minimum, a maximum or a validation
rule there. To use another field, read its declaration in the CRDs and add a row.
"""

from typing import NamedTuple

import pytest

from tests.cluster.test_files import MANIFESTS, read


class Field(NamedTuple):
    type: type
    among: tuple | range | None = None
    required: tuple = ()
    values: type | None = None  # Of a map with keys of any name.
    enter: bool = True


INT32 = Field(int, among=range(-(2**31), 2**31))
STRING_MAP = Field(dict, values=str)
POD_TEMPLATE = Field(dict, enter=False)  # test_files.py checks these.


def cluster_at(path):
    """Both CRDs say the same of these fields. `[]` stands for an item of a list."""
    rows = {
        "authOptions": Field(dict),
        "authOptions.mode": Field(str, among=("disabled", "token")),
        "autoscalerOptions": Field(dict),
        "autoscalerOptions.idleTimeoutSeconds": INT32,
        "autoscalerOptions.version": Field(str, among=("v1", "v2")),
        "enableInTreeAutoscaling": Field(bool),
        "headGroupSpec": Field(dict, required=("template",)),
        "headGroupSpec.enableIngress": Field(bool),
        "headGroupSpec.rayStartParams": STRING_MAP,
        "headGroupSpec.serviceType": Field(str),
        "headGroupSpec.template": POD_TEMPLATE,
        "rayVersion": Field(str),
        "workerGroupSpecs": Field(list),
        "workerGroupSpecs[]": Field(dict, required=("groupName", "maxReplicas", "minReplicas", "template")),
        "workerGroupSpecs[].groupName": Field(str),
        "workerGroupSpecs[].labels": STRING_MAP,
        "workerGroupSpecs[].maxReplicas": INT32,
        "workerGroupSpecs[].minReplicas": INT32,
        "workerGroupSpecs[].rayStartParams": STRING_MAP,
        "workerGroupSpecs[].resources": STRING_MAP,
        "workerGroupSpecs[].template": POD_TEMPLATE,
    }
    return {path: Field(dict, required=("headGroupSpec",))} | {f"{path}.{key}": field for key, field in rows.items()}


TOP = {
    "": Field(dict),
    "apiVersion": Field(str, among=("ray.io/v1",)),  # The CRDs' group, and the version that was read.
    "kind": Field(str),
    "metadata": Field(dict, enter=False),  # The CRDs declare nothing inside it.
}
FIELDS = {
    "RayCluster": TOP | cluster_at("spec"),
    "RayJob": {
        **TOP,
        "spec": Field(dict),
        "spec.backoffLimit": INT32,
        "spec.entrypoint": Field(str),
        **cluster_at("spec.rayClusterSpec"),
        "spec.shutdownAfterJobFinishes": Field(bool),
        "spec.ttlSecondsAfterFinished": INT32,
    },
}


def faults(value, table, path=""):
    field = table.get(path)
    if field is None:
        yield f"{path} is not in the table"
    elif type(value) is not field.type:  # Not isinstance, to which True is an int.
        yield f"{path} has the wrong type"
    elif field.among is not None and value not in field.among:
        yield f"{path} has the wrong value"
    elif field.values:
        yield from (f"{path}.{key} has the wrong type" for key, item in value.items() if type(item) is not field.values)
    elif field.type is list:
        for item in value:
            yield from faults(item, table, f"{path}[]")
    elif field.type is dict and field.enter:
        yield from (f"{path}.{key} is missing" for key in field.required if key not in value)
        for key, item in value.items():
            yield from faults(item, table, f"{path}.{key}" if path else key)


def faults_of(manifest):
    return list(faults(manifest, FIELDS[manifest["kind"]]))


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_agree_with_the_table(name):
    assert faults_of(read(name)) == []
