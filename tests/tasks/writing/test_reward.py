"""tldr.jsonl and arxiv.jsonl hold model-written texts, and what the published reward functions return on them."""

import json
from pathlib import Path

import pytest

from raylrl.data.items import Item
from raylrl.records import Reply
from raylrl.tasks.writing.reward import pair_metrics
from raylrl.tasks.writing.settings import RewardSettings
from tests.support.local import job_of, local_worker, read_lines, write_lines

CASES = {task: read_lines(Path(__file__).with_name(f"{task}.jsonl")) for task in ("tldr", "arxiv")}
ROW = {"prompt": "POST: It rained.", "abstract_text": "We study rain."}


async def rewards(task, first, second, *words):
    given = {
        "agent_0": [Reply("agent_0", text, "stop") for text in first],
        "agent_1": [Reply("agent_1", text, "stop") for text in second],
    }
    await local_worker(job_of(*words, task=task, command="score")).score(Item("row", ROW), given)
    return [[reply.reward for reply in replies] for replies in given.values()]


@pytest.mark.parametrize(
    ("task", "column", "words"),
    [
        ("tldr", "reward", []),
        ("arxiv", "reward", []),
        ("arxiv", "reward", ["profile=paper"]),
        ("arxiv", "reward_original_band", ["reward.length_ratio=[0.8,1.0,1.3,1.5]"]),
    ],
)
async def test_every_published_value_is_reproduced(task, column, words):
    first = [case["completion1"] for case in CASES[task]]
    second = [case["completion2"] for case in CASES[task]]
    expected = [case[column] for case in CASES[task]]
    assert await rewards(task, first, second, *words) == [pytest.approx(expected, abs=1e-9)] * 2


def test_the_score_command_keeps_the_published_reward_under_the_eased_profile(raylrl, cluster, llama, tmp_path):
    lines = []
    for case in CASES["arxiv"]:
        lines.append(ROW | {"replies": {"agent_0": [case["completion1"]], "agent_1": [case["completion2"]]}})
    tokenizers = (f"models.agent_{n}.path={llama}" for n in (0, 1))
    result = raylrl("score", "task=arxiv", *tokenizers, f"replies={write_lines(tmp_path / 'replies.jsonl', lines)}")
    found = [json.loads(line)["rewards"]["agent_1"][0] for line in result.out.splitlines()]
    assert found == pytest.approx([case["reward"] for case in CASES["arxiv"]], abs=1e-9)
    assert "eased" not in result.err
    assert "eased" in job_of(task="arxiv").task.notes()[0]
    assert not job_of("profile=gpu", task="arxiv").task.notes()


async def test_cross_pairs_every_reply_with_every_other_and_the_reward_is_scaled_and_shifted():
    best = next(case for case in CASES["tldr"] if case["case"] == "maximum")
    words = "joint_mode=cross", "reward.scale=2", "reward.shift=-1"
    found = await rewards("tldr", [best["completion1"], ""], ["", best["completion2"]], *words)
    assert found == [pytest.approx([1.98, -1]), pytest.approx([-1, 1.98])]  # The mean of 2 * 2.98 - 1 and -1.


def test_whole_word_matching_does_not_find_so_in_person():
    kinds = [
        pair_metrics("", "a person", RewardSettings(whole_words=whole_words))["transition_kinds"]
        for whole_words in (False, True)
    ]
    assert kinds == [1, 0]
    assert pair_metrics("", "And so, on", RewardSettings(whole_words=True))["transition_kinds"] == 1


def test_a_closed_gate_ends_the_gated_total_only():
    found = pair_metrics("red fox", "red fox jumps. Thus!", RewardSettings())
    assert (found["words_1"], found["characters_0"], found["vocabulary_ratio"], found["jaccard"]) == (4, 7, 2, 0.5)
    assert found["gated_total_reward"] == 0
    assert found["ungated_total_reward"] == pytest.approx(0 + 1 + 0.5 + 0.76)
