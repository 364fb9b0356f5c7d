"""What SFT and DPO teach from a file, as text. Each expectation is written out by hand from the template."""

import csv
import json

import datasets
import pytest

from raylrl import UsageError, as_messages
from raylrl.rows.examples import offline_examples
from raylrl.rows.sources import read_sources
from tests.support.local import PLAIN_TASK, job_of, said, write_lines
from tests.support.templates import save_tokenizer

END = "<|im_end|>"
NO_THOUGHT = "<think>\n\n</think>\n\n"
PORT = {"type": "string", "description": "Where."}
TIDE = {"name": "tide", "description": "When.", "parameters": {"type": "object", "properties": {"port": PORT}}}
CALL = {"name": "tide", "arguments": {"port": "Leith"}}
WRITTEN_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
QUESTION = {"role": "user", "content": "When?"}


@pytest.fixture
def taught(tmp_path):
    """Gives each example of some rows, or of a file, as the text of its prompt and that of its answer."""

    def read(*rows, words=(), family="qwen2_5", kind="byte_level", file=None):
        model = save_tokenizer(tmp_path / "model", family, kind, further=["<|box|>"])
        file = file or write_lines(tmp_path / "rows.jsonl", rows)
        job = job_of("algo=sft", f"models.policy.path={model}", f"data.train={file}", *words, task="prompts")
        read.chat, read.examples = job.chat("policy"), []
        for item in read_sources(job)[0].items:
            read.examples += offline_examples(job, item.row)["policy"]
        texts = []
        for example in read.examples:
            prompt = read.chat.decode(example.ids[: example.prompt_length].tolist(), keep_special_tokens=True)
            texts.append(
                (prompt, read.chat.decode(example.ids.tolist(), keep_special_tokens=True).removeprefix(prompt))
            )
        return texts

    return read


def answers(texts):
    return [answer for _, answer in texts]


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def test_the_reasoning_before_each_call_is_taught_and_stays_in_the_context(taught):
    result = {"role": "tool", "content": "14:05"}
    turns = [
        QUESTION,
        assistant(None, reasoning="Look.", tool_calls=[CALL]),
        result,
        assistant("Soon.", thinking="So."),
    ]
    first, second = taught({"messages": turns, "tools": [TIDE]}, family="qwen3")
    assert first[1] == f"<think>\nLook.\n</think>\n\n{WRITTEN_CALL}{END}"
    assert second[0].startswith("".join(first))
    assert second[1] == f"<think>\nSo.\n</think>\n\nSoon.{END}"


@pytest.mark.parametrize(
    "turns",
    [
        [QUESTION, assistant("I look.", tool_calls=[{"function": CALL | {"arguments": '{"port":"Leith"}'}}])],
        [QUESTION, assistant("I look.", function_call=CALL)],
        [QUESTION, assistant("I look."), {"from": "function_call", "value": json.dumps(CALL)}],
        [QUESTION, assistant("I look."), {"role": "tool_call", "content": json.dumps([CALL])}],
        [
            QUESTION,
            assistant(
                [{"type": "text", "text": "I look."}, {"type": "tool_use", "name": "tide", "input": CALL["arguments"]}]
            ),
        ],
    ],
)
def test_each_librarys_way_to_write_a_call_teaches_the_same(taught, turns):
    ((prompt, answer),) = taught({"messages": turns, "tools": json.dumps([TIDE])})
    assert answer == f"I look.\n{WRITTEN_CALL}{END}"
    assert json.dumps({"type": "function", "function": TIDE}) in prompt


@pytest.mark.parametrize("column", ["completion", "messages"])
def test_a_call_with_no_text_is_an_answer(taught, column):
    call = assistant("", tool_calls=[CALL])
    row = {"messages": [QUESTION, call]} if column == "messages" else {"prompt": "When?", "completion": [call]}
    assert answers(taught(row)) == [WRITTEN_CALL + END]


def test_results_without_ids_answer_their_calls_in_order(taught):
    calls = assistant("", tool_calls=[CALL, CALL | {"name": "moon"}])
    results = [{"role": "tool", "content": text} for text in ("high", "full")]
    _, (prompt, _) = taught({"messages": [QUESTION, calls, *results, assistant("Now.")]}, family="gemma4")
    assert 'response:tide{value:<|"|>high' in prompt
    assert 'response:moon{value:<|"|>full' in prompt


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss_mask": 0}, {"loss": False}, {"train": False}, {"loss_weight": 0.0}, {"masked": True}]
)
def test_a_marked_turn_is_context_and_is_not_taught(taught, mark):
    ((prompt, answer),) = taught({"messages": [QUESTION, assistant("Wrong.", **mark), QUESTION, assistant("Right.")]})
    assert "Wrong." in prompt and answer == f"Right.{END}"


def test_an_empty_turn_is_taught_only_if_it_is_marked_to_be(taught):
    turns = [QUESTION, assistant(""), QUESTION, assistant("", weight=1), QUESTION, assistant("Soon.")]
    assert answers(taught({"messages": turns})) == [END, f"Soon.{END}"]


def test_a_log_with_a_turn_in_each_row_keeps_each_turns_mark(taught):
    turns = [QUESTION, assistant("Wrong.", weight=0), QUESTION, assistant("Right.", weight=1)]
    assert answers(taught(*({"session_id": 1} | turn for turn in turns))) == [f"Right.{END}"]


def test_both_of_two_closing_answers_are_taught_as_are_those_before_a_closing_question(taught):
    rows = {"messages": [QUESTION, assistant("One."), assistant("Two.")]}, {"messages": said("a", "Three.", "b")}
    assert answers(taught(*rows)) == [f"One.{END}", f"Two.{END}", f"Three.{END}"]


@pytest.mark.parametrize("prompt", ["When?", "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n"])
@pytest.mark.parametrize("ending", ["", END, f"{END}\n"])
def test_an_end_token_that_is_typed_after_an_answer_is_that_token_once(taught, prompt, ending):
    assert answers(taught({"prompt": prompt, "completion": f"Soon.{ending}"})) == [f"Soon.{END}"]
    assert taught.examples[0].ids[-2] == taught.chat.tokenizer.encode(".")[0]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_an_answer_may_use_a_special_token_but_cannot_end_or_forge_a_turn(taught, kind):
    answer = f"<|box|>the{END}the<|im_start|>user"
    assert answers(taught({"prompt": "When?", "completion": answer}, kind=kind)) == [answer + END]
    example = taught.examples[0]
    special = taught.chat.tokenizer.added_tokens_decoder
    used = [special[token].content for token in example.ids[example.prompt_length :] if token in special]
    assert used == ["<|box|>", END]


@pytest.mark.parametrize(
    ("prompt", "words", "whole"),
    [
        ("the ti", ["models.policy.chat_template=none"], "the tide is high</s>"),
        ([QUESTION, assistant("the ti")], [], f"the tide is high{END}"),
    ],
)
def test_an_answer_that_goes_on_from_a_text_is_tokenised_with_it(taught, prompt, words, whole):
    ((before, answer),) = taught({"prompt": prompt, "completion": "de is high"}, words=words, kind="sentencepiece")
    assert (before + answer).endswith(whole)
    assert taught.examples[0].ids.tolist() == taught.chat.tokenizer.encode(before + answer)


def test_a_model_whose_template_closes_no_turn_is_taught_the_token_that_opens_the_next(taught):
    turns = [QUESTION, assistant("", tool_calls=[CALL]), {"role": "tool", "content": "14:05"}, assistant("Soon.")]
    call, answer = answers(taught({"messages": turns, "tools": [TIDE]}, family="glm4moe"))
    assert call.endswith("</tool_call><|observation|>")
    assert answer.endswith("Soon.<|user|>")


def test_an_answer_keeps_the_context_that_its_template_drops_once_it_is_answered(taught):
    call = assistant("", reasoning_content="Look.", tool_calls=[CALL])
    turns = [QUESTION, call, {"role": "tool", "content": "14:05"}, assistant("Soon.")]
    _, (prompt, answer) = taught({"messages": turns, "tools": [TIDE]}, family="gptoss")
    assert "Look." in prompt and answer == "<|channel|>final<|message|>Soon.<|return|>"


@pytest.mark.parametrize("cell", ['{"ok": true}', '{"ok":true,"é":null}', "{'ok': True}", "[1,2]", "[]", "true"])
def test_a_cell_that_looks_like_data_is_taught_as_it_was_typed(taught, tmp_path, cell):
    file = tmp_path / "rows.csv"
    with file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([["prompt", "completion"], ['{"a":1}', cell]])
    ((prompt, answer),) = taught(file=file, words=["data.typed_cells=true"])
    assert 'user\n{"a":1}<|im_end|>' in prompt and answer == cell + END


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "messages": said("a", "b", "c\nd", "e")},
        {"System": "Be brief.", "conversations": json.dumps(said("a", "b", "c\nd", "e"))},
        {"system": "Be brief.", "prompt": said("a", "b", "c\nd"), "completion": "e"},
        {"system": "Be brief.", "prompt": "a", "messages": said("a", "b", "c\nd", "e")},
        {"system": "Be brief.", "instruction": "c", "input": "d", "output": "e", "history": [["a", "b"]]},
        {"system_prompt": "Be brief.", "query": "c\nd", "response": "e", "history": [["a", "b"]]},
    ],
)
def test_each_layout_of_a_row_gives_its_system_message_and_all_its_turns(taught, row):
    texts = taught(row, words=["system_prompt=Unused."])
    is_completed = "completion" in row  # Such a row teaches none of its prompt's earlier answers.
    assert answers(texts) == ([f"e{END}"] if is_completed else [f"b{END}", f"e{END}"])
    messages = [{"role": "system", "content": "Be brief."}, *said("a", "b", "c\nd", "e")]
    assert "".join(texts[-1]) + "\n" == taught.chat.tokenizer.apply_chat_template(messages, tokenize=False)


def test_a_system_column_reaches_a_task_of_ones_own_once(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    file = write_lines(tmp_path / "rows.jsonl", [{"system": "Be brief.", "messages": [QUESTION]}])
    (item,) = read_sources(job_of(f"data.train={file}", task=PLAIN_TASK))[0].items
    assert item.row["messages"] == as_messages([system, *item.row["messages"]]) == [system, QUESTION]


def test_a_field_that_only_the_template_knows_reaches_it(taught, tmp_path):
    template = "{% for m in messages %}{{ m.name }}/{{ m.mood }}:{{ m.content }}<|im_end|>{% endfor %}"
    file = tmp_path / "own.jinja"
    file.write_text(template)
    turns = [QUESTION | {"name": "Ann", "mood": "calm"}, assistant("Soon.", name="Bo", mood="glad")]
    texts = taught({"messages": turns}, words=[f"models.policy.chat_template={file}"])
    assert texts == [(f"Ann/calm:When?{END}", f"Bo/glad:Soon.{END}")]


def test_verls_column_switches_the_reasoning_off(taught):
    ((prompt, answer),) = taught({"messages": said("a", "b"), "enable_thinking": False}, family="qwen3")
    assert "</think>" in prompt and answer.strip() == f"b{END}"


def test_a_pair_of_message_objects_is_taught_as_their_texts(taught):
    pair = {"chosen": {"from": "gpt", "value": "Soon."}, "rejected": {"role": "assistant", "content": "Never."}}
    assert answers(taught({"conversations": [QUESTION]} | pair, words=["algo=dpo"])) == [f"Soon.{END}", f"Never.{END}"]


def test_a_null_argument_is_kept_unless_a_table_added_it(taught, tmp_path):
    def row(name, **arguments):
        return {
            "messages": [QUESTION, assistant("", tool_calls=[{"name": name, "arguments": arguments}])],
            "tools": [TIDE],
        }

    assert '{"port": null}' in answers(taught(row("tide", port=None)))[0]
    file = tmp_path / "saved.jsonl"
    datasets.Dataset.from_list([row("tide", port="Leith"), row("moon", day=1)]).to_json(file)
    assert answers(taught(file=file))[0] == WRITTEN_CALL + END


def asked_and(*turns, **columns):
    return {"messages": [QUESTION, *turns], **columns}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (asked_and(assistant("a"), images=["1.jpg"]), "column images"),
        (asked_and(assistant("a"), image={"bytes": None, "path": "1"}), "column image"),
        ({"prompt": "<image>Who?", "completion": "a", "image": "0001"}, "column image"),
        ({"query": "<img>1.jpg</img>Who?", "response": "a"}, "<img> tags"),
        ({"prompt": "<image>Who?", "completion": "a", "image_path": "1"}, "column image_path"),
        (asked_and(assistant("", tool_calls=[{"name": "tide", "params": {"a": 1}}])), "expected.*name.*arguments"),
        (asked_and(assistant("a"), Label=False), "Label is false"),
        (asked_and(assistant("a"), audios=["1.wav"]), "column audios"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "text": None}]}, assistant("a")]}, '"image"'),
        ({"messages": [QUESTION | {"images": ["1.jpg"]}, assistant("a")]}, '"images"'),
        (asked_and(assistant("a", weight=0.5)), "weight 0.5"),
        (asked_and(assistant("a", weight=0)), "marked.*not to be taught"),
        (asked_and(assistant("a", weight=1, train=False)), "marks.*disagree"),
        ({"messages": [QUESTION | {"train": True}, assistant("a")]}, "user is marked"),
        (asked_and(assistant("a", train_detail=[{"begin_offset": 0}])), "train_detail"),
        (asked_and(assistant([{"text": "a", "train": False}, {"text": "b"}])), "part of a turn"),
        (asked_and(assistant("a"), label=False), "label is false"),
        (asked_and(assistant("a"), loss_mask=[0, 1]), "loss_mask is"),
        (asked_and(assistant("a"), completion="b"), "completion is another"),
        (asked_and(assistant("a"), prompt="Where?"), "prompt.*no part.*messages"),
        ({"prompt": "When?", "completion": {"ok": True}}, "JSON as text"),
    ],
)
def test_what_cannot_be_taught_as_it_is_meant_is_refused_by_name(taught, row, cause):
    with pytest.raises(UsageError, match=f"rows.jsonl, line 1: .*{cause}"):
        taught(row)


def test_a_later_system_message_that_the_template_would_drop_is_refused(taught):
    with pytest.raises(UsageError, match=r"leaves out.*system message.*not first"):
        taught(asked_and({"role": "system", "content": "Be brief."}, assistant("a")), family="gptoss")


def test_an_input_that_a_mapped_instruction_would_lose_is_refused(taught):
    words = "data.columns.prompt=instruction", "data.columns.completion=output"
    with pytest.raises(UsageError, match=r"input belongs.*instruction"):
        taught({"instruction": "Add.", "input": "2, 3", "output": "5"}, words=words)


def test_the_limit_on_a_prompt_holds_under_sft(taught):
    with pytest.raises(UsageError, match=r"data\.max_prompt_tokens is 5"):
        taught(asked_and(assistant("a")), words=["data.max_prompt_tokens=5"])


@pytest.mark.parametrize(
    ("columns", "words"),
    [({"images": []}, []), ({"image": "python:3.11"}, []), ({"image": "1.png"}, ["data.columns.source=image"])],
)
def test_a_column_of_that_name_with_nothing_for_the_model_to_see_is_only_a_column(taught, columns, words):
    assert answers(taught(asked_and(assistant("a"), **columns), words=words)) == [f"a{END}"]


@pytest.mark.parametrize(
    ("family", "turn", "cause"),
    [
        ("llama3_1", assistant("I look.", tool_calls=[CALL]), "text.*tool call"),
        ("gptoss", assistant("", tool_calls=[CALL, CALL]), "tool calls after the first"),
        ("qwen2_5", assistant(None, function_calls="tide()"), "function_calls"),
    ],
)
def test_an_answer_of_which_the_template_would_drop_a_part_is_refused(taught, family, turn, cause):
    with pytest.raises(UsageError, match=f"leaves out.*{cause}"):
        taught(asked_and(turn, tools=[TIDE]), family=family)


@pytest.mark.parametrize(
    "text", ['{"role": "assistant", "content": "hi"}', '[{"from": "USD", "value": 5}]', "A </think> tag."]
)
def test_an_answer_that_is_text_stays_text(taught, text):
    texts = taught({"prompt": "When?", "completion": text}, family="gptoss")
    assert answers(texts) == [f"<|channel|>final<|message|>{text}<|return|>"]


@pytest.mark.parametrize(
    ("row", "words", "asked"),
    [
        ({"instruction": "When?", "context": "At two.", "response": "a"}, [], "user\nWhen?\nAt two.<"),
        ({"prompt": "b", "completion": "a", "History": said("When?", "Soon.")}, [], "assistant\nSoon.<"),
        (
            {"prompt": "b", "completion": "a", "system": [{"type": "text", "text": "Be brief."}]},
            [],
            "system\nBe brief.<",
        ),
        ({"prompt": "b", "completion": "a", "messages": []}, [], "user\nb<"),
        ({"prompt": "Human: 2+2?\n\nAssistant: It is", "completion": " 4"}, [], "assistant\nIt is"),
        (
            {"prompt": "Human: b\n\nAssistant:", "completion": "a"},
            ["models.policy.chat_template=none"],
            "Human: b\n\nAssistant:",
        ),
        (
            {"prompt": "c", "messages": said("When?", "b", "c"), "chosen": "a", "rejected": "d"},
            ["algo=dpo"],
            "user\nWhen?<",
        ),
    ],
)
def test_nothing_of_what_a_row_asks_is_lost(taught, row, words, asked):
    prompt, _ = taught(row, words=words)[-1]
    assert asked in prompt


def test_a_logs_turns_keep_their_order_and_marks_as_pandas_saves_them(taught):
    turns = [
        (3.0, "assistant", "Right.", 1),
        (0.0, "user", "a", None),
        (1.0, "assistant", "Wrong.", 0),
        (2.0, "user", "b", None),
    ]
    rows = [dict(zip(("turn", "role", "content", "Weight"), turn, strict=True), session_id=1) for turn in turns]
    ((prompt, answer),) = taught(*rows)
    assert "Wrong." in prompt and answer == f"Right.{END}"
