"""A config that stretches its rotary embedding may use the longer context."""

import pytest
import torch

from raylrl.actors.vllm_engine import VllmEngine
from raylrl.commands.selftest.tiny import save, tiny_model
from raylrl.config.models import ModelSettings
from raylrl.models.architecture import Architecture
from raylrl.models.context import usable_context
from raylrl.models.logits import plain_logprobs
from tests.support.local import PLAIN_TASK, job_of
from tests.support.models import gap

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 512),
        ({"rope_parameters": YARN}, 2048),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_parameters": {"rope_type": "default"}}, 2048),
        (
            {"rope_scaling": YARN, "max_position_embeddings": 640},
            2048,
        ),  # Qwen3 states a little more than it began with.
        ({"rope_scaling": YARN, "max_position_embeddings": 2048}, 2048),  # gpt-oss states the stretched length.
        ({"rope_scaling": YARN | {"factor": None}}, 512),
        ({"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default"}}}, 2048),
        ({"rope_scaling": LINEAR}, 2048),
        ({"rope_scaling": LINEAR, "model_type": "gemma3_text"}, 512),
        ({"rope_scaling": DYNAMIC}, 2048),
        ({"rope_scaling": YARN | {"rope_type": "llama3"}}, 512),
        ({"rope_scaling": YARN | {"rope_type": "longrope"}}, 512),
    ],
)
def test_each_scaling_gives_its_context_also_in_a_nested_config(changes, expected):
    config = {"max_position_embeddings": 512} | changes
    assert usable_context(config, ModelSettings()) == expected
    assert usable_context({"text_config": config, "max_position_embeddings": 77}, ModelSettings()) == expected
    assert usable_context(config, ModelSettings(max_model_len=1000)) == min(1000, expected)


def test_vllm_stretches_by_its_own_overrides_and_never_dynamically():
    config = {"max_position_embeddings": 512, "rope_scaling": DYNAMIC}
    assert usable_context(config, ModelSettings(engine="vllm")) == 512
    overridden = ModelSettings(engine="vllm", engine_kwargs={"hf_overrides": {"rope_parameters": YARN}})
    assert usable_context({"max_position_embeddings": 512}, overridden) == 2048


def stretched_model(rope):
    return tiny_model("qwen3", max_position_embeddings=512, rope_parameters=rope | {"rope_theta": 1e4})


def test_the_plan_and_the_learner_know_the_stretched_context():
    assert Architecture.of(stretched_model(YARN)).max_positions == 2048
    dynamic = Architecture.of(stretched_model(DYNAMIC))
    assert dynamic.prefix_sharing_obstacle(2048) and not dynamic.prefix_sharing_obstacle(512)


@pytest.mark.vllm
@pytest.mark.long
async def test_vllm_reads_beyond_the_stated_length_as_transformers_does(tmp_path):
    model = stretched_model(YARN)
    words = f"path={save(model, tmp_path)}", "dtype=float32", "engine=vllm", "max_model_len=2048"
    job = job_of(*(f"models.policy.{word}" for word in words), task=PLAIN_TASK)
    ids = torch.randint(3, 300, (1800,), generator=torch.Generator().manual_seed(0))
    engine = VllmEngine("policy", job.settings, is_trained=False)
    await engine.start()
    try:
        assert gap(await engine.prompt_logprobs(ids.tolist()), plain_logprobs(model, ids)) < 1e-3
    finally:
        engine.stop()
