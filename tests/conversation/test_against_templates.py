"""Random conversations, saved in each format, are taught with the ids that transformers' own rendering gives."""

import csv
import gzip
import json
import random
import re
from os.path import commonprefix

import datasets
import pandas
import pytest
from jinja2 import TemplateError

from raylrl.commands.python_values import to_json_settings
from raylrl.rows.examples import offline_examples
from raylrl.rows.sources import read_source
from tests.support.local import job_of
from tests.support.templates import KINDS, TEMPLATES, save_tokenizer

WORDS = ["the", "tide", "port", "высокая", "вода", "满潮", "مَدّ", "ज्वार", "🌊", "é", '"x"', "a,b", "{1}", "5\n6"]
MARKS = {"weight": (0, 1), "loss_mask": (0, 1), "loss": (False, True), "train": (False, True)}
CONVERSATIONS = 12
WRITE_ALL = ("qwen3", "qwen3_5_think", "qwen3_6", "glm4moe", "glm5_1", "gemma4_v5", "mistral_medium_3_5", "lfm2_2_5")
NEVER_AS_CUED = ("deepseek_r1_distill", "deepseekv3", "gemma4_v6", "olmo3_think")


def tool(name, required, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


# They share arguments, in another order and of another type.
TOOLS = [
    tool("tide", ["port", "day"], port="string", day="integer", metric="boolean"),
    tool("moon", ["year", "day", "port"], year="integer", day="number", port="string"),
]


def text(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(2, 5)))


def call(rng, number):
    if rng.random() < 0.5:
        name = "moon"
        arguments = {"year": 2020, "day": 1.5, "port": text(rng)}
    else:
        name = "tide"
        arguments = {"port": text(rng), "day": 3} | rng.choice([{}, {"metric": True}])
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def conversation(rng, *, has_tools, has_reasoning):
    """The row, and the places of the turns that are to be taught."""
    messages = [{"role": "system", "content": text(rng)}] if rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 2)):
        messages.append({"role": "user", "content": text(rng)})
        for _ in range(rng.randint(1, 2) if has_tools else 0):
            made = call(rng, len(messages))
            result = {
                "role": "tool",
                "content": text(rng),
                "tool_call_id": made["id"],
                "name": made["function"]["name"],
            }
            messages += [{"role": "assistant", "content": "", "tool_calls": [made]}, result]
        messages.append({"role": "assistant", "content": text(rng)})
    answers = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    taught = sorted(rng.sample(answers, rng.randint(1, len(answers))))
    mark, values = rng.choice(list(MARKS.items()))
    for place in answers:
        messages[place][mark] = values[place in taught]
        if has_reasoning:
            messages[place]["reasoning_content"] = f"why {place} {text(rng)}"
    return {"messages": messages, "tools": TOOLS if has_tools else None}, taught


RNG = random.Random(29)
CASES = [conversation(RNG, has_tools=number % 4 > 1, has_reasoning=number % 2) for number in range(CONVERSATIONS)]
ROWS = [row for row, _ in CASES]


def save_lines(file, opened=open):
    with opened(file, "wt", encoding="utf-8") as stream:
        stream.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def save_cells(file, delimiter):
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, delimiter=delimiter)
        writer.writerow(ROWS[0])
        writer.writerows([json.dumps(value) if value else "" for value in row.values()] for row in ROWS)


def as_arrow(**options):
    return datasets.Dataset.from_list(ROWS, **options)


FORMATS = {
    "jsonl": save_lines,
    "jsonl.gz": lambda file: save_lines(file, gzip.open),
    "json": lambda file: file.write_text(json.dumps(ROWS, indent=1)),
    "csv": lambda file: save_cells(file, ","),
    "tsv": lambda file: save_cells(file, "\t"),
    "pandas.csv": lambda file: pandas.DataFrame(ROWS).to_csv(file, index=False),
    "xlsx": lambda file: pandas.DataFrame(ROWS).to_excel(file, index=False),
    "parquet": lambda file: as_arrow().to_parquet(file),
    "mixed.parquet": lambda file: as_arrow(on_mixed_types="use_json").to_parquet(file),
    "arrow": lambda file: as_arrow().save_to_disk(file),
}


@pytest.fixture(scope="module")
def rows_by_format(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    sources = {"Dataset": to_json_settings(as_arrow(), "data.train")}
    for suffix, save in FORMATS.items():
        file = folder / f"rows.{suffix}"
        save(file)
        sources[suffix] = file
    sources["DataFrame"] = to_json_settings(pandas.read_parquet(sources["parquet"]), "data.train")
    found = {}
    for name, source in sources.items():
        job = job_of("algo=sft", f"data.train={source}", task="prompts")
        found[name] = [item.row for item in read_source(job, "data.train", length_check=None).items]
    return found


def rendered(tokenizer, row, end, *, cue):
    """By transformers alone. Each family reads a turn's reasoning under a name of its own."""
    messages = []
    for message in row["messages"][:end]:
        reasoning = message.get("reasoning_content")
        messages.append(message | ({"reasoning": reasoning, "thinking": reasoning} if reasoning else {}))
    if "type" in tokenizer.chat_template:
        last_content = row["messages"][end - 1]["content"]
        if last_content not in as_text(tokenizer, messages, row, cue):  # The template reads only typed parts.
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return as_text(tokenizer, messages, row, cue)


def as_text(tokenizer, messages, row, cue):
    try:
        return tokenizer.apply_chat_template(messages, row["tools"], tokenize=False, add_generation_prompt=cue)
    except (TemplateError, TypeError):
        return ""


def template_ids(chat, row, place):
    """The template's ids of the prompt and of the turn. None if it loses a part, or does not go on from its cue."""
    prompt = rendered(chat.tokenizer, row, place, cue=True)
    whole = rendered(chat.tokenizer, row, place + 1, cue=False)
    first, turn = row["messages"][0], row["messages"][place]
    wanted_before = [first["content"], *(["Does moon."] if row["tools"] else [])]
    wanted_after = [turn["content"], turn.get("reasoning_content", ""), *(["day"] if "tool_calls" in turn else [])]
    if not whole.startswith(prompt) or not all(part in prompt for part in wanted_before):
        return None
    if not all(part in whole[len(prompt) :] for part in wanted_after) or not writes_calls(chat, row):
        return None
    ids = chat.tokenizer.encode(whole, add_special_tokens=False)
    start = len(commonprefix([chat.tokenizer.encode(prompt, add_special_tokens=False), ids]))
    stops = [end for end in range(start, len(ids)) if ids[end] in chat.stop_ids]
    return ids[:start], ids[start : stops[0] + 1] if stops else ids[start:]


def writes_calls(chat, row):
    if not row["tools"]:
        return True
    place = next(place for place, message in enumerate(row["messages"]) if "tool_calls" in message)
    with_call = rendered(chat.tokenizer, row, place + 1, cue=False)
    return with_call.count("day") > rendered(chat.tokenizer, row, place, cue=True).count("day")


def compare(folder, family, kind, rows):
    """Returns how many turns had ids of the template's own to be compared with, and how many there were."""
    job = job_of(
        "algo=sft",
        f"models.policy.path={save_tokenizer(folder, family, kind)}",
        "models.policy.max_model_len=30000",
        task="prompts",
    )
    chat = job.chat("policy")
    compared = 0
    total = 0
    for read, (row, taught) in zip(rows, CASES, strict=True):
        try:
            examples = offline_examples(job, read)["policy"]
        except ValueError as error:
            assert re.search("switched off|leaves out.*tool_calls", str(error))
            assert None in [template_ids(chat, row, place) for place in taught]
            total += len(taught)
            continue
        for example, place in zip(examples, taught, strict=True):
            prompt = example.ids[: example.prompt_length].tolist()
            answer = example.ids[example.prompt_length :].tolist()
            said, turn = chat.decode(answer, keep_special_tokens=True), row["messages"][place]
            assert turn["content"] in said and turn.get("reasoning_content", "") in said
            assert [token in chat.stop_ids for token in answer].index(True) == len(answer) - 1
            total += 1
            expected = template_ids(chat, row, place)
            if expected:
                expected_prompt, expected_answer = expected
                is_closed = expected_answer[-1] in chat.stop_ids
                assert prompt == expected_prompt
                assert (answer if is_closed else answer[:-1]) == expected_answer
                compared += 1
    return compared, total


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("saved_as", [*FORMATS, "Dataset", "DataFrame"])
def test_each_format_is_taught_with_the_templates_template_ids(tmp_path, rows_by_format, saved_as, kind):
    compared, total = compare(tmp_path, "qwen3", kind, rows_by_format[saved_as])
    assert compared == total > 2 * CONVERSATIONS * 0.7


@pytest.mark.slow
@pytest.mark.parametrize("family", TEMPLATES)
def test_each_template_that_trl_ships_decides_every_token(tmp_path, rows_by_format, family):
    rng = random.Random(family)
    for kind in KINDS:
        saved_as = rng.choice(list(rows_by_format))
        compared, total = compare(tmp_path / kind, family, kind, rows_by_format[saved_as])
        # In other families, a turn may have a part that the template leaves out, or an opening that is not the cue.
        if family in WRITE_ALL:
            assert compared == total
        else:
            assert compared > 0 or family.startswith(NEVER_AS_CUED)
