"""bf16 learns as fp32 does, from a base that is stored in bf16."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from raylrl.commands.selftest.tiny import naive_logprobs, random_groups, save, tiny_model
from raylrl.learner import zero
from raylrl.learner.logprobs import FastPathObstacles
from raylrl.learner.precision import dither_
from raylrl.learner.snapshot import export_model
from raylrl.records import Batch, Example
from tests.support.learner import trainer_of, weights_of
from tests.support.models import gap

pytestmark = pytest.mark.usefixtures("process_group")
BF16, PAPERS_LR = "models.policy.dtype=bfloat16", 5e-7


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tiny_model().bfloat16(), tmp_path_factory.mktemp("base"))


def served(trainer):
    """The weights that a sync sends."""
    with trainer.model.gathered(list(trainer.model.trained_shapes)) as tensors:
        return dict(zip(trainer.model.trained_shapes, map(torch.clone, tensors), strict=True))


def gain_in_ten_steps(base, *words):
    """How far the served weights have raised what was rewarded. It is measured in fp64, so that only they differ."""
    trainer, examples = trainer_of(base, *words), random_groups()

    def objective():
        model = tiny_model().double()
        model.load_state_dict(served(trainer), strict=False)
        return sum(example.advantage * naive_logprobs(model, example).double().sum().item() for example in examples)

    before = objective()
    for _ in range(10):
        trainer.step(Batch("rl", examples, lr=PAPERS_LR))
    return objective() - before


@pytest.mark.parametrize("stage", range(4))
def test_ten_steps_at_the_papers_rate_move_the_sampled_distribution_as_in_fp32(base, stage):
    words = BF16, f"models.policy.learner.zero={stage}"
    assert gain_in_ten_steps(base, *words) == pytest.approx(gain_in_ten_steps(base), rel=0.1)


def test_weights_that_start_on_the_grid_would_not_move(base, monkeypatch):
    monkeypatch.setattr(zero, "dither_", lambda *arguments: None)
    assert gain_in_ten_steps(base, BF16) < 0.1 * gain_in_ten_steps(base)


@pytest.mark.parametrize("stage", range(4))
def test_step_0_is_the_base_and_an_export_is_what_was_served(base, tmp_path, stage):
    trainer = trainer_of(base, BF16, f"models.policy.learner.zero={stage}")
    stored = load_file(base / "model.safetensors")
    trainer.step(Batch("rl", random_groups(), lr=0))
    torch.testing.assert_close(served(trainer), stored, rtol=0, atol=0)
    torch.testing.assert_close(weights_of(trainer), weights_of(trainer_of(base, BF16)), rtol=0, atol=0)
    trainer.step(Batch("rl", random_groups(), lr=PAPERS_LR))
    export_model(trainer.model, "policy", trainer.settings.models["policy"], tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported, served(trainer), rtol=0, atol=0)
    assert not torch.equal(exported["model.embed_tokens.weight"], stored["model.embed_tokens.weight"])


def test_offsets_are_even_and_do_not_depend_on_sharding():
    grid = torch.cat([torch.randn(200_000), torch.tensor([0.0, -0.0, 1.0, -2.0] * 100)]).bfloat16().float()
    whole, sharded = grid.clone(), grid.clone()
    dither_(whole, 0, seed=3)
    for start, end in ((0, 70_001), (70_001, len(grid))):
        dither_(sharded[start:end], start, seed=3)
    assert torch.equal(whole, sharded)
    assert torch.equal(whole.bfloat16().float(), grid)
    assert not whole[grid == 0].any()
    offsets = (whole.view(torch.int32) - grid.view(torch.int32)).float()
    assert torch.histc(offsets, 8, -(2**15), 2**15).tolist() == pytest.approx([25_000] * 8, rel=0.03)


def test_a_base_with_low_bits_of_its_own_keeps_them(llama):
    torch.testing.assert_close(
        weights_of(trainer_of(llama, BF16))["model.embed_tokens.weight"],
        tiny_model().model.embed_tokens.weight.data,
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(
    "obstacles", [FastPathObstacles(), FastPathObstacles("no packing", "no chunks")], ids=["packed", "unpacked"]
)
def test_large_logits_are_not_rounded(tmp_path, monkeypatch, obstacles):
    monkeypatch.setattr(FastPathObstacles, "of", lambda *_: obstacles)
    model = tiny_model(num_hidden_layers=0, initializer_range=1.0, tie_word_embeddings=False).bfloat16()
    ids = np.arange(3, 60)
    logits = model.model(torch.tensor(ids)[None, :-1]).last_hidden_state[0].double() @ model.lm_head.weight.double().T
    expected = logits.log_softmax(-1).gather(1, torch.tensor(ids)[1:, None])[:, 0]
    trainer = trainer_of(save(model, tmp_path), BF16)
    assert trainer.model.module.is_packed == (not obstacles.packing_obstacle)
    assert gap(trainer.sequence_logprobs(ids), expected) < 1e-4
    assert gap(naive_logprobs(model, Example(ids, 1)), expected) > 0.03  # Plain transformers does round them.
