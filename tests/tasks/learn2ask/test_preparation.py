import subprocess
import sys
from pathlib import Path

import pytest

from raylrl.data.items import Item
from raylrl.tasks.learn2ask.preparation import parse_items
from tests.support.judge import Answer
from tests.support.local import job_of, local_worker, said

ROLES = ["assistant", "user", "user", "assistant", "assistant", "user", "assistant", "user", "assistant"]
TEXTS = ["Hello", "Cough", "Since May", "I see", "Dry?", "Yes,\ndry", "Fever?", "No", "Tell the user: rest"]
MESSAGES = [{"role": role, "content": text} for role, text in zip(ROLES, TEXTS, strict=True)]
LOG = Item("log", {"session_id": 7, "diagn": "Cold", "messages": MESSAGES})


def row(number, end, decision, info):
    origin = {"cid": f"7_{number}", "session_id": 7, "diagn": "Cold"}
    return origin | {"messages": MESSAGES[:end], "decision_truth": decision, "info_truth": info}


async def test_without_an_llm_rows_hold_the_whole_history_and_the_later_answers():
    rows, counts = await local_worker(job_of()).prepare(LOG)
    assert rows == [row(1, 3, "continue", "Yes, dry, No"), row(2, 6, "continue", "No"), row(3, 8, "stop", "")]
    assert not counts


async def test_the_llm_reads_only_what_remains_and_an_empty_list_drops_the_row(judge):
    judge.script = lambda request: "['symptom nature: dry', 'symptom: cough']" if "Dry?" in str(request) else "[]"
    rows, counts = await local_worker(job_of(f"models.judge.url={judge.url}")).prepare(LOG)
    assert rows == [row(1, 3, "continue", "symptom nature: dry, symptom: cough"), row(3, 8, "stop", "")]
    assert counts == {"dropped with nothing to ask": 1} and len(judge.requests) == 2
    assert "Since May" not in str(judge.requests)
    published = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "max_tokens": 512}
    assert judge.requests[0].items() >= published.items()


@pytest.mark.parametrize(
    ("answer", "calls"), [("I cannot.", 6), (Answer("[]", finish_reason="length"), 6), (Answer(status=400), 2)]
)
async def test_a_failed_extraction_is_counted_apart_from_an_empty_one(judge, answer, calls):
    judge.script = lambda request: answer
    rows, counts = await local_worker(job_of(f"models.judge.url={judge.url}")).prepare(LOG)
    assert [prepared_row["cid"] for prepared_row in rows] == ["7_3"]
    assert counts["failed"] == 2
    assert len(judge.requests) == calls


@pytest.mark.parametrize(
    ("answer", "items"),
    [
        ('```json\n["Symptom: cough", "allergy: nuts", "symptom trigger: unknown"]\n```', ["Symptom: cough"]),
        ("<think>[hm]</think> []", []),
        ("[1, 2]", None),
        ("[__import__('os').getcwd()]", None),
        ("", None),
    ],
)
def test_only_lists_of_allowed_fields_are_taken(answer, items):
    assert parse_items(answer) == items


@pytest.mark.parametrize(
    ("fields", "is_raw"),
    [
        ({"session_id": "a", "messages": said("a")}, True),
        ({"messages": said("a", "b")}, True),
        ({"messages": "a"}, False),
        ({"session_id": 1, "messages": "a"}, False),
        ({"session_id": 1, "messages": said("a"), "info_truth": "x"}, False),
    ],
)
def test_raw_logs_are_told_from_rows(fields, is_raw):
    task = job_of().task
    assert task.is_raw(task.validate(fields)) == is_raw


def test_the_warm_up_says_nothing_of_when_to_stop():
    task = job_of().task
    shown = [
        task.demonstrations({"messages": said("a"), "decision_truth": decision}) for decision in ("continue", "stop")
    ]
    question, stop = (conversation[-1]["content"] for conversation in shown[0]["policy"])
    assert shown[0] == shown[1] and question.endswith("?") and stop == "<stop />"


@pytest.mark.parametrize(("mode", "has_rule"), [("Ra+Rs", True), ("Rs", True), ("Ra", False)])
def test_mode_ra_omits_the_stopping_rule(mode, has_rule):
    prompt = job_of(f"train_mode={mode}").task.first_prompts({"messages": said("a")})["policy"]
    assert ("<stop />" in prompt[0]["content"]) == has_rule


def test_the_shipped_rows_are_what_their_script_writes():
    script = Path(__file__).parents[3] / "scripts/make_consultations.py"
    assert subprocess.check_output([sys.executable, script]) == Path(job_of().settings.data.train).read_bytes()
