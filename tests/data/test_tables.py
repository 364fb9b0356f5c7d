import csv
import gzip
import io
import json

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest

from raylrl import read_rows
from raylrl.data.columns import ReadOptions
from raylrl.data.readers import read_records
from raylrl.errors import UsageError
from tests.support.local import read_lines, said
from tests.support.messages import lines_naming

ROWS = [
    {"cid": "007", "session_id": 1, "messages": said('Déjà vu; "twice",\nat night'), "decision_truth": "continue"},
    {"cid": "8", "session_id": 2, "messages": said("it's", "b", "c"), "decision_truth": "stop"},
]
ROWS = [row | {"info_truth": text} for row, text in zip(ROWS, ["fièvre, café", ""], strict=True)]
HEADER = list(ROWS[0])


def cell_of(value):
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


CELLS = [list(map(cell_of, row.values())) for row in ROWS]


def delimited(*lines, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(lines)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        for line in lines:
            sheet.append(line)
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def typed_rows(file):
    return [record.value for record in read_records(file, ReadOptions(typed_cells=True))]


PLAIN, FRAME = delimited(HEADER, *CELLS), pd.DataFrame(ROWS)
SAVED = {
    "plain": PLAIN,
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "UTF-16 with tabs": delimited(HEADER, *CELLS, delimiter="\t").encode("utf-16"),
    "fenced": f"```csv\n{PLAIN}```",
    "fenced JSON": f"```json\n{json.dumps(ROWS, indent=1)}\n```\n",
    "commented JSONL": "# Saved today\n" + "\n".join(map(json.dumps, ROWS)),
    "line breaks as typed": PLAIN.replace("\\n", "\n"),
    "gzip": gzip.compress(PLAIN.encode()),
    "semicolons": delimited(HEADER, *CELLS, delimiter=";"),
    "a declared delimiter": "sep=;\r\n" + delimited(HEADER, *CELLS, delimiter=";"),
    "a title": delimited(["[Draft] messages, all"], ["Saved on", "Monday"], [], HEADER, *CELLS),
    "blank rows and cells": delimited([*HEADER, ""], [], [*CELLS[0], ""], [""] * 6, CELLS[1][:-1]),
    "joined files": delimited(HEADER, CELLS[0], HEADER, CELLS[1]),
    "typed headers": delimited([f" {name.replace('_', ' ').title()} " for name in HEADER], *CELLS),
    "pandas, with its index": FRAME.to_csv(),
    "datasets": FRAME.assign(messages=FRAME.messages.map(np.array)).to_csv(index=False),
    "pandas as JSON": FRAME.to_json(),
    "pandas, split": FRAME.to_json(orient="split"),
    "by column": json.dumps(FRAME.to_dict("list")),
    "NaN": json.dumps([ROWS[0], ROWS[1] | {"info_truth": float("nan")}]),
    "a note beside it": workbook(rows=[HEADER, [*CELLS[0], "check this"], CELLS[1]]),
    "rows under a name": json.dumps({"version": 1, "data": ROWS}),
    "ShareGPT": json.dumps(ROWS)
    .replace('"messages"', '"Conversations"')
    .replace("role", "From")
    .replace("content", "value"),
    "Excel": workbook(notes=[["Read me"]], rows=[["Consultations"], [], HEADER, *CELLS]),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="rows [1].dat"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_rows(raylrl, saved, way):
    result = raylrl("rows", "task=learn2ask", f"data.train={saved(SAVED[way])}")
    assert read_lines(result.out) == ROWS, result.err


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " -2", "", "0.5"], [1, -2, None, 0.5]),
        (["1", "007"], ["1", "007"]),
        (["1.5", "1.50"], ["1.5", "1.50"]),
        (["TRUE", "false"], [True, False]),
        (["['a' 'b']", '{"c": null}'], [["a", "b"], {"c": None}]),
        (["[1]", "[urgent]"], ["[1]", "[urgent]"]),
        (["NA", "None"], ["NA", "None"]),
    ],
)
def test_if_asked_a_column_has_a_type_only_if_all_its_cells_do(saved, cells, values):
    rows = typed_rows(saved(delimited(["Title"], ["key", "value"], *enumerate(cells))))
    assert [(type(row["value"]), row["value"]) for row in rows] == [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("name", "rows"), [("a.JSONL", [{"text": ["b", "c"]}]), ("a.json", [{"text": "b"}, {"text": "c"}])]
)
def test_the_name_tells_one_row_of_lists_from_a_table_by_column(saved, name, rows):
    assert list(read_rows(saved('{"text": ["b", "c"]}\n', name))) == rows


def test_if_asked_a_workbook_keeps_its_own_types(saved):
    rows = typed_rows(saved(workbook(rows=[["text", "mixed"], ["42", 2.0], ["7", "n/a"]])))
    assert json.dumps(rows) == '[{"text": "42", "mixed": 2}, {"text": "7", "mixed": "n/a"}]'


@pytest.mark.parametrize(
    ("content", "value"),
    [("id,value\n1,  b\n", "  b"), ('id, value\n1, "b, c"\n', "b, c"), ('id\tvalue\n1\t"b" or c\n', '"b" or c')],
)
def test_spaces_and_quotes_are_kept_where_they_are_the_cells_own(saved, content, value):
    assert read_rows(saved(content)) == [{"id": 1, "value": value}]


def test_a_cell_that_makes_its_column_text_is_named(saved, capsys):
    read_rows(saved("id,value\n1,[1]\n2,[2\n"))
    assert lines_naming(capsys.readouterr().err, '"value"', "as text", "line 3")


def test_sharegpts_system_prompt_comes_first(raylrl, saved):
    file = saved(json.dumps({"system": "Be brief.", "conversations": [{"from": "human", "value": "a"}]}))
    (row,) = read_lines(raylrl("rows", "task=prompts", f"data.train={file}").out)
    assert row["prompt"] == [{"role": "system", "content": "Be brief."}, *said("a")]


def test_a_data_set_that_was_saved_to_disk_is_read(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    assert read_rows(str(tmp_path)) == ROWS


def test_a_single_column_needs_no_quotes_around_its_commas(saved):
    assert read_rows(saved("Prompt\nWell, why?\nHow?\n"), columns=["prompt"]) == [
        {"prompt": "Well, why?"},
        {"prompt": "How?"},
    ]


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        ('id,messages\n1,"a\nb"\n2,c,d\n', ["line 4: ", "3 cells", "header has 2"]),
        ('id,messages\n1,a\n2,"b\n3,c\n', ["line 3: ", "quoted cell", "not end"]),
        ("messages,id,messages\na,1,b\n", ["line 1: ", "two columns", '"messages"']),
        ("Messages,MESSAGES\na,b\n", ["line 2: ", '"Messages"', '"MESSAGES"', "mean messages"]),
        (delimited(["messages"], [CELLS[0][2][:-9]]), ["conversation", "cut short"]),
        ("id,dialogue\n1,a\n", ["line 2: messages is missing", '["id", "dialogue"]', "data.columns"]),
        (workbook(train=[HEADER, *CELLS], test=[HEADER, *CELLS]), ["sheets", "train, test"]),
        (json.dumps({"train": ROWS, "test": ROWS}), ["several splits", "train and test"]),
        (b"PK\x03\x04 cut short", ["no workbook"]),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", ["not JSON", "JSONL", "CSV"]),
    ],
    ids=range(10),
)
def test_what_is_ambiguous_is_refused_with_its_place_and_cause(raylrl, saved, content, facts):
    result = raylrl("rows", "task=learn2ask", f"data.train={saved(content)}")
    assert result.status == 2 and lines_naming(result.err, "rows [1].dat", *facts)


def test_a_sheet_is_named_and_columns_are_mapped(raylrl, saved):
    header = ["Chat Log" if name == "messages" else name for name in HEADER]
    file = saved(workbook(train=[HEADER], test=[header, *CELLS]), "a.xlsx")
    words = "rows", "task=learn2ask", f"data.train={file}:test"
    assert read_lines(raylrl(*words, "data.columns.messages=chat log").out) == ROWS
    assert "Did you mean Chat Log?" in raylrl(*words, "data.columns.messages=Chat Lag").err


def test_an_empty_workbook_holds_no_rows_whichever_sheet_is_named(saved):
    file = saved(workbook(), "empty.xlsx")
    with pytest.raises(UsageError, match="holds no rows"):
        read_rows(f"{file}:train")


def test_a_task_that_declares_no_columns_still_has_the_files_own_names(saved):
    assert read_rows(saved("ID, Answer \n1,a\n")) == [{"id": 1, "ID": 1, "Answer": "a"}]


def test_folders_and_globs_are_read_in_order_and_splits_are_not_mixed(saved, tmp_path):
    for number, name in enumerate(["train-1.csv", "train-2/part.jsonl", ".cache/a.json", "~$train.csv"]):
        saved(f"id\n{number}\n", name)
    assert read_rows(str(tmp_path)) == [{"id": 0}, {"id": 1}]
    saved("id\n9\n", "test set.csv")
    with pytest.raises(UsageError, match=r"several splits.*train-1\.csv.*test set\.csv"):
        read_rows(str(tmp_path))
    assert read_rows(f"{tmp_path}/*.csv") == [{"id": 9}, {"id": 0}]


@pytest.mark.parametrize("cell", ["id", "messages"])
def test_a_row_that_holds_a_columns_name_is_not_taken_for_the_header(saved, cell):
    rows = read_rows(saved(f"text,lang\nhello,en\nhalo,{cell}\nhola,es\n"))
    assert [row["text"] for row in rows] == ["hello", "halo", "hola"]


@pytest.mark.parametrize("content", ["prompt,answer\na,42\nb,True\n", "prompt,answer\na,42\nb,1\n", "workbook"])
def test_an_answer_is_text_whatever_stands_in_the_rest_of_its_column(saved, content):
    file = saved(workbook(rows=[["prompt", "answer"], ["a", 42]]) if content == "workbook" else content)
    assert read_rows(file)[0] == {"prompt": "a", "answer": "42"}


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "fièvre"), ("gbk", "发烧"), ("shift_jis", "頭痛です"), ("cp1251", "кашель"), ("utf-16-le", "fièvre")],
)
def test_another_encoding_is_refused_by_naming_the_setting_that_reads_it(raylrl, saved, encoding, text):
    words = "rows", "task=prompts", f"data.train={saved(delimited(['prompt'], [text]).encode(encoding))}"
    refused = raylrl(*words)
    assert refused.status == 2 and "data.encoding" in refused.err
    assert read_lines(raylrl(*words, f"data.encoding={encoding}").out) == [{"prompt": text}]
    assert "no text encoding" in raylrl(*words, "data.encoding=hex").err


@pytest.mark.parametrize("totals", [["Total", "49"], ["Grand total:", "1,049.5"], ["", "SUM"]])
def test_a_spreadsheets_last_row_of_totals_is_no_prompt(raylrl, saved, totals):
    rows = [["prompt", "answer"], ["Total", "7"], ["Total of 40 and 2?", "42"]]
    for content in (delimited(*rows, totals), workbook(rows=[*rows, totals]), delimited(*rows)):
        result = raylrl("rows", "task=prompts", f"data.train={saved(content)}")
        assert [row["prompt"] for row in read_lines(result.out)] == ["Total", "Total of 40 and 2?"]
    kept = raylrl("rows", "task=prompts", f"data.train={saved(delimited(*rows[:2]))}", "data.skip_totals=false")
    assert read_lines(kept.out) == [{"prompt": "Total", "answer": "7"}]
