"""Each preset, from rewards to the gradient, against TRL's own trainers or hand-derived values."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from raylrl.commands.selftest.tiny import naive_logprobs, random_groups, save, tiny_model
from raylrl.config.models import Sampling
from raylrl.records import Batch, Episode, Example, Reply
from raylrl.training.batches import example_of, penalize_overlong, scored_groups
from tests.support.batches import examples_of
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, reply_kls, trainer_of, with_targets
from tests.support.local import job_of
from tests.support.trl_oracle import BUDGET, CASES, GROUP

pytestmark = pytest.mark.usefixtures("process_group")
TO_MATCH = {
    "grpo": ["advantage.eps=1e-4", "loss.dual_clip=null"],
    "dapo": ["overlong.share=0.5"],
    "dr_grpo+entropy": ["loss.entropy_coef=0.1"],
}


@pytest.fixture(scope="module")
def oracle(llama, tmp_path_factory):
    file = tmp_path_factory.mktemp("trl") / "cases.pt"
    command = ["env", "-u", "LOCAL_RANK", sys.executable, "-m", "tests.support.trl_oracle", llama, file]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return torch.load(file)


def with_reference(trainer, scale):
    trainer.reset_optimizer_and_reference()
    for tensor in trainer.model._reference:
        tensor.mul_(scale)
    return trainer


@pytest.mark.parametrize("name", CASES)
def test_a_preset_gives_trls_advantages_loss_and_gradient(llama, oracle, name):
    case, algo = oracle[name], name.split("+")[0]
    words = f"algo={algo}", "batch.minibatches=1", "models.policy.learner.micro_batch_tokens=40"
    trainer = with_reference(trainer_of(llama, *SHOW_GRADIENTS, *words, *TO_MATCH.get(name, [])), 0.9)
    settings = trainer.settings
    sampling = Sampling(max_tokens=BUDGET, temperature=0.8)
    replies = []
    for number, (prompt, ids, reward) in enumerate(zip(case["prompts"], case["replies"], case["rewards"], strict=True)):
        fields = {"group": str(number // GROUP), "prompt_ids": prompt, "token_ids": ids, "reward": reward}
        replies.append(Reply("policy", "", "stop", sampling_settings=sampling, **fields))
    assert len({len(reply.token_ids) for reply in replies}) > 3
    penalize_overlong(replies, settings.overlong)
    kl = reply_kls(trainer, list(map(example_of, replies))) if settings.kl.coef else []
    penalties = {reply: settings.kl.coef * reply_kl for reply, reply_kl in zip(replies, kl, strict=False)}
    examples = examples_of(scored_groups("policy", [Episode("", "", {}, replies)]), settings, penalties)
    assert [reply.advantage for reply in replies] == pytest.approx(case["advantages"], abs=1e-5)

    def take_old_logprobs(everything, *_):
        for micro in everything:
            micro.tokens.arrays["old_logprobs"] = torch.cat([case["old"][place] for place in micro.reported_indices])

    trainer._before_updates = take_old_logprobs
    metrics = trainer.step(Batch("rl", list(examples.values()), lr=0))
    assert 0 < metrics["clip_fraction"] < 1
    assert metrics["loss"] == pytest.approx(case["loss"], abs=1e-5)
    assert relative_error(gradients_seen(trainer), case["gradients"]) < 1e-5
    if "entropy" in name:
        assert metrics["entropy"] == pytest.approx(case["entropy"], abs=1e-5)


def test_reinforce_pp_whitens_returns_over_the_steps_tokens(llama):
    # Returns of 1, 1, 1 and 5 have a mean of 2 and a sample deviation of 2.
    examples = [Example(np.array([4, 5, 6, 1]), 1, reward=1.0), Example(np.array([7, 1]), 1, reward=5.0)]
    trainer = trainer_of(llama, "algo=reinforce_pp", "kl.coef=0")
    advantages = [example.advantage for example in with_targets(trainer, examples)]
    assert advantages == pytest.approx([-0.5, 1.5])
    assert trainer.model.module.value_head is None


def test_reinforce_pp_charges_each_token_the_kl_of_those_from_it_on(llama):
    model, reference = tiny_model(), tiny_model().requires_grad_(False)
    for tensor in reference.parameters():
        tensor.mul_(0.9)
    examples = [Example(example.ids, example.prompt_length, reward=example.advantage) for example in random_groups()]
    logprobs = [naive_logprobs(model, example) for example in examples]
    kls = [ours.detach() - naive_logprobs(reference, example) for ours, example in zip(logprobs, examples, strict=True)]
    returns = []
    for example, kl in zip(examples, kls, strict=True):
        for position in range(len(kl)):
            returns.append(example.reward - 0.3 * kl[position:].sum())
    returns = torch.tensor(returns)
    (-(returns - returns.mean()) / returns.std() * torch.cat(logprobs)).mean().backward()

    trainer = with_reference(trainer_of(llama, "algo=reinforce_pp", "kl.coef=0.3", *SHOW_GRADIENTS), 0.9)
    trainer.step(Batch("rl", with_targets(trainer, examples), lr=0))
    expected = {name: tensor.grad for name, tensor in model.named_parameters()}
    assert relative_error(gradients_seen(trainer), expected) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_the_entropy_bonus_reaches_replies_with_no_advantage_and_skips_masked_tokens(tmp_path, kind):
    model = tiny_model(kind)
    example = Example(np.array([4, 5, 6, 7, 1]), 2, advantage=0.0, min_tokens=2)
    trainer = trainer_of(save(model, tmp_path), "loss.entropy_coef=0.5", *SHOW_GRADIENTS)
    logits = model(torch.tensor([[4, 5, 6, 7]])).logits[0, 1:]
    rows = [torch.cat([row[:1], row[2:]]) for row in logits[:2]] + [logits[2]]
    entropy = sum(torch.distributions.Categorical(logits=row).entropy() for row in rows) / 3
    (-0.5 * entropy).backward()
    assert trainer.step(Batch("rl", [example] * 2, lr=0))["entropy"] == pytest.approx(entropy.item(), rel=1e-5)
    expected = {name: tensor.grad for name, tensor in model.named_parameters()}
    assert relative_error(gradients_seen(trainer), expected) < 1e-5


def test_a_tasks_defaults_adjust_its_own_algorithm_and_undo_no_other():
    by_default = job_of(task="rlaif").settings
    other = job_of("algo=dr_grpo", task="rlaif").settings
    assert (by_default.advantage.std, by_default.loss.aggregate) == ("population", "sequence_mean")
    assert (other.advantage.std, other.loss.aggregate, other.batch.group_size) == ("none", "budget_mean", 2)
