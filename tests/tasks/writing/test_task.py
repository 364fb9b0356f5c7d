import pytest

from raylrl.data.items import Item
from raylrl.rows.sources import check_prompt_length, read_source
from raylrl.tasks.earlier_rows import EarlierRowReader
from tests.support.local import job_of, local_worker, read_lines, real_data, write_lines
from tests.support.runs import tiny


def tiny_job(llama, task, *words, command="run"):
    return job_of(*tiny(llama, "agent_0"), *tiny(llama, "agent_1"), *words, task=task, command=command)


@pytest.mark.parametrize(
    ("task", "row", "fault"),
    [
        ("tldr", {"prompt": " \nTL;DR: "}, "prompt is empty"),
        ("tldr", {"text": "hello"}, "prompt is missing"),
        ("tldr", {"info": {"post": "", "title": "Help"}}, "post is empty"),
        ("arxiv", {"abstract_text": ["<S> </S>"]}, "is empty"),
        ("arxiv", {"abstract_text": 7}, "expected text"),
    ],
)
def test_an_empty_source_is_refused(raylrl, tmp_path, task, row, fault):
    result = raylrl("rows", f"task={task}", f"data.train={write_lines(tmp_path / 'rows.jsonl', [row])}")
    assert result.status == 2 and "line 1: " in result.err and fault in result.err


async def test_raw_abstracts_are_joined_cleaned_and_kept_by_length():
    job = job_of(task="arxiv")
    rows = [
        {"abstract_text": ["<S> so  it\nis </S>", f"<S>{'word ' * (count - 3)}</S>"]} for count in (99, 100, 300, 301)
    ]
    found = [await local_worker(job).prepare(Item("row", job.task.validate(row))) for row in rows]
    assert [len(kept) for kept, _ in found] == [0, 1, 1, 0] and sum(found[0][1].values()) == 1
    assert found[1][0][0]["abstract_text"] == "so it is" + " word" * 97


@pytest.mark.parametrize(
    ("task", "file", "count"),
    [("tldr", "reddit_tldr_example", 1), ("tldr", "scitldr_a_dev", 300), ("arxiv", "scitldr_a_dev", 300)],
)
async def test_real_posts_and_abstracts_are_read_whole_and_written_about(llama, task, file, count):
    path = real_data(f"collab_writing/{file}.jsonl")
    job = tiny_job(llama, task, "batch.group_size=4").with_settings({"data": {"train": str(path)}})
    items = read_source(job, "data.train", length_check=check_prompt_length).items
    episode = await local_worker(job).rollout(items[0], "1-0")
    first = read_lines(path)[0]
    ending = first["info"]["post"] if "info" in first else first["source"][-1]
    assert len(items) == count
    assert [reply.model for reply in episode.replies] == ["agent_0"] * 4 + ["agent_1"] * 4
    assert all(ending in reply.prompt[0]["content"] and reply.reward is not None for reply in episode.replies)


async def test_a_second_turn_shows_each_agent_both_drafts(llama):
    job = tiny_job(llama, "tldr", "turns=2", "batch.group_size=2")
    replies = (await local_worker(job).rollout(Item("row", {"prompt": "It {rained}."}), "1-0")).replies
    by_id = {reply.id: reply for reply in replies}
    later = [reply for reply in replies if reply.parent]
    assert len(replies) == 12 and len(later) == 8
    assert all(
        f"Your draft:\n\n{by_id[reply.parent].text}\n\nYour partner" in reply.prompt[0]["content"] for reply in later
    )
    evaluated = await local_worker(job).evaluate(Item("row", {"prompt": "It rained."}), "eval-0")
    assert [bool(reply.parent) for reply in evaluated.replies] == [True, True]


async def test_eval_gives_the_four_baselines_from_untrained_models(llama, judge):
    brief = "one two three four five six seven eight"
    full = " ".join(f"word{n}" for n in range(16))

    def script(request):
        asked = request["messages"][0]["content"]
        if "two paragraphs" in asked:
            return f"{brief}\n\n{full}"
        if "briefly" in asked:
            return brief
        text = full
        if brief in asked:
            text += " two"
        if "Your draft" in asked:
            text += " thus"
        return text

    judge.script = script
    job = tiny_job(llama, "tldr", f"models.untrained_0.url={judge.url}", command="eval")
    episode = await local_worker(job).evaluate(Item("row", {"prompt": "It rained."}), "eval-0")
    metrics = job.task.summarize([episode])
    expected = {"single": 2, "parallel": 2, "sequential": 2.6, "discussion": 2.76}
    assert {baseline: metrics[f"baseline/{baseline}/gated_total_reward"] for baseline in expected} == pytest.approx(
        expected
    )
    assert metrics["gated_total_reward"] == episode.replies[0].reward
    assert not job_of(task="tldr").task.frozen_models()


def test_a_post_that_is_a_list_of_sentences_is_joined_and_keeps_its_identity():
    job = job_of(task="tldr")
    file_row = {"title": "Help", "post": ["One.", "Two."]}
    row = job.task.validate(file_row)
    assert job.task.first_prompts(row)["agent_0"][0]["content"].startswith("TITLE: Help\n\nPOST: One. Two.\n\n")

    as_released = "TITLE: Help\n\nPOST: ['One.', 'Two.']"
    assert job.task.asked_in(row) == as_released
    earlier_row = EarlierRowReader(job).as_validated_in_0_1_0(file_row, row)
    assert earlier_row == {"id": None, **file_row, "prompt": as_released}
