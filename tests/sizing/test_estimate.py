from dataclasses import replace

import numpy as np
import pytest
import torch

from raylrl.commands.selftest.tiny import EOS, save, tiny_model
from raylrl.errors import UsageError
from raylrl.learner.logprobs import LogProbModel
from raylrl.models.weights import add_lora, load_model
from raylrl.records import Example
from raylrl.sizing import learner_memory
from raylrl.sizing.activations import layer_bytes_per_token, output_head_bytes
from raylrl.sizing.fitting import plan_for
from raylrl.sizing.memory import peak_memory_of_each_role
from raylrl.sizing.roles import sized_roles_of_run
from tests.sizing.shapes import GB, assert_names, on, one_policy, with_reward_model

# Qwen2.5-7B. A layer has q and o, k and v, their three biases, three feed-forward maps and two norms.
LAYER = 2 * 3584 * 3584 + 2 * 3584 * 512 + (3584 + 2 * 512) + 3 * 3584 * 18944 + 2 * 3584
P = 28 * LAYER + 2 * 152064 * 3584 + 3584
ADAPTER_LAYER = 16 * (2 * (3584 + 3584) + 2 * (3584 + 512) + 3 * (3584 + 18944))
CONTEXT_CACHE = 8192 * 28 * 2 * 512 * 2
STATE = "weights", "gradients", "optimiser", "reference"


def bytes_of(job, role, *parts):
    part_sizes_gb = next(memory.gb_by_part for memory in peak_memory_of_each_role(job) if memory.role_name == role)
    return pytest.approx([part_sizes_gb.get(part, 0) * GB for part in parts])


@pytest.mark.parametrize(
    ("words", "per_parameter"),
    [
        (["learner.zero=0"], [2, 4, 12, 2]),
        (["learner.zero=1"], [2, 4 + 2, 12 / 4, 2]),
        (["learner.zero=2"], [2, 4 / 4, 12 / 4, 2]),
        (["learner.zero=3"], [2 / 4, 4 / 4, 12 / 4, 2 / 4]),
        (["learner.zero=3", "dtype=float32"], [4 / 4, 4 / 4, 12 / 4, 4 / 4]),
        (["learner.zero=3", "/kl.coef=0"], [2 / 4, 4 / 4, 12 / 4, 0]),
        (["learner.zero=2", "learner.offload=true"], [2, 4 / 4, 0, 0]),
        (["learner.zero=3", "learner.offload=true"], [2 / 4, 0, 0, 0]),
    ],
)
def test_each_stage_shards_its_own_part_of_the_state(folders, words, per_parameter):
    assert P == 7_615_616_512  # The published size.
    job = one_policy(folders["7B"], "learner.workers=4", "/kl.coef=0.1", *words)
    assert [P * part_bytes for part_bytes in per_parameter] == bytes_of(job, "policy learner", *STATE)


@pytest.mark.parametrize("layers", [28, 8])
def test_lora_keeps_state_and_a_reference_only_for_the_adapter(folders, layers):
    job = one_policy(folders["7B"], f"lora.layers={layers}", "/kl.coef=0.1", profile="gpu")
    adapter = layers * ADAPTER_LAYER
    assert [2 * P + 2 * adapter, 4 * adapter, 12 * adapter, 2 * adapter] == bytes_of(job, "policy learner", *STATE)


@pytest.mark.parametrize(
    ("budget", "checkpointing", "expected_bytes"),
    [
        # One layer of this model saves 240,640 bytes for a token: 43,008 in the norms, 14,336 of queries and outputs,
        # 10,240 in five copies of keys and values, 113,664 in the gating, and 59,392 of the linear maps' inputs.
        # All 28 layers and one layer's gradients are 6,978,560 bytes for a token.
        (16384, "false", 114_336_727_040),
        (1024, "false", 57_168_363_520),  # The longest sequence has 8,192 tokens, which is more than the budget.
        # With checkpointing, the layers' inputs are 200,704 bytes. One layer and its gradients bring that to 681,984.
        (16384, "true", 11_173_625_856),
        (1024, "true", 5_586_812_928),
    ],
)
def test_activations_follow_the_budget_or_the_longest_sequence(folders, budget, checkpointing, expected_bytes):
    sizes = f"learner={{zero: 3, micro_batch_tokens: {budget}, gradient_checkpointing: {checkpointing}}}"
    assert bytes_of(one_policy(folders["7B"], sizes), "policy learner", "activations") == [expected_bytes]


@pytest.mark.parametrize("words", [[], ["dtype=bfloat16"], ["lora.rank=4"], ["dtype=bfloat16", "lora.rank=4"]])
def test_a_layer_is_counted_as_what_autograd_saves(tmp_path, words):
    def saved_bytes(layers):
        model = tiny_model(num_hidden_layers=layers, intermediate_size=256, head_dim=16)
        job = one_policy(save(model, tmp_path / str(layers)), "dtype=float32", *words, profile="cpu")
        job = job.with_settings({"batch": {"group_size": 1}, "models": {"policy": {"learner": {"zero": 2}}}})
        role = sized_roles_of_run(job)[0]
        model = load_model(tmp_path / str(layers), getattr(torch, role.model_settings.dtype))
        if role.model_settings.lora.rank:
            add_lora(model, role.model_settings.lora)
        module = LogProbModel(model, [EOS])
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = module(module.pack_examples([Example(np.arange(3, 104), prompt_length=1)]))
        assert outputs[0].requires_grad
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        return sum(size for address, size in sizes.items() if address not in weights), role

    two_layer_bytes, _ = saved_bytes(2)
    three_layer_bytes, role = saved_bytes(3)
    assert layer_bytes_per_token(role) == pytest.approx((three_layer_bytes - two_layer_bytes) / 100, rel=0.1)


def test_only_adapted_layers_keep_activations(folders):
    def learner_memory_with(*words):
        job = one_policy(folders["7B"], "learner.gradient_checkpointing=false", *words, profile="gpu")
        return peak_memory_of_each_role(job)[0]

    some = learner_memory_with("lora.layers=8")
    every = learner_memory_with()
    assert some.gb_by_part["activations"] / every.gb_by_part["activations"] == pytest.approx((8 + 1) / (28 + 1))


def test_the_head_holds_a_chunk_of_logits_unless_it_cannot_be_chunked(folders):
    # A chunk of logits and its two buffers are 1.5 GB, and the head's 544,997,376 gradients have 2 bytes each.
    job = one_policy(folders["7B"], "learner.zero=3")
    assert bytes_of(job, "policy learner", "head") == [1.5 * GB + 1_089_994_752]
    # A reply of 512 tokens has 25,731,584 logits in GPT-2's vocabulary, and autograd keeps 24 bytes for each.
    role = sized_roles_of_run(one_policy(folders["gpt2"], profile="gpu"))[0]
    assert output_head_bytes(replace(role, shape=replace(role.shape, chunks_logits=False))) == 617_558_016


def test_the_cpu_bucket_is_the_learners():
    from raylrl.learner.zero import CPU_BUCKET_ELEMENTS

    assert learner_memory.CPU_BUCKET_ELEMENTS == CPU_BUCKET_ELEMENTS


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], [2 * P, CONTEXT_CACHE]),
        (["tensor_parallel=2"], [P, CONTEXT_CACHE / 2]),
        (["engine_kwargs.kv_cache_memory_bytes=5000000000"], [2 * P, 5e9]),
        (["max_model_len=null"], [2 * P, 4 * CONTEXT_CACHE]),
        (["engine=transformers", "engine_kwargs.max_num_seqs=10"], [2 * P, 2 * 10 * CONTEXT_CACHE]),
    ],
)
def test_an_engine_holds_weights_and_its_least_cache(folders, words, expected):
    assert expected == bytes_of(one_policy(folders["7B"], *words), "policy engines", "weights", "cache")


@pytest.mark.parametrize(
    ("model", "cache"),
    [
        ("gpt_oss", 18 * (8192 + 128) * 2 * 8 * 64 * 2),  # Every other layer has a window.
        ("deepseek_v3", 61 * 4096 * (512 + 64) * 2),
        ("qwen3_next", 12 * 8192 * 2 * 2 * 256 * 2 + 36 * (32 * 128 * 128 + 4 * 8192) * 4),
    ],
)
def test_windows_latent_keys_and_recurrent_state_are_cached_as_they_are(folders, model, cache):
    assert bytes_of(one_policy(folders[model]), "policy engines", "cache") == [cache]


def test_a_mixture_has_its_published_sizes_and_trains_on_one_gpu_only_in_4_bits(folders):
    job = one_policy(folders["30B-A3B"], profile="gpu")
    shape = sized_roles_of_run(one_policy(folders["30B-A3B"]))[0].shape
    assert (shape.parameters, shape.active_parameters) == pytest.approx((30.5e9, 3.3e9), rel=0.02)
    assert shape.frozen_parameters == 48 * 128 * 2048  # The routers.
    with pytest.raises(UsageError, match=r"quantization=int4"):
        plan_for(on(job, 1))
    assert plan_for(on(job.with_settings({"models": {"policy": {"quantization": "int4"}}}), 1))


def test_zero_2_needs_the_same_buffers_for_a_quantised_model_as_for_a_plain_one(folders):
    def buffers_gb(zero, *words):
        job = one_policy(folders["7B"], "learner.workers=2", f"learner.zero={zero}", *words, profile="gpu")
        learner = next(memory for memory in peak_memory_of_each_role(job) if memory.role_name == "policy learner")
        return learner.gb_by_part.get("buffers", 0)

    added_if_plain = buffers_gb(2) - buffers_gb(1)
    added_if_quantised = buffers_gb(2, "quantization=int4") - buffers_gb(1, "quantization=int4")
    assert added_if_plain > 1
    assert added_if_quantised == pytest.approx(added_if_plain)


def test_a_quantised_judge_is_counted_at_its_bits(folders):
    job = one_policy(folders["7B"], f"/models.judge.path={folders['32B-AWQ']}")
    embeddings = 2 * 152064 * 5120
    assert [(32_763_876_352 - embeddings) / 2 + 2 * embeddings] == bytes_of(job, "judge engines", "weights")


def test_aliases_and_urls_add_no_role(folders):
    for word in ("/models.judge.alias=policy", "/models.judge.url=http://127.0.0.1:1/v1"):
        job = one_policy(folders["7B"], word)
        assert [memory.role_name for memory in peak_memory_of_each_role(job)] == ["policy learner", "policy engines"]


def test_scorers_and_the_reward_models_learner_are_roles(folders):
    job = with_reward_model(folders, "7B")
    assert [memory.role_name for memory in peak_memory_of_each_role(job)][4:] == [
        "reward learner",
        "reward scorer",
        "encoder scorer",
    ]
    assert bytes_of(job, "encoder scorer", "weights") == [4 * 66_362_880]  # DistilBERT, in fp32 even on a GPU.


def test_roles_on_the_cpu_have_no_gpu_to_overflow(folders):
    job = one_policy(folders["32B"], profile="cpu")
    assert [memory.gpus_per_rank for memory in peak_memory_of_each_role(job)] == [0, 0]
    assert plan_for(job) is None


def test_a_config_that_cannot_be_built_is_a_usage_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(UsageError) as raised:
        peak_memory_of_each_role(one_policy(tmp_path))
    assert_names(str(raised.value), tmp_path, "config", "unheard_of")


@pytest.mark.parametrize(("zero", "reference"), [(2, 2), (3, 2 / 4)])
def test_offload_takes_twenty_bytes_of_host_memory_for_a_trained_parameter_and_the_reference(folders, zero, reference):
    words = f"learner={{workers: 4, zero: {zero}, offload: true}}", "/kl.coef=0.1"
    learner = sized_roles_of_run(one_policy(folders["7B"], *words))[0]
    assert learner_memory.offloaded_bytes_per_worker(learner) == pytest.approx(P * (20 / 4 + reference))
