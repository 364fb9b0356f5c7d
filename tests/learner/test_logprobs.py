import copy
import inspect
import subprocess
import sys
from dataclasses import replace
from functools import partial, wraps

import numpy as np
import pytest
import torch

from raylrl.commands.selftest.tiny import EOS, naive_logprobs, random_groups, tiny_model
from raylrl.learner import attention, head
from raylrl.learner.logprobs import FastPathObstacles, LogProbModel, errors_against_transformers
from raylrl.records import Example
from tests.support.learner import relative_error
from tests.support.messages import lines_naming
from tests.support.models import gap, leaky_model, miniature_of

CPU = torch.device("cpu")


def awkward_examples(**fields):
    """Besides plain groups: a repeated reply, a reply that another extends, and a later turn of a dialogue."""
    examples = random_groups(**fields)
    first = examples[0]
    later_turn = replace(first, ids=np.append(first.ids, [5, 6, 7, 8, 9, EOS]), prompt_length=len(first.ids) + 2)
    return [*examples, replace(first, advantage=0.3), replace(first, ids=first.ids[:-1]), later_turn]


def assert_equals_naive(model, examples, budget, prepare=lambda module: None):
    module = LogProbModel(copy.deepcopy(model), [EOS])
    prepare(module)
    for indices in module.plan_micro_batches(examples, ranks=1, max_tokens=budget)[0]:
        chosen = [examples[index] for index in indices]
        lengths = [example.trained_tokens for example in chosen]
        weights = torch.tensor(np.repeat([example.advantage for example in chosen], lengths))
        actual = module(module.pack_examples(chosen))[0]
        expected = torch.cat([naive_logprobs(model, example) for example in chosen])
        assert gap(actual, expected) < 2e-5
        ((actual + expected) * weights).sum().backward()
    packed = {name: tensor.grad for name, tensor in module.model.named_parameters()}
    naive = {name: tensor.grad for name, tensor in model.named_parameters()}
    assert relative_error(packed, naive) < 1e-5
    return module


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize(("tied", "budget"), [(True, 1000), (False, 30)])
def test_tree_logprobs_and_gradients_equal_naive_ones(kind, tied, budget):
    model = tiny_model(kind, tie_word_embeddings=tied, sliding_window=None)
    module = assert_equals_naive(model, awkward_examples(), budget)
    assert module.is_packed and not module.notes


@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_chunked_head_applies_temperature_and_min_tokens(temperature, monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 5 * 384)
    assert_equals_naive(tiny_model(), awkward_examples(temperature=temperature, min_tokens=2), 1000)


def test_gradient_checkpointing_changes_nothing():
    def checkpoint(module):
        module.train().model.gradient_checkpointing_enable({"use_reentrant": False})

    assert_equals_naive(tiny_model(), awkward_examples(), 1000, checkpoint)


@pytest.mark.parametrize("family", ["Mistral", "Gemma 2", "gpt-oss", "DeepSeek-V3", "Qwen3-Next", "LFM2", "Granite"])
def test_windows_soft_caps_sinks_experts_recurrence_and_scaled_heads_are_packed_exactly(family):
    def checkpoint(module):
        module.train().model.gradient_checkpointing_enable({"use_reentrant": False})

    module = assert_equals_naive(
        miniature_of(family), awkward_examples(temperature=0.6, min_tokens=2), 1000, checkpoint
    )
    assert module.shares_prefixes and not module.notes


def test_a_model_that_leaks_between_branches_is_caught_and_trains_right_with_a_chunked_head(monkeypatch):
    model = leaky_model(monkeypatch)
    assert errors_against_transformers(model, FastPathObstacles())[0] > 0.1
    module = assert_equals_naive(model, awkward_examples(temperature=0.6, min_tokens=2), 1000)
    assert lines_naming(module.notes[0], "one sequence at a time", "a chunked head", "off by")


def test_a_model_that_changes_its_logits_in_its_own_way_keeps_its_own_head(monkeypatch):
    model = tiny_model("arcee")
    plain_forward = type(model).forward

    def forward(*arguments, **options):
        output = plain_forward(*arguments, **options)
        output.logits = output.logits.sin()
        return output

    monkeypatch.setattr(type(model), "forward", forward)
    module = assert_equals_naive(model, awkward_examples(temperature=0.6, min_tokens=2), 1000)
    assert "an unchunked head" in module.notes[0]


@pytest.mark.parametrize(("max_length", "is_packed"), [(128, True), (129, False), (None, False)])
def test_prompts_are_shared_only_below_the_length_at_which_rotary_embeddings_change(max_length, is_packed):
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 128, **factors}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=128, hidden_size=128)
    assert (FastPathObstacles.of(model, max_length).packing_obstacle is None) == is_packed


@torch.no_grad()  # On a CPU, FlexAttention has no backward pass.
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["Gemma 2", "gpt-oss"])
def test_flex_attention_gives_the_plain_logprobs(family):
    model, examples = miniature_of(family), awkward_examples()
    module = LogProbModel(copy.deepcopy(model), [EOS])
    module.kernel = attention.fused_attention
    expected = torch.cat([naive_logprobs(model, example) for example in examples])
    assert gap(module(module.pack_examples(examples))[0], expected) < 2e-5


@pytest.mark.parametrize(("family", "forgotten"), [("Mistral", "window"), ("Gemma 2", "softcap"), ("gpt-oss", "sinks")])
def test_a_kernel_that_forgets_an_argument_is_refused(family, forgotten):
    def kernel(query, key, value, tree, scoring):
        return attention.per_branch_attention(query, key, value, tree, scoring._replace(**{forgotten: None}))

    module = LogProbModel(miniature_of(family), [EOS])
    module.try_fast_kernels(CPU, torch.float32, kernel)
    assert not module.shares_prefixes and "failed its check" in module.notes[0]


def test_a_wrong_recurrent_kernel_is_refused_and_plain_torch_takes_its_place(monkeypatch):
    model = miniature_of("Qwen3-Next")
    module = LogProbModel(copy.deepcopy(model), [EOS])
    source = sys.modules[type(model).__module__]
    right = inspect.unwrap(source.torch_chunk_gated_delta_rule)
    forgetful = wraps(right)(lambda *tensors, **options: right(*tensors, **options | {"initial_state": None}))
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", forgetful)
    module.try_fast_kernels(CPU, torch.float32, attention.per_branch_attention)
    examples = awkward_examples()
    assert lines_naming(module.notes[0], "recurrent", "kernels", "failed")
    assert module.shares_prefixes
    expected = torch.cat([naive_logprobs(model, example) for example in examples])
    assert gap(module(module.pack_examples(examples))[0], expected) < 2e-5


def test_changing_a_neighbour_changes_no_logprob():
    module, examples = LogProbModel(tiny_model(), [EOS]), random_groups()
    changed = examples[0].ids.copy()
    changed[-3:-1] += 1
    before = module(module.pack_examples(examples))[0]
    after = module(module.pack_examples([replace(examples[0], ids=changed), *examples[1:]]))[0]
    first_length = examples[0].trained_tokens
    assert gap(before[first_length:], after[first_length:]) < 1e-6
    assert gap(before[:first_length], after[:first_length]) > 0.01


def test_the_final_eos_gets_gradient_when_it_is_also_the_pad_token():
    model = tiny_model(pad_token_id=EOS, tie_word_embeddings=False)
    module = LogProbModel(model, [EOS])
    module(module.pack_examples([Example(np.array([5, 6, EOS]), 2)]))[0].sum().backward()
    assert model.lm_head.weight.grad.norm(dim=1).argmax() == EOS


def test_a_right_kernel_is_adopted():
    def kernel(*arguments):
        return attention.per_branch_attention(*arguments)

    module = LogProbModel(tiny_model(), [EOS])
    module.try_fast_kernels(CPU, torch.bfloat16, kernel)
    assert module.kernel is kernel and module.shares_prefixes and not module.notes


def wrong_gradient(query, key, value, tree, scoring):
    return attention.per_branch_attention(query, key.detach() + 0 * key, value, tree, scoring)


def wrong_keys(query, key, value, tree, scoring):
    return attention.per_branch_attention(query, key.roll(1, 0), value, tree, scoring)


@pytest.mark.parametrize("kernel", [wrong_gradient, wrong_keys, attention.flash_attention_kernel])
def test_a_wrong_or_unavailable_kernel_is_refused_and_training_stays_right(kernel):
    module = assert_equals_naive(
        tiny_model(), awkward_examples(), 1000, lambda module: module.try_fast_kernels(CPU, torch.float32, kernel)
    )
    assert not module.shares_prefixes and "failed its check" in module.notes[0]


def test_a_traced_head_is_adopted_and_stays_right(monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 5 * 384)
    compiler = partial(torch.compile, backend="eager", dynamic=True, fullgraph=True)
    examples = awkward_examples(temperature=0.6, min_tokens=2)
    module = assert_equals_naive(
        tiny_model(), examples, 1000, lambda module: module.try_compiled_head(CPU, torch.float32, compiler)
    )
    assert module.model.lm_head.summarize_chunk is not head.summarize_chunk and not module.notes


@pytest.mark.parametrize("change", [{"banned": None}, {"temperatures": 1.0}, {"products": None}])
def test_a_wrong_or_failing_compiled_head_is_refused(change):
    def compiler(function):
        return lambda chunk, *others: function(chunk._replace(**change) if others else chunk, *others)

    module = LogProbModel(tiny_model(), [EOS])
    module.try_compiled_head(CPU, torch.bfloat16, compiler)
    assert module.model.lm_head.chunk_gradient is head.chunk_gradient
    assert "failed its check" in module.notes[0]


HEAD_MEMORY = """
import re, sys
sys.modules.update(dict.fromkeys(["ray", "deepspeed", "pydantic", "omegaconf", "openai"]))
import numpy as np, torch
import raylrl.algos.advantages, raylrl.algos.losses
from raylrl.learner.head import ChunkedHead
from raylrl.learner.packing import pack_examples
from raylrl.records import Example
head, hidden = ChunkedHead(torch.nn.Parameter(torch.randn(150_000, 4)), [1]), torch.randn(2000, 4, requires_grad=True)
# Not ru_maxrss, which starts at the peak of the process that started this one.
peak_mb = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before = peak_mb()
head(hidden, pack_examples([Example(np.arange(2001), 1)]))[0].sum().backward()
print(peak_mb() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_vocabulary_stays_within_a_fixed_memory_budget_and_needs_no_ray():
    added_mb = float(subprocess.run([sys.executable, "-c", HEAD_MEMORY], capture_output=True, check=True).stdout)
    assert added_mb < 400  # All the logits would take 1,200.
