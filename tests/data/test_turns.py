import pytest

from raylrl.errors import UsageError
from raylrl.rows.sources import read_source
from tests.support.local import job_of, said, write_lines

ROLES = "data.roles.doctor=assistant", "data.roles.patient=user"
LOG = (
    "Conversation ID,Turn,Speaker,Text,diagn\r\n"
    "7,2,Doctor,Since when?,\r\n"
    "8,1,Patient,A rash.,eczema\r\n"
    "7,1,patient ,I cough.,cold\r\n"
    "7,10,Patient,Monday.,\r\n"
    "8,2,Doctor,,\r\n"
    "8,3,Doctor,Where?,\r\n"
)


def rows_of(file, *words, task="learn2ask"):
    job = job_of(f"data.train={file}", *words, task=task)
    return [item.row for item in read_source(job, "data.train", length_check=None).items]


def test_a_log_with_one_turn_in_each_row_gives_its_conversations(tmp_path):
    file = tmp_path / "log.csv"
    file.write_text(LOG, "utf-8-sig")
    found = [(row["session_id"], row["diagn"], row["messages"]) for row in rows_of(file, *ROLES)]
    assert found == [
        ("7", "cold", said("I cough.", "Since when?", "Monday.")),
        ("8", "eczema", said("A rash.", "Where?")),
    ]


def test_a_speaker_with_no_role_and_a_turn_with_no_conversation_are_named(tmp_path):
    file = tmp_path / "log.csv"
    file.write_text(LOG)
    with pytest.raises(UsageError, match=r'role "Doctor".*data\.roles'):
        rows_of(file, ROLES[1])
    file.write_text(LOG.replace("Conversation ID", "Visit"))
    with pytest.raises(UsageError, match=r"line 2.*one turn.*no session_id"):
        rows_of(file, *ROLES)
    assert len(rows_of(file, *ROLES, "data.columns.session_id=Visit")) == 2


def test_roles_are_mapped_within_a_conversation(tmp_path):
    turns = [{"role": "Patient", "content": "I cough."}, {"role": "doctor", "content": "Since when?"}]
    (row,) = rows_of(write_lines(tmp_path / "rows", [{"messages": turns}]), *ROLES, task="examples/brevity.py")
    assert row["messages"] == said("I cough.", "Since when?")


def test_a_task_that_names_no_messages_gets_its_rows_as_they_are(tmp_path):
    rows = [{"session_id": 1, "role": "cook", "text": "Boil it."}] * 2
    assert rows_of(write_lines(tmp_path / "rows", rows), task="examples/brevity.py") == rows
