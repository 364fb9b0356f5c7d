"""What mixtures of experts need of the learner. `test_zero` has them on two ranks."""

from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import torch

from raylrl.commands.selftest.tiny import naive_logprobs, random_groups, save, tiny_model
from raylrl.records import Batch, Example
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, trainer_of
from tests.support.models import miniature_of

pytestmark = pytest.mark.usefixtures("process_group")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save(miniature_of("Qwen3-MoE"), tmp_path_factory.mktemp("mixture"))


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("train_routers", [False, True])
def test_routers_are_trained_only_if_asked(mixture, rank, train_routers):
    words = [f"models.policy.lora.rank={rank}"]
    if train_routers:
        words.append("models.policy.train_routers=true")
    trainer = trainer_of(mixture, *SHOW_GRADIENTS, *words)
    trainer.step(Batch("rl", random_groups(), lr=0))
    trained = [name for name, tensor in gradients_seen(trainer).items() if tensor.any()]
    assert any(".mlp.gate." in name for name in trained) == train_routers
    assert any("q_proj" in name for name in trained)


@pytest.mark.parametrize("checkpointing", ["false", "true"])
def test_the_load_is_that_of_the_routers_choices_in_this_step(mixture, checkpointing):
    trainer = trainer_of(mixture, f"models.policy.learner.gradient_checkpointing={checkpointing}")
    ids = np.arange(3, 9)
    trainer.step(Batch("rl", random_groups(), lr=0))
    metrics = trainer.step(Batch("rl", [Example(ids, 2, 1.0)], lr=0))
    routed = miniature_of("Qwen3-MoE")(torch.tensor(ids[None, :-1]), output_router_logits=True).router_logits
    # In each layer, 5 tokens choose 2 of 8 experts. An even load would be 1.25 tokens for each expert.
    loads_by_layer = [Counter(logits.topk(2).indices.flatten().tolist()) for logits in routed]
    busiest = [max(loads.values()) for loads in loads_by_layer]
    idle = [8 - len(loads) for loads in loads_by_layer]
    assert metrics["expert_load_max"] == pytest.approx(fmean(busiest) / 1.25)
    assert metrics["experts_idle"] == pytest.approx(fmean(idle) / 8)


def test_tokens_outside_the_band_leave_the_loss_and_those_over_the_cap_are_counted(llama):
    model, example = tiny_model(), Example(np.arange(3, 13), 5, 1.0)
    logprobs = naive_logprobs(model, example)
    ratios = torch.tensor([0.4, 0.6, 1.0, 3.0, 6.0])
    example = example.with_arrays({"sampler_logprobs": (logprobs.detach() - ratios.log()).numpy()})
    trainer = trainer_of(llama, *SHOW_GRADIENTS, "loss.importance_band=[0.5,5]")
    metrics = trainer.step(Batch("rl", [example], lr=0))
    (-logprobs * torch.tensor([0, 0.6, 1.0, 2.0, 0])).mean().backward()
    expected = {name: tensor.grad for name, tensor in model.named_parameters()}
    assert relative_error(gradients_seen(trainer), expected) < 1e-5
    assert (metrics["importance_masked"], metrics["importance_capped"]) == pytest.approx((2 / 5, 1 / 5))
