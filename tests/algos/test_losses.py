import math

import pytest
import torch

from raylrl.algos.losses import clipped_policy_loss, importance_weights, kl_penalty, token_loss_weights


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.0, 2.0, -2.0, -2.0),
        (1.5, 2.0, -2.4, 0.0),
        (0.5, 2.0, -1.0, -1.0),
        (0.5, -2.0, 1.6, 0.0),
        (2.0, -2.0, 4.0, 4.0),
        (5.0, -2.0, 6.0, 0.0),
    ],
)
def test_clipped_loss_matches_hand_derived_values(ratio, advantage, loss, gradient):
    logprobs = torch.tensor([math.log(ratio)], requires_grad=True)
    actual, clipped = clipped_policy_loss(
        logprobs.exp(), torch.tensor([advantage]), clip=0.2, clip_high=0.2, dual_clip=3
    )
    actual.backward()
    assert (actual.item(), logprobs.grad.item()) == pytest.approx((loss, gradient))
    assert clipped.item() == (gradient == 0)


def test_importance_weights_are_truncated_above_only():
    weights = importance_weights(torch.tensor([0.1, 0.3, 0.9]).log(), torch.tensor([0.4, 0.2, 0.1]).log(), cap=2)
    assert weights.tolist() == pytest.approx([0.25, 1.5, 2])


# The reference's log-prob is 2 below the policy's. So k2 is 4 / 2, and k3 is 0.135335 + 2 - 1.
@pytest.mark.parametrize(("estimator", "value"), [("k2", 2.0), ("k3", 1.135335)])
def test_kl_estimators_match_hand_derived_values(estimator, value):
    assert kl_penalty(torch.tensor([-1.0]), torch.tensor([-3.0]), estimator).item() == pytest.approx(value)


@pytest.mark.parametrize(
    ("aggregate", "weights"),
    [("token_mean", [0.2, 0.2]), ("sequence_mean", [0.5, 0.125]), ("sequence_sum", [0.5, 0.5])],
)
def test_token_weights_match_hand_derived_values(aggregate, weights):
    assert token_loss_weights(torch.tensor([1, 4]), aggregate).tolist() == pytest.approx(weights)
