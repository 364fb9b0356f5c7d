import itertools

import pytest

from raylrl import Reply, joint_rollout


class Counting:
    """A context whose agents answer 1, 2, ... up to the group's size."""

    group_size = 2

    def __init__(self):
        self.groups = itertools.count()

    def model(self, name):
        ctx = self

        class Agent:
            async def sample(self, prompt, n):
                group = str(next(ctx.groups))
                return [
                    Reply(name, str(number), "stop", f"{group}.{number}", group, prompt=prompt)
                    for number in range(1, n + 1)
                ]

        return Agent()


async def play(reward, agents="ab", **options):
    """Each reply's (reward, credit), by its agent, what led to it, and its text."""

    async def score(action):
        action.reward = reward(*(int(reply.text) for reply in action.replies.values()), action)

    async def transition(action):
        turns = zip(action.history("a"), action.history("b"), strict=True)
        history = " ".join(f"{a.text}{b.text}" for a, b in turns)
        return dict.fromkeys(agents, history)

    replies = await joint_rollout(Counting(), dict.fromkeys(agents, ""), score, transition=transition, **options)
    play.replies = replies
    return {(reply.model, reply.prompt, reply.text): (reply.reward, reply.credit) for reply in replies}


def turn_of(action):
    return len(action.history("a"))


async def test_aligned_pairs_equal_indices():
    found = await play(lambda a, b, _: 10 * a + b)
    assert found == {
        ("a", "", "1"): (11, 11),
        ("a", "", "2"): (22, 22),
        ("b", "", "1"): (11, 11),
        ("b", "", "2"): (22, 22),
    }


async def test_in_cross_a_replys_credit_is_the_sum_over_its_joint_actions():
    found = await play(lambda a, b, c, _: 100 * a + 10 * b + c, agents="abc", joint_mode="cross")
    assert found["a", "", "1"] == (116.5, 111 + 112 + 121 + 122)
    assert found["c", "", "2"] == (167, 112 + 122 + 212 + 222)


async def test_a_return_is_the_reward_plus_the_mean_of_the_childs_returns():
    # Each turn pays a; later turns pay 10 and 100 times what the first turn's a was, on top.
    def reward(a, b, action):
        first_a = int(action.history("a")[0].text)
        factor_by_turn = {1: 0, 2: 10, 3: 100}
        return a + factor_by_turn[turn_of(action)] * first_a

    found = await play(reward, turns=3)
    assert len(found) == 2 * (2 + 4 + 8)
    assert found["a", "22 11", "2"] == (202, 202)
    assert found["b", "22", "1"] == (21, 21 + 201.5)
    assert found["a", "", "1"] == (1, 1 + 11.5 + 101.5)
    assert found["a", "", "2"] == (2, 2 + 21.5 + 201.5)


async def test_cross_returns_over_two_turns():
    found = await play(
        lambda a, b, action: a * b if turn_of(action) == 1 else action.previous.reward + a, joint_mode="cross", turns=2
    )
    # Actions 11, 12, 21, 22 pay 1, 2, 2, 4, and their children that plus 1.5 on average: 3.5, 5.5, 5.5, 9.5.
    assert found["a", "", "1"] == (1.5, 9)
    assert found["b", "", "2"] == (3, 15)
    assert found["a", "22", "2"] == (6, 12)
    by_id = {reply.id: reply for reply in play.replies}
    for reply in play.replies:
        if reply.parent and reply.model == "b":
            parent = by_id[reply.parent]
            assert (parent.model, parent.text) == ("b", reply.prompt[1])


async def test_a_discount_weighs_each_later_turn():
    assert (await play(lambda a, b, _: 8, turns=3, discount=0.5))["a", "", "1"] == (8, 8 + 4 + 2)


@pytest.mark.parametrize(("threshold", "replies"), [(1.4, 4), (1.5, 12), (None, 12)])
async def test_a_node_ends_only_if_its_mean_reward_exceeds_the_threshold(threshold, replies):
    assert len(await play(lambda a, b, _: a, turns=2, stop_above=threshold)) == replies


async def test_an_unscored_action_is_not_a_zero():
    found = await play(lambda a, b, _: None if a == b == 2 else 3, joint_mode="cross")
    assert set(found.values()) == {(3, 6)}
    found = await play(lambda a, b, action: None if action.previous and action.previous.reward == 2 else a, turns=2)
    assert found["a", "", "2"] == (None, None) and found["a", "", "1"] == (1, 2.5)


async def test_a_score_may_return_its_reward():
    async def score(action):
        return int(action.replies["a"].text)

    replies = await joint_rollout(Counting(), {"a": "", "b": ""}, score)
    assert [reply.reward for reply in replies] == [1, 2, 1, 2]
