import pytest
import torch

from raylrl.algos.advantages import group_advantages


@pytest.mark.parametrize(("std", "spread"), [("sample", (14 / 3) ** 0.5), ("population", 3.5**0.5), ("none", 1)])
def test_advantages_match_hand_derived_values(std, spread):
    advantages = group_advantages(torch.tensor([0.0, 1, 2, 5]), std=std, eps=0)
    assert advantages.tolist() == pytest.approx([-2 / spread, -1 / spread, 0, 3 / spread])


def test_eps_is_added_to_the_spread():
    assert group_advantages(torch.tensor([0.0, 2]), std="population", eps=1).tolist() == [-0.5, 0.5]


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.35], [0.1 + 0.2, 0.3]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_or_lone_rewards_give_no_advantage(rewards, dtype):
    assert group_advantages(torch.tensor(rewards, dtype=dtype), std="sample", eps=1e-6).tolist() == [0] * len(rewards)


@pytest.mark.parametrize(("rewards", "expected"), [([0.0, 4.0], 1), ([0.0, 1e-7], 0.05)])
def test_min_std_is_a_floor_under_the_spread(rewards, expected):
    advantages = group_advantages(torch.tensor(rewards).double(), std="population", eps=0, min_std=1e-6)
    assert advantages.tolist() == pytest.approx([-expected, expected])
