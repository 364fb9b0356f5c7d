import pytest
import torch

from raylrl.algos import ppo
from raylrl.algos.losses import preference_loss
from raylrl.algos.schedules import adapted_kl_coef

T = torch.tensor


def test_the_score_lands_on_the_last_token_and_the_kl_penalty_on_each():
    assert ppo.token_rewards(2.0, T([0.5, -1.0, 1.0]), 0.2).tolist() == pytest.approx([-0.1, 0.2, 1.8])


def test_gae_matches_hand_derived_values_for_replies_of_different_lengths():
    # Deltas: -0.1 + 0.2 - 0.5 = -0.4, 0.2 + 1 - 0.2 = 1, 1.8 - 1 = 0.8. Then 1 + 0.95 * 0.8, and -0.4 + 0.95 * 1.76.
    rewards = [T([-0.1, 0.2, 1.8]), T([3.0])]
    values = [T([0.5, 0.2, 1.0]), T([1.0])]
    long, short = ppo.generalized_advantages(rewards, values, gamma=1, lam=0.95)
    assert long.tolist() == pytest.approx([1.272, 1.76, 0.8]) and short.tolist() == [2]


def test_with_lambda_one_advantage_plus_value_is_the_discounted_return():
    (advantages,) = ppo.generalized_advantages([T([1.0, 2, 4])], [T([7.0, -3, 5])], gamma=0.5, lam=1)
    assert (advantages + T([7, -3, 5])).tolist() == [3, 4, 4]


def test_whitening_uses_the_whole_batchs_mean_and_sample_variance():
    advantages = T([1.0, 2, 6])  # Mean 3, variance (4 + 1 + 9) / 2.
    assert ppo.whitened(advantages).tolist() == pytest.approx([-2 / 7**0.5, -1 / 7**0.5, 3 / 7**0.5])


@pytest.mark.parametrize("advantages", [[0.35] * 8, [5.0]])
def test_equal_or_lone_advantages_whiten_to_zero(advantages):
    assert ppo.whitened(T(advantages)).abs().max() < 1e-6


def test_the_value_loss_takes_the_worse_of_the_plain_and_the_clipped_value():
    values = T([0.1, 0.9, -0.5], requires_grad=True)  # Within the clip; past it toward the return; past it away.
    losses = ppo.clipped_value_loss(values, torch.zeros(3), torch.ones(3), clip=0.2)
    assert losses.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert torch.autograd.grad(losses.sum(), values)[0].tolist() == pytest.approx([-0.9, 0, -1.5])


def test_a_reply_runs_away_by_its_mean_ratio():
    assert ppo.is_in_runaway_reply(T([1.0, 18, 1, 21]), [2, 2], 10).tolist() == [False, False, True, True]


@pytest.mark.parametrize(("kl", "expected"), [(6, 0.2), (6.6, 0.200016), (60, 0.200032), (0, 0.199968)])
def test_the_kl_controller_matches_hand_derived_values(kl, expected):
    assert adapted_kl_coef(0.2, kl, target=6, replies=8, horizon=10_000) == pytest.approx(expected, abs=1e-12)


def test_the_preference_loss_matches_hand_derived_values():
    assert preference_loss(T([0.0, 2, -500]), T([0.0, 1, 500])).tolist() == pytest.approx([0.693147, 0.313262, 1000])


def test_a_large_batchs_advantages_are_those_of_each_reply_alone():
    lengths = [1 + number % 7 for number in range(150)]
    rewards = [torch.randn(length) for length in lengths]
    values = [torch.randn(length) for length in lengths]
    together = ppo.generalized_advantages(rewards, values, gamma=0.9, lam=0.8)
    alone = []
    for reply_rewards, reply_values in zip(rewards, values, strict=True):
        alone += ppo.generalized_advantages([reply_rewards], [reply_values], gamma=0.9, lam=0.8)
    assert torch.equal(torch.cat(together), torch.cat(alone))
