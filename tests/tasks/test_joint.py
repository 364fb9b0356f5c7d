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
                return [Reply(name, str(it), "stop", f"{group}.{it}", group, prompt=prompt) for it in range(1, n + 1)]

        return Agent()


async def play(reward, agents="ab", **options):
    """Each reply's (reward, credit), by its agent, what led to it, and its text."""

    async def score(action):
        action.reward = reward(*(int(it.text) for it in action.replies.values()), action)

    async def transition(action):
        return dict.fromkeys(
            agents, " ".join(f"{a.text}{b.text}" for a, b in zip(*map(action.history, "ab"), strict=True))
        )

    replies = await joint_rollout(Counting(), dict.fromkeys(agents, ""), score, transition=transition, **options)
    play.replies = replies
    return {(it.model, it.prompt, it.text): (it.reward, it.credit) for it in replies}


def turn_of(action):
    return len(action.history("a"))


async def test_aligned_pairs_equal_indices():
    found = await play(lambda a, b, _: 10 * a + b)
    assert found == {(agent, "", text): (it, it) for agent in "ab" for text, it in (("1", 11), ("2", 22))}


async def test_in_cross_a_replys_credit_is_the_sum_over_its_joint_actions():
    found = await play(lambda a, b, c, _: 100 * a + 10 * b + c, agents="abc", joint_mode="cross")
    assert found["a", "", "1"] == (116.5, 111 + 112 + 121 + 122) and found["c", "", "2"] == (167, 112 + 122 + 212 + 222)


async def test_a_return_is_the_reward_plus_the_mean_of_the_childs_returns():
    # Each turn pays a; later turns pay 10 and 100 times what the first turn's a was, on top.
    found = await play(lambda a, b, it: a + [0, 10, 100][turn_of(it) - 1] * int(it.history("a")[0].text), turns=3)
    assert len(found) == 2 * (2 + 4 + 8)
    assert found["a", "22 11", "2"] == (202, 202)
    assert found["b", "22", "1"] == (21, 21 + 201.5)
    assert found["a", "", "1"] == (1, 1 + 11.5 + 101.5) and found["a", "", "2"] == (2, 2 + 21.5 + 201.5)


async def test_cross_returns_over_two_turns():
    found = await play(
        lambda a, b, it: a * b if turn_of(it) == 1 else it.previous.reward + a, joint_mode="cross", turns=2
    )
    # Actions 11, 12, 21, 22 pay 1, 2, 2, 4, and their children that plus 1.5 on average: 3.5, 5.5, 5.5, 9.5.
    assert found["a", "", "1"] == (1.5, 9) and found["b", "", "2"] == (3, 15) and found["a", "22", "2"] == (6, 12)
    by_id = {it.id: it for it in play.replies}
    assert all(
        (by_id[it.parent].model, by_id[it.parent].text) == ("b", it.prompt[1])
        for it in play.replies
        if it.parent and it.model == "b"
    )


async def test_a_discount_weighs_each_later_turn():
    assert (await play(lambda a, b, _: 8, turns=3, discount=0.5))["a", "", "1"] == (8, 8 + 4 + 2)


@pytest.mark.parametrize(("threshold", "replies"), [(1.4, 4), (1.5, 12), (None, 12)])
async def test_a_node_ends_only_if_its_mean_reward_exceeds_the_threshold(threshold, replies):
    assert len(await play(lambda a, b, _: a, turns=2, stop_above=threshold)) == replies


async def test_an_unscored_action_is_not_a_zero():
    found = await play(lambda a, b, _: None if a == b == 2 else 3, joint_mode="cross")
    assert set(found.values()) == {(3, 6)}
    found = await play(lambda a, b, it: None if it.previous and it.previous.reward == 2 else a, turns=2)
    assert found["a", "", "2"] == (None, None) and found["a", "", "1"] == (1, 2.5)


async def test_a_score_may_return_its_reward():
    async def score(action):
        return int(action.replies["a"].text)

    replies = await joint_rollout(Counting(), {"a": "", "b": ""}, score)
    assert [reply.reward for reply in replies] == [1, 2, 1, 2]
