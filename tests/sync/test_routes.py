"""Which transport an engine gets its weights by."""

import subprocess
import sys

import pytest

from raylrl.config.models import ModelSettings
from raylrl.sync.routes import choose_transport


@pytest.mark.parametrize(
    ("engine_gpus", "learner_gpus", "replicas", "expected"),
    [
        (0, 0, 2, "broadcast"),
        (1, 1, 2, "broadcast"),
        (1, 0.3, 2, "broadcast"),
        (0.3, 1, 1, "broadcast"),
        (0.3, 1, 2, "object store"),
        (0.3, 0.3, 1, "object store"),
        (1, 0, 1, "object store"),
    ],
)
def test_weights_go_by_broadcast_unless_two_members_could_share_a_gpu(engine_gpus, learner_gpus, replicas, expected):
    model = ModelSettings(gpus=engine_gpus, replicas=replicas, learner={"gpus": learner_gpus})
    assert choose_transport(model, is_on_learner_gpu=False).name == expected


@pytest.mark.parametrize(("lora_rank", "expected"), [(0, "ipc"), (8, "object store")])
def test_an_engine_on_the_learners_gpu_gets_all_but_an_adapter_by_ipc(lora_rank, expected):
    model = ModelSettings(gpus=1, learner={"gpus": 1}, lora={"rank": lora_rank})
    assert choose_transport(model, is_on_learner_gpu=True).name == expected


def test_choosing_a_transport_imports_neither_torch_nor_ray():
    program = "import sys, raylrl.sync.routes; print(sorted({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
