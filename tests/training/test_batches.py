import random

import numpy as np
import pytest

from raylrl.config.models import Sampling
from raylrl.config.settings import Settings
from raylrl.records import Episode, ForwardOutput, Reply
from raylrl.rollout.rollouts import Rollouts
from raylrl.training.batches import batches_with_advantages, scored_groups
from raylrl.training.policy import Policy
from tests.support.batches import examples_of
from tests.support.local import PLAIN_TASK, job_of


def reply(reward, group="0", finish_reason="stop", model="policy", sampling=None, **fields):
    tokens = {"prompt_ids": [4, 5], "token_ids": [6, 1], "logprobs": [-1.0, -2.0]}
    return Reply(
        model,
        "",
        finish_reason,
        group=group,
        reward=reward,
        sampling_settings=sampling or Sampling(),
        **tokens | fields,
    )


def policy_of(llama, learner, *words):
    policy = Policy("policy", Rollouts(job_of(f"models.policy.path={llama}", *words, task=PLAIN_TASK)))
    policy.learner = learner
    return policy


def examples(*episodes, **settings):
    settings = Settings(advantage={"std": "none"}, **settings)
    groups = scored_groups("policy", [Episode(str(n), "row", {}, list(replies)) for n, replies in enumerate(episodes)])
    return list(examples_of(groups, settings).values())


def test_shuffled_unequal_groups_each_centre_on_zero():
    rng = random.Random(0)
    groups = [[reply(rng.random() + 10 * size, str(size % 2)) for _ in range(size)] for size in (2, 3, 4, 7)]
    episodes = [rng.sample(first + second, len(first + second)) for first, second in (groups[:2], groups[2:])]
    examples(*episodes)
    for group in groups:
        assert sum(member.advantage for member in group) == pytest.approx(0, abs=1e-5)
        baselines = [member.reward - member.advantage for member in group]
        assert baselines == pytest.approx([baselines[0]] * len(group))


def test_an_unscored_reply_leaves_baseline_and_loss():
    replies = [reply(1.0), reply(None), reply(3.0)]
    assert [example.advantage for example in examples(replies)] == [-1, 1]
    assert (replies[1].advantage, replies[1].dropped) == (None, "unscored")


def test_another_models_replies_are_left_alone():
    assert [example.advantage for example in examples([reply(1.0), reply(3.0), reply(50.0, model="judge")])] == [-1, 1]


def test_credit_replaces_the_reward():
    assert [example.advantage for example in examples([reply(1.0, credit=4.0), reply(3.0, credit=0.0)])] == [2, -2]


def test_truncation_comes_from_the_finish_reason_not_the_last_token():
    replies = [reply(0.0, finish_reason="length"), reply(2.0, token_ids=[6, 7])]
    assert [example.ids.tolist() for example in examples(replies, loss={"mask_truncated": True})] == [[4, 5, 6, 7]]
    assert replies[0].dropped == "truncated"


async def test_a_fully_masked_batch_skips_its_update(llama):
    policy = policy_of(llama, None, "loss.mask_truncated=true")  # Any call to its learner would fail.
    replies = [reply(0.0, finish_reason="length"), reply(1.0, finish_reason="length"), reply(None)]
    assert await batches_with_advantages([Episode("1", "row", {}, replies)], [policy], step=1, steps=1) == {}
    assert [member.dropped for member in replies] == ["truncated", "truncated", "unscored"]


def test_sampled_ids_and_their_distribution_reach_the_learner_unchanged():
    (example,) = examples([reply(1.0, sampling=Sampling(temperature=0.6, min_tokens=1))])
    assert (example.ids.tolist(), example.prompt_length) == ([4, 5, 6, 1], 2)
    assert (example.arrays["sampler_logprobs"].tolist(), example.temperature, example.min_tokens) == ([-1, -2], 0.6, 1)


@pytest.mark.parametrize("change", [{"top_p": 0.9}, {"top_k": 5}, {"repetition_penalty": 1.1}, {"temperature": 0}])
def test_a_turn_that_was_truncated_otherwise_is_a_sequence_of_its_own(change):
    last = reply(1.0, prompt_ids=[4, 5, 6, 1, 7], sampling=Sampling(**change), earlier=[reply(None)])
    assert [example.needs_sampling_replay for example in examples([last])] == [False, True]


class Learner:
    """The first reply's two tokens have a KL of 15 each, by the estimator k1, and the others' have none."""

    async def compute_logprobs(self, examples, **how):
        zeros = np.zeros(2, np.float32)
        return [ForwardOutput(zeros + kl, zeros, zeros) for kl in (15, 0, 0)]

    async def step(self, batch):
        return {}


async def test_magrpos_kl_leaves_the_return_before_the_baseline_and_its_coefficient_adapts(llama):
    policy = policy_of(llama, Learner(), "algo=magrpo", "kl={coef: 0.1, target: 5, horizon: 30, estimator: k1}")
    episodes = [Episode("1", "row", {}, [reply(2.0), reply(0.0), reply(1.0)])]
    batch = (await batches_with_advantages(episodes, [policy], step=1, steps=2))["policy"]
    # Returns of -1, 0 and 1, whose population's deviation is the root of 2/3.
    assert [example.advantage for example in batch.examples] == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])
    metrics = await policy.train(batch)
    assert (metrics["policy/kl_per_reply"], metrics["policy/kl"], metrics["policy/kl_coef"]) == (10, 5, 0.1)
    batch = (await batches_with_advantages(episodes, [policy], step=2, steps=2))["policy"]
    # A KL of twice the target raises the coefficient at the full rate, 20% in 30 replies. Three replies add 2%.
    assert batch.kl_coef == pytest.approx(0.102)


async def test_ppo_reports_the_kl_that_it_charged_and_each_replys_mean_advantage(llama):
    policy = policy_of(llama, Learner(), "algo=ppo", "kl.coef=0.1")
    replies = [reply(1.0) for _ in range(3)]
    batch = (await batches_with_advantages([Episode("1", "row", {}, replies)], [policy], step=1, steps=1))["policy"]
    assert (batch.metrics["kl_per_reply"], batch.metrics["kl"]) == (10, 5)
    assert replies[0].advantage < 0 < replies[1].advantage == pytest.approx(-replies[0].advantage / 2)


def branches_at_another_temperature():
    shared = reply(None)
    continued = {"prompt_ids": [4, 5, 6, 1, 7], "sampling": Sampling(temperature=0.5), "earlier": [shared]}
    return [reply(1.0, token_ids=[8, 1], **continued), reply(5.0, token_ids=[9, 1], **continued)]


def test_a_turn_that_two_trajectories_share_is_trained_with_the_advantage_of_each():
    trained = [
        (example.ids[-2:].tolist(), example.advantage) for example in examples(branches_at_another_temperature())
    ]
    assert trained == [([6, 1], -2), ([8, 1], -2), ([6, 1], 2), ([9, 1], 2)]


async def test_under_ppo_a_shared_turn_gets_the_reward_of_each_trajectory(llama):
    class FlatLearner:
        async def compute_logprobs(self, examples, **how):
            return [ForwardOutput(*np.zeros((3, 2), np.float32)) for _ in examples]

    policy = policy_of(llama, FlatLearner(), "algo=ppo")
    replies = branches_at_another_temperature()
    batch = (await batches_with_advantages([Episode("1", "row", {}, replies)], [policy], step=1, steps=1))["policy"]
    assert [example.reward for example in batch.examples] == [1, 1, 5, 5]
    assert replies[0].advantage == pytest.approx(-replies[1].advantage) and replies[1].advantage > 0
