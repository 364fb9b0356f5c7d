"""Sources whose spelling decided how earlier releases split them."""

import pyarrow
from pyarrow import parquet

from tests.support.local import said, write_lines

REWARD = "reward=examples/rewards.py:brief"


def with_a_call(number):
    arguments = {"a": number} if number % 2 else {"b": "x"}
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    return [
        {"role": "user", "content": f"question {number}", "name": "Al"},
        {"role": "assistant", "content": "Hm.", "reasoning_content": "So.", "tool_calls": [call], "weight": 0},
        {"role": "tool", "content": "7"},
        *said("Well?", "Seven."),
    ]


def sharegpt(number):
    turns = [{"from": "human", "value": f"question {number}"}, {"from": "gpt", "value": "Yes."}]
    return {"conversations": turns, "system": "Be brief."}


def pair(number):
    return {"chosen": said(f"question {number}", "Yes."), "rejected": said(f"question {number}", "No.")}


CASES = {  # Each has its task, its words, and the row for a number.
    "text": ("prompts", [REWARD], lambda number: {"Prompt": f"question {number}"}),
    "calls.parquet": ("prompts", [REWARD], lambda number: {"messages": with_a_call(number), "system": "Be brief."}),
    "sharegpt": ("prompts", [REWARD], sharegpt),
    "pairs": ("prompts", [REWARD], pair),
    "both": (
        "prompts",
        [REWARD],
        lambda number: {"prompt": f"q{number}", "messages": said(f"q{number}", "a", "b", "c")},
    ),
    "own.parquet": ("examples/brevity.py", [], lambda number: {"messages": with_a_call(number)[:-1]}),
    "seeds": (
        "environment",
        ["environment=examples/guessing.py:Guessing"],
        lambda number: {"id": number, "seed": number},
    ),
    "sums": ("gsm8k", [], lambda number: {"question": f"question {number} ", "answer": "1", "session_id": number // 2}),
    "programs": ("code", [], lambda number: {"prompt": f"question {number}", "tests": ["assert f() == 1"]}),
    "consultations": ("learn2ask", [], lambda number: {"messages": said(f"cough {number}"), "system": "Be brief."}),
    "chats": ("rlaif", ["preference=Dry."], lambda number: {"conversation": with_a_call(number)}),
}


def written(folder, case):
    """Returns the task, and the words that name its 40 rows."""
    task, words, row_of = CASES[case]
    rows = [row_of(number) for number in range(40)]
    if case.endswith(".parquet"):
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / case)
    else:
        write_lines(folder / case, rows)
    return task, [*words, f"data.train={folder / case}", "data.eval_fraction=0.15"]
