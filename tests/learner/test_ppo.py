import pytest
import torch

from raylrl.commands.selftest.tiny import naive_logprobs, random_groups, save, tiny_model
from raylrl.records import Batch
from tests.support.learner import gradients_seen, relative_error, reply_kls, trainer_of, weights_of, with_targets
from tests.support.models import leaky_model
from tests.support.ppo import Critic, naive_ppo, naive_ppo_loss, naive_targets, ppo_trainer_of, with_rewards

pytestmark = pytest.mark.usefixtures("process_group")
EXAMPLES = with_rewards(random_groups())


def critic_like(trainer):
    critic, head = Critic(tiny_model()), trainer.model.module.value_head
    critic.model.load_state_dict(weights_of(trainer), strict=False)
    critic.weight.data = head.weight.detach().clone()
    critic.bias.data = head.bias.detach().clone()
    return critic


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_gradient_is_the_plain_one_with_the_batchs_kl_coefficient_in_the_rewards(llama, budget):
    trainer = ppo_trainer_of(llama, f"models.policy.learner.micro_batch_tokens={budget}")
    trainer.step(Batch("rl", with_targets(trainer, EXAMPLES), lr=1e-2))
    moved = critic_like(trainer)
    trainer.step(Batch("rl", with_targets(trainer, EXAMPLES, kl_coef=0.7), lr=0))
    assert relative_error(gradients_seen(trainer), naive_ppo(moved, EXAMPLES, tiny_model(), 0.7)[0]) < 1e-4
    assert relative_error(gradients_seen(trainer), naive_ppo(moved, EXAMPLES)[0]) > 0.1
    sums = [
        (naive_logprobs(moved.model, example) - naive_logprobs(tiny_model(), example)).sum().item()
        for example in EXAMPLES
    ]
    assert reply_kls(trainer, EXAMPLES) == pytest.approx(sums, abs=1e-4)


def test_an_architecture_that_is_not_packed_has_the_same_values(tmp_path, monkeypatch):
    model = leaky_model(monkeypatch)
    trainer = ppo_trainer_of(save(model, tmp_path))
    trainer.step(Batch("rl", with_targets(trainer, EXAMPLES), lr=0))
    expected, _ = naive_ppo(Critic(model), EXAMPLES)
    assert not trainer.model.module.is_packed
    assert relative_error(gradients_seen(trainer), expected) < 1e-5


def test_epochs_of_minibatches_end_at_the_weights_of_a_plain_loop(llama):
    critic = Critic(tiny_model())
    groups = [{"params": critic.model.parameters()}, {"params": [critic.weight, critic.bias], "lr": 9e-3}]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.0, 0.999), weight_decay=0)
    targets = naive_targets(critic, EXAMPLES)
    for part in [slice(0, 4), slice(4, 9)] * 3:
        optimizer.zero_grad()
        naive_ppo_loss(critic, EXAMPLES[part], targets[part]).backward()
        optimizer.step()

    trainer = ppo_trainer_of(
        llama, "batch.passes=3", "batch.minibatches=2", "ppo.value_lr_factor=3", "ppo.max_ratio=null"
    )
    metrics = trainer.step(Batch("rl", with_targets(trainer, EXAMPLES), lr=3e-3))
    start = Critic(tiny_model()).tensors()
    ours = {name: tensor - start[name] for name, tensor in critic_like(trainer).tensors().items()}
    plain = {name: tensor - start[name] for name, tensor in critic.tensors().items()}
    assert metrics["clip_fraction"] > 0.1 and relative_error(ours, plain) < 1e-2
    assert torch.allclose(ours["value_head.weight"], plain["value_head.weight"], atol=1e-4)


def test_a_reply_whose_ratio_has_run_away_gives_no_gradient(llama):
    trainer = ppo_trainer_of(llama, "batch.passes=2", "ppo.max_ratio=1.0001")
    metrics = trainer.step(Batch("rl", with_targets(trainer, EXAMPLES[:1]), lr=1e-2))
    assert metrics["skipped"] == 0.5
    assert not any(tensor.any() for tensor in gradients_seen(trainer).values())


@pytest.mark.parametrize(
    "words", [["models.policy.lora.rank=4"], ["models.policy.dtype=bfloat16", "models.policy.learner.zero=2"]]
)
def test_the_value_head_learns_the_return_and_is_not_sent_to_engines(llama, words):
    trainer = trainer_of(llama, "algo=ppo", "kl.coef=0", "ppo.lam=1", "batch.passes=1", *words)
    trainer.reset_optimizer_and_reference()
    first, *_, last = (
        trainer.step(Batch("rl", with_targets(trainer, EXAMPLES), lr=3e-3))["value_loss"] for _ in range(12)
    )
    assert last < 0.8 * first
    assert not any("value" in name for name in trainer.model.trained_shapes)


def test_adapters_in_the_last_layers_have_dropout_in_the_warm_up_only(llama):
    trainer = trainer_of(llama, "models.policy.lora.rank=4", "models.policy.lora.layers=1", "warmup.lora_dropout=0.5")
    assert len(trainer.model.trained_shapes) == 14
    assert all(".layers.1." in name for name in trainer.model.trained_shapes)
    trainer.step(Batch("sft", EXAMPLES, lr=0.1))
    first, second, again = (trainer.step(Batch("sft", EXAMPLES, lr=0, step=step))["loss"] for step in (1, 2, 1))
    assert first == again != second
    assert trainer.sequence_logprobs([3, 4, 5]) == trainer.sequence_logprobs([3, 4, 5])
