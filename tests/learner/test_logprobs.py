import copy
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from raylrl.commands.selftest.tiny import EOS, naive_logprobs, random_groups, tiny_model
from raylrl.learner import attention, head
from raylrl.learner.logprobs import LogProbModel
from raylrl.models.prefix_sharing import PACKABLE
from raylrl.records import Example
from tests.support.learner import relative_error
from tests.support.models import gap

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
    for indices in module.plan(examples, ranks=1, budget=budget)[0]:
        chosen = [examples[index] for index in indices]
        weights = torch.tensor(np.repeat([it.advantage for it in chosen], [it.trained_tokens for it in chosen]))
        actual, expected = module(module.pack(chosen))[0], torch.cat([naive_logprobs(model, it) for it in chosen])
        assert gap(actual, expected) < 2e-5
        ((actual + expected) * weights).sum().backward()
    packed, naive = ({name: it.grad for name, it in each.named_parameters()} for each in (module.model, model))
    assert relative_error(packed, naive) < 1e-5
    return module


@pytest.mark.parametrize("kind", PACKABLE)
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


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gpt2", {}, "this is gpt2"),
        ("gemma2", {"final_logit_softcapping": 1.0}, "this is gemma2"),
        ("mistral", {"sliding_window": 4}, "sliding-window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "sliding-window"),
    ],
)
def test_an_architecture_that_cannot_be_packed_falls_back_and_says_so(kind, changes, reason):
    module = assert_equals_naive(tiny_model(kind, **changes), awkward_examples(temperature=0.6, min_tokens=2), 1000)
    assert "falls back" in module.notes[0] and reason in module.notes[0]


def test_changing_a_neighbour_changes_no_logprob():
    module, examples = LogProbModel(tiny_model(), [EOS]), random_groups()
    changed = examples[0].ids.copy()
    changed[-3:-1] += 1
    before, after = (
        module(module.pack([first, *examples[1:]]))[0] for first in (examples[0], replace(examples[0], ids=changed))
    )
    own = examples[0].trained_tokens
    assert gap(before[own:], after[own:]) < 1e-6 < 0.01 < gap(before[:own], after[:own])


def test_the_final_eos_gets_gradient_when_it_is_also_the_pad_token():
    model = tiny_model(pad_token_id=EOS, tie_word_embeddings=False)
    module = LogProbModel(model, [EOS])
    module(module.pack([Example(np.array([5, 6, EOS]), 2)]))[0].sum().backward()
    assert model.lm_head.weight.grad.norm(dim=1).argmax() == EOS


def test_a_right_kernel_is_adopted():
    def kernel(*arguments):
        return attention.branch_by_branch(*arguments)

    module = LogProbModel(tiny_model(), [EOS])
    module.try_kernel(CPU, torch.bfloat16, kernel)
    assert module.kernel is kernel and module.shares_prefixes and not module.notes


def wrong_gradient(query, key, value, tree, scale):
    return attention.branch_by_branch(query, key.detach() + 0 * key, value, tree, scale)


def wrong_keys(query, key, value, tree, scale):
    return attention.branch_by_branch(query, key.roll(1, 0), value, tree, scale)


@pytest.mark.parametrize("kernel", [wrong_gradient, wrong_keys, attention.variable_length])
def test_a_wrong_or_unavailable_kernel_is_refused_and_training_stays_right(kernel):
    module = assert_equals_naive(
        tiny_model(), awkward_examples(), 1000, lambda it: it.try_kernel(CPU, torch.float32, kernel)
    )
    assert not module.shares_prefixes and "failed its check" in module.notes[0]


def test_a_traced_head_is_adopted_and_stays_right(monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 5 * 384)
    compiler = partial(torch.compile, backend="eager", dynamic=True, fullgraph=True)
    examples = awkward_examples(temperature=0.6, min_tokens=2)
    module = assert_equals_naive(
        tiny_model(), examples, 1000, lambda it: it.try_compiled_head(CPU, torch.float32, compiler)
    )
    assert module.model.lm_head.summarize is not head.summarize and not module.notes


@pytest.mark.parametrize("change", [{"banned": None}, {"temperatures": 1.0}, {"products": None}])
def test_a_wrong_or_failing_compiled_head_is_refused(change):
    def compiler(function):
        return lambda chunk, *others: function(chunk._replace(**change) if others else chunk, *others)

    module = LogProbModel(tiny_model(), [EOS])
    module.try_compiled_head(CPU, torch.bfloat16, compiler)
    assert module.model.lm_head.differentiate is head.differentiate and "failed its check" in module.notes[0]


HEAD_MEMORY = """
import re, sys
sys.modules.update(dict.fromkeys(["ray", "deepspeed", "pydantic", "omegaconf", "openai"]))
import numpy as np, torch
import raylrl.algos.advantages, raylrl.algos.losses
from raylrl.learner.head import ChunkedHead
from raylrl.learner.packing import pack
from raylrl.records import Example
head, hidden = ChunkedHead(torch.nn.Parameter(torch.randn(150_000, 4)), [1]), torch.randn(2000, 4, requires_grad=True)
# Not ru_maxrss, which starts at the peak of the process that started this one.
peak_mb = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before = peak_mb()
head(hidden, pack([Example(np.arange(2001), 1)]))[0].sum().backward()
print(peak_mb() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_vocabulary_stays_within_a_fixed_memory_budget_and_needs_no_ray():
    added_mb = float(subprocess.run([sys.executable, "-c", HEAD_MEMORY], capture_output=True, check=True).stdout)
    assert added_mb < 400  # All the logits would take 1,200.
