"""Any input gives a value or a clear error. The examples are seeded, so every run tries the same ones."""

import csv
import gzip
import io
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from raylrl import Rubric, as_messages, read_json
from raylrl.commands.task_arguments import TaskArguments
from raylrl.config.listing import list_settings
from raylrl.config.settings import Settings
from raylrl.data import json_rows
from raylrl.data.checks import check_well_formed
from raylrl.data.columns import ReadOptions
from raylrl.data.formats import read_file
from raylrl.errors import UsageError
from raylrl.tasks.votes import VoteFormat

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)
KEYS = [setting.key for setting in list_settings(Settings, {"models": {"policy": {}}}) if setting.key != "task"]
KEYS += ["models", *sorted({key.rpartition(".")[0] for key in KEYS} - {""})]


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=25).map("".join)


def read(content):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        return [check_well_formed(record) for record in read_file(Path(file.name), "rows", ReadOptions())]


@seeded
@given(
    st.sampled_from([b"", b"", b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"\xff\xfe", b"\xef\xbb\xbf"]),
    st.binary() | made_of(*'{}[]",;:\t\r\n\0 1', '{"id": ', "messages", "sep=", '"data": ').map(str.encode),
)
def test_any_bytes_give_records_or_an_error_that_names_the_file(start, rest):
    try:
        assert all(record.fault or isinstance(record.value, dict) for record in read(start + rest))
    except UsageError as error:
        assert "rows" in str(error)


@seeded
@given(
    st.lists(st.fixed_dictionaries({"id": st.integers(), "value": values}), min_size=1, max_size=4),
    st.sampled_from([None, 2]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.integers(1, 40),
)
def test_json_gives_back_its_rows_however_it_is_saved(rows, indent, encoding, ways, chunk):
    as_array, as_ascii, is_zipped = ways
    documents = [rows] if as_array else rows
    text = "\r\n".join(json.dumps(document, indent=indent, ensure_ascii=as_ascii) for document in documents)
    content = text.encode(encoding)
    if is_zipped:
        content = gzip.compress(content)
    with patch.object(json_rows, "CHUNK_CHARACTERS", chunk):
        assert [record.value for record in read(content)] == rows


@seeded
@given(st.lists(made_of(*'",;\t|\n{[ '), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_a_table_gives_back_its_texts(texts, delimiter):
    rows = [
        {"id": number, "messages": "a" + text.replace("\r", "").replace("\0", "")} for number, text in enumerate(texts)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", "messages"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert [record.value for record in read(text.getvalue().encode())] == rows


@seeded
@given(
    values
    | made_of("[{", "}]", "'role': ", '"content": ', "'user'", ", ", "\\")
    | st.lists(
        st.fixed_dictionaries(
            {"role": st.sampled_from(["user", "assistant", "tool", "tools"])},
            optional=dict.fromkeys(["content", "tool_calls", "tool_call_id"], values),
        )
    )
)
def test_any_conversation_gives_messages_or_a_value_error(conversation):
    with suppress(ValueError):
        assert all(isinstance(message["content"], str) and message["role"] for message in as_messages(conversation))


@settings(seeded, max_examples=150)
@given(
    st.sampled_from(KEYS) | made_of(".", "models", "data"),
    values.map(json.dumps) | made_of(*"[]{}:,'!&*-1", "${", "null"),
)
def test_any_override_gives_settings_or_a_usage_error(key, text):
    try:
        assert isinstance(TaskArguments.read(["task=gsm8k", f"{key}={text}"]).settings("cpu", "run"), Settings)
    except UsageError as error:
        assert str(error).strip()


@seeded
@given(
    made_of(
        *'{}[]":,\n', '"good"', "good", "<good>", "</good>", "<think>", "</think>", "```", "\\boxed{", "A", "2", "9e999"
    )
    | st.dictionaries(st.sampled_from(["good", "reasoning"]), values).map(json.dumps)
)
def test_any_answer_gives_a_verdict_in_range_or_its_fault(answer):
    read_json(answer)
    for form in ("json", "tags"):
        rubric = Rubric("Judge.", {"good": (0, 3)}, form=form)
        scores = rubric.read(answer)
        assert 0 <= scores.get("good", 0) <= 3 and bool(scores) != bool(rubric.fault(answer))
    assert VoteFormat().read(answer) in ((None,) if VoteFormat().fault(answer) else ("A", "B"))
