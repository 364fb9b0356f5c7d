import numpy as np
import pytest

from raylrl.commands.selftest.tiny import random_groups
from raylrl.learner.packing import pack_examples, plan_micro_batches
from raylrl.records import Example


def group(prompt_length, reply_length, size):
    prompt = np.arange(prompt_length)
    return [Example(np.append(prompt, np.full(reply_length, 1000 + index)), prompt_length) for index in range(size)]


def test_pack_matches_a_hand_derived_tree():
    examples = [Example(np.array(ids), 2) for ids in ([1, 2, 3, 4, 9], [1, 2, 3, 5, 6, 9], [1, 2, 7, 9])]
    tree = pack_examples(examples)
    assert tree.input_ids.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert tree.position_ids.tolist() == [0, 1, 2, 3, 3, 4, 2]
    assert tree.key_index.tolist() == [0, 1, 2, 3, 0, 1, 2, 4, 5, 0, 1, 6]
    assert tree.predictor_indices.tolist() == [1, 2, 3, 1, 2, 4, 5, 1, 6]
    assert tree.targets.tolist() == [3, 4, 9, 3, 5, 6, 9, 7, 9]


def test_a_groups_prompt_is_stored_once():
    assert len(pack_examples(group(400, 32, 5)).input_ids) == 400 + 5 * 31


def test_a_group_over_the_budget_is_split():
    (micro_batches,) = plan_micro_batches(group(10, 11, 5), ranks=1, max_tokens=30)
    assert micro_batches == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
@pytest.mark.parametrize("budget", [1, 30, 1000])
def test_every_example_is_planned_once_and_ranks_stay_in_step(ranks, budget):
    examples = random_groups()
    plans = plan_micro_batches(examples, ranks=ranks, max_tokens=budget)
    micro_batches = [indices for rank_plan in plans for indices in rank_plan]
    assert sorted(index for indices in micro_batches for index in indices) == list(range(len(examples)))
    assert len(plans) == ranks and len({len(rank_plan) for rank_plan in plans}) == 1
    for indices in micro_batches:
        if len(indices) > 1:  # One example alone may exceed the budget.
            assert len(pack_examples([examples[index] for index in indices]).input_ids) <= budget


def test_ranks_get_about_as_many_tokens():
    examples = random_groups(sizes=[4] * 60)
    shares = [rank_plan[0] for rank_plan in plan_micro_batches(examples, ranks=3, max_tokens=10**6)]
    tokens = [len(pack_examples([examples[index] for index in share]).input_ids) for share in shares]
    assert max(tokens) < 1.1 * min(tokens)
