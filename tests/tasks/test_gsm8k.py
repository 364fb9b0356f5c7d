import pytest

from raylrl import Reply
from raylrl.data.items import Item
from tests.support.local import job_of, local_worker, read_lines, real_data, write_lines
from tests.support.messages import lines_naming


async def rewards(answer, *texts, finish_reason="stop"):
    job = job_of(task="gsm8k")
    given = [Reply("policy", text, finish_reason) for text in texts]
    await local_worker(job).score(
        Item("row", job.task.validate({"question": "?", "answer": answer})), {"policy": given}
    )
    return [reply.reward for reply in given]


async def test_an_answer_counts_in_any_usual_form():
    right = (
        r"So \boxed{1200}.",
        r"$\boxed{\$1,200}$",
        "It costs $1,200.00.",
        "5 + 7\n#### 1200\nThat took 3 steps.",
        r"\boxed{\frac{2400}{2}}",
    )
    wrong = r"1200? No: \boxed{120}", "", "I do not know.", "#### 12", r"\boxed{9^{9^{9^9}}}"
    assert await rewards("600 * 2 = <<600*2=1200>>1200\n#### 1,200", *right, *wrong) == [1] * 5 + [0] * 5


async def test_a_markdown_heading_marks_no_answer():
    assert await rewards(18, "#### Final Answer\nThe answer is 18", "#### Step 18\nSo the answer is 5.") == [1, 0]


async def test_a_reply_that_was_cut_off_needs_a_marked_answer():
    assert await rewards(-3, "so far we have -3", r"\boxed{-3}, because", finish_reason="length") == [0, 1]


def test_a_row_without_a_number_is_refused(raylrl, tmp_path):
    rows = write_lines(tmp_path / "rows", [{"question": "a", "answer": "#### 1"}, {"question": "b", "answer": "many"}])
    result = raylrl("rows", "task=gsm8k", f"data.train={rows}")
    assert result.status == 2 and lines_naming(result.err, "line 2", "answer", "number")


@pytest.mark.parametrize("split", ["train", "test"])
async def test_each_real_solution_earns_its_own_reward_and_no_other(split):
    job = job_of(task="gsm8k")
    worker = local_worker(job)
    for row in read_lines(real_data(f"gsm8k/{split}.jsonl")):
        given = [Reply("policy", row["answer"].replace("#### ", marker), "stop") for marker in ("#### ", "#### 1")]
        await worker.score(Item("row", job.task.validate(row)), {"policy": given})
        assert [reply.reward for reply in given] == [1, 0], row
