import json

import pytest

from raylrl.data.columns import Columns
from raylrl.data.order import shuffled_batches
from raylrl.data.split_rule import rank_of, split_by_rank
from raylrl.messages import as_messages
from tests.support.local import job_of, said
from tests.support.processes import ROOT

REWARD = ROOT / "examples/rewards.py:correct"


@pytest.mark.parametrize(
    "conversation",
    [
        [{"role": " User", "content": "a", "name": None}, {"role": "ASSISTANT", "content": "b"}],
        [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}],
        [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "content": "b"}],
        [{"role": "\uff55\uff53\uff45\uff52", "content": "a"}, {"role": "assistant", "content": "b"}],
        json.dumps(said("a", "b")),
    ],
)
def test_layouts_give_the_same_messages(conversation):
    assert as_messages(conversation) == said("a", "b")


@pytest.mark.parametrize("text", ["hello", "[1, 2]", "[urgent] help", "[]"])
def test_a_plain_string_is_one_user_turn(text):
    assert as_messages(text) == said(text)


@pytest.mark.parametrize(
    ("conversation", "fault"),
    [
        (None, "messages is null"),
        ([], "empty"),
        (" ", "empty"),
        (["a"], "message 1"),
        ([{"role": "user"}], "content null"),
    ],
)
def test_a_bad_conversation_is_described(conversation, fault):
    with pytest.raises(ValueError, match=fault):
        as_messages(conversation)


def test_whole_conversations_are_held_out_whatever_their_order_and_whatever_is_appended():
    def held(items):
        kept, out = split_by_rank(
            items, (rank_of(str(item // 3), None) for item in items), {"fraction": 0.2, "seed": None}
        )
        assert sorted([*kept, *out]) == sorted(items)
        assert not {item // 3 for item in kept} & {item // 3 for item in out}
        return set(out)

    items, many = list(range(150)), held(range(30_000))
    assert held(items) == held(items[::-1]) == many & set(items)
    assert len(many) == pytest.approx(6000, rel=0.05)
    assert held([0, 1, 2]) == set() and len(held([0, 3])) == 1


@pytest.mark.parametrize("words", [["task=learn2ask"], ["task=rlaif"], ["task=prompts", f"reward={REWARD}"]])
def test_a_session_is_the_same_however_its_number_was_saved(words):
    task = job_of(*words).task
    rows = [Columns(task.columns).to_task_row({"session_id": session_id}) for session_id in (12, 12.0, "12", 12.5)]
    assert [task.conversation_id(row) for row in rows] == ["12", "12", "12", "12.5"]


def test_each_epoch_covers_each_row_once_in_a_new_order():
    batches = list(shuffled_batches(range(10), size=3, total=20, seed=0))
    order = [item for batch in batches for item in batch]
    assert [len(batch) for batch in batches] == [3] * 6 + [2]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
