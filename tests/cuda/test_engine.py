"""A vLLM engine starts at a published model's widths, takes new weights, and samples with CUDA graphs."""

import pytest

from raylrl.sizing.memory import peak_memory_per_rank
from raylrl.sizing.roles import sized_roles_of_run
from raylrl.sizing.runtime import runtime_overhead_bytes
from tests.cuda.engine import try_engine
from tests.cuda.stand_in.ledger import GB
from tests.cuda.stand_in.machine import A100, H100, RTX_4090
from tests.sizing.shapes import one_policy

SMALL = "engine_kwargs={kv_cache_memory_bytes: 1000000000, max_num_seqs: 16, max_num_batched_tokens: 2048}"
LONG = pytest.mark.long
CASES = [
    # Adapters for its 128 experts would take 0.25 GB in each layer.
    pytest.param(H100, "30B-A3B", 4, "lora.rank=64", id="a mixture with LoRA"),
    pytest.param(RTX_4090, "1.5B", 2, "lora.rank=16 quantization=int4 /colocate=true", id="int4"),
    pytest.param(A100, "qwen3.5", 4, "lora.rank=16", id="a hybrid", marks=LONG),
    pytest.param(RTX_4090, "gemma-2", 2, "/colocate=true", id="soft caps", marks=LONG),
    pytest.param(H100, "gpt-oss", 2, "/colocate=true", id="sinks", marks=LONG),
    pytest.param(H100, "1.5B", 2, "/deterministic=true", id="deterministic", marks=LONG),
]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("card", "model", "layers", "words"), CASES)
def test_it_serves_verified_weights_within_its_estimate(machine_with, models, card, model, layers, words):
    job = one_policy(models.changed(model, num_hidden_layers=layers), SMALL, "/batch.group_size=4", *words.split())
    _, role = sized_roles_of_run(job)
    machine = machine_with(card)
    trial = machine.call(try_engine, job.settings, "policy", prompts=3)
    assert trial.replies == 12
    assert machine.ledger.total("graph_launches", "policy engines")
    assert machine.ledger.peak_gb_by_card("policy engines")[0] <= peak_memory_per_rank(role).total_gb
    if job.settings.colocate is True:
        assert 0 < trial.asleep_gb <= runtime_overhead_bytes(role) / GB
