import pytest

from raylrl import Reply
from raylrl.data.items import Item
from raylrl.errors import UsageError
from raylrl.training.batches import example_of, scored_groups
from tests.support.batches import examples_of
from tests.support.judge import Answer, longer_wins, sections_of
from tests.support.local import job_of, local_worker, read_lines, real_data, said, write_lines
from tests.support.messages import lines_naming
from tests.support.runs import tiny

ROW = Item("row", {"messages": [{"role": "system", "content": "Be terse."}, *said("hello")]})


async def scored(judge, *replies, words=()):
    job = job_of(f"models.judge.url={judge.url}", "models.judge.retries=0", *words, task="rlaif")
    given = [Reply("policy", text, "length" if text.endswith("...") else "stop") for text in replies]
    return (await local_worker(job).score(ROW, {"policy": given}))["policy"]


@pytest.mark.parametrize("has_n", [True, False])
@pytest.mark.parametrize(
    ("in_order", "swapped", "score"),
    [("AAA", "BBB", 0.5), ("BBB", "AAA", -0.5), ("AAB", "BBA", 1 / 6), ("AA?", "B??", 0.25), ("AAA", "AAA", 0)],
)
async def test_the_published_examples(judge, has_n, in_order, swapped, score):
    votes = {"one": iter(in_order), "two": iter(swapped)}
    judge.script = lambda request: rf"<think>hm</think> \boxed{{{next(votes[sections_of(request)['reply_A']])}}}."
    judge.has_n = has_n
    assert [reply.reward for reply in await scored(judge, "one", "two")] == pytest.approx([score, -score])
    assert len(judge.requests) == (2 if has_n else 6)


@pytest.mark.parametrize(
    ("replies", "rewards"), [(("a...", "b"), [-1, 1]), (("a", "b..."), [1, -1]), (("a...", "b..."), [None] * 2)]
)
async def test_truncation_decides_without_the_judge(judge, replies, rewards):
    assert [reply.reward for reply in await scored(judge, *replies)] == rewards
    assert not judge.requests


async def test_a_larger_group_takes_the_mean_over_each_replys_opponents(judge):
    judge.script = longer_wins
    assert [reply.reward for reply in await scored(judge, "a", "bb", "c...")] == [0.25, 0.75, -1]


async def test_a_failed_judge_leaves_the_pair_unscored(judge):
    judge.script = lambda request: Answer("on fire", 500)
    assert [reply.reward for reply in await scored(judge, "a", "b")] == [None, None]


@pytest.mark.parametrize(
    ("preference", "better", "worse"),
    [
        ("It speaks of the sea.", "That evening, waves broke on the ship.", "That evening, we ate soup and bread."),
        ("It speaks of food.", "That evening, we ate soup and bread.", "That evening, waves broke on the ship."),
        ("It speaks of the sea.", "That evening, waves broke on the ship.", "The sea."),
    ],
)
async def test_the_stand_in_follows_the_preference_and_the_request(preference, better, worse):
    given = [Reply("policy", text, "stop") for text in (better, worse)]
    row = {"messages": said("What happened that evening?")}
    await local_worker(job_of(f"preference={preference}", task="rlaif")).score(Item("row", row), {"policy": given})
    assert [reply.reward for reply in given] == [0.5, -0.5]


async def test_a_steered_reply_is_judged_and_trained_without_its_steering(judge, llama):
    judge.script = longer_wins
    words = (
        f"models.judge.url={judge.url}",
        *tiny(llama),
        "preference=Like a {pirate}.",
        "models.policy.sampling.max_tokens=3000",
    )
    job = job_of(*words, "steer_probability=1", task="rlaif")
    worker = local_worker(job)
    episode = await worker.rollout(ROW, "1-0")
    steered, plain = episode.replies
    assert "Like a {pirate}." in job.chat("policy").decode(worker.pools.sent[0][0].prompt_ids)
    assert "terse" not in str(judge.requests)
    assert steered.prompt_ids == plain.prompt_ids == job.chat("policy").encode_prompt(said("hello"))
    assert sections_of(judge.requests[0])["conversation"] == "user: hello"
    examples_of(scored_groups("policy", [episode]), job.settings)
    assert sorted([steered.advantage, plain.advantage]) == [-1, 1]
    assert "sampler_logprobs" not in example_of(steered).arrays
    assert "sampler_logprobs" in example_of(plain).arrays


async def test_an_evaluation_is_a_win_rate_by_a_frozen_judge_even_if_the_policy_judges_in_training(llama):
    budgets = [f"models.{name}.sampling.max_tokens=40" for name in ("judge", "frozen_judge")]
    job = job_of(*tiny(llama), "models.judge.alias=policy", *budgets, "eval.samples=4", task="rlaif")
    episode = await local_worker(job).evaluate(ROW, "eval-0")
    assert len(episode.replies) == 4 and {reply.reward for reply in episode.replies} <= {0, 0.5, 1}
    assert [episode.usage[name].calls for name in ("judge", "frozen_judge", "policy@start")] == [0, 24, 4]


@pytest.mark.parametrize(
    ("words", "message"), [(["profile=gpu"], "preference is required"), (["batch.group_size=1"], "at least 2")]
)
def test_settings_that_cannot_work_are_refused(words, message):
    with pytest.raises(UsageError, match=message):
        job_of(*words, task="rlaif")


def test_rows_end_with_the_user_and_those_of_no_use_are_skipped_and_counted(raylrl, llama, tmp_path):
    wild = [message | {"language": "English", "toxic": False} for message in said("a", "b", "c", "d")]
    rows = [
        {"conversation_id": "x", "conversation": [*wild, wild[-1]], "toxic": False},
        {"conversation": wild[:1]},
        {"conversation": wild[1:2]},
        {"conversation": wild, "toxic": True},
        {"conversation": said("long " * 5000)},
        {"conversation": said("", "Hello!")},
        {"conversation": said("", "")},
    ]
    words = "rows", "task=rlaif", *tiny(llama), f"data.train={write_lines(tmp_path / 'rows', rows)}"
    result = raylrl(*words)
    assert read_lines(result.out) == [{"id": "x", "messages": said("a", "b", "c")}, {"messages": said("a")}]
    assert "Skipped 5 of 7" in result.err
    assert lines_naming(raylrl(*words, "data.on_bad_row=error").err, "line 5", "prompt", "too long")
    write_lines(tmp_path / "rows", [*rows, {"text": "hi"}])
    assert lines_naming(raylrl(*words).err, "line 8", "conversation", "missing")


@pytest.mark.parametrize("name", ["mt_bench_question", "vicuna_bench_question"])
def test_real_prompts_load_as_they_are(raylrl, name):
    file = real_data(f"rlaif/{name}.jsonl")
    rows = read_lines(raylrl("rows", "task=rlaif", f"data.train={file}").out)
    assert [row["messages"] for row in rows] == [said(question["turns"][0]) for question in read_lines(file)]
