"""The built-in tasks use the columns that a row has."""

import pytest

from raylrl import SkipRow
from raylrl.rows.row_keys import conversation_rank
from tests.support.local import job_of

ROWS = {
    "gsm8k": {"question": "Add.", "answer": "2"},
    "code": {"prompt": "Add.", "tests": ["assert add() == 2"]},
    "rlaif": {"prompt": "Add."},
}


@pytest.mark.parametrize("name", ROWS)
def test_a_system_column_opens_the_prompt_and_leaves_the_row_with_its_conversation(name):
    task = job_of(task=name).task
    plain = task.validate(ROWS[name])
    with_system = task.validate(ROWS[name] | {"system": "Be brief."})
    expected = [{"role": "system", "content": "Be brief."}, *task.first_prompts(plain)["policy"]]
    assert task.first_prompts(with_system)["policy"] == expected
    assert conversation_rank(task, with_system) == conversation_rank(task, plain)


def test_rlaif_reads_any_spelling_of_toxic_or_refuses_it():
    task = job_of(task="rlaif").task
    for label in (True, 1, "Yes"):
        with pytest.raises(SkipRow):
            task.validate({"prompt": "Hello.", "toxic": label})
    assert task.validate({"prompt": "Hello.", "toxic": 0}) == task.validate({"prompt": "Hello."})
    with pytest.raises(ValueError, match=r"toxic is 0\.7"):
        task.validate({"prompt": "Hello.", "toxic": 0.7})
