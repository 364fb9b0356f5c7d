"""The chat template is the one authority on a turn's tokens. These are real templates, which TRL ships."""

import json
from importlib.resources import files

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from raylrl.commands.selftest.tiny import save, tiny_model, tiny_tokenizer
from raylrl.config.models import ModelSettings
from raylrl.conversation.types import tool_call
from raylrl.messages import as_messages
from raylrl.models.chat import Chat
from raylrl.models.merge import merged_model_folder
from tests.support.local import job_of, said
from tests.support.templates import KINDS, save_tokenizer

CHATML = ["<|im_start|>", "<|im_end|>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|return|>"]
SPECIAL = {
    "gptoss": HARMONY,
    **{family: ["<\uff5cend\u2581of\u2581sentence\uff5c>"] for family in ("deepseek_r1_distill", "deepseekv3")},
    "gemma": ["<start_of_turn>", "<end_of_turn>"],
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "gemma4": ["<|turn>", "<turn|>", "<|channel>", "<channel|>"],
    "llama3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "phi3": ["<|user|>", "<|assistant|>"],
}
HH = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: 2+3?\n\nAssistant:"
TYPES = {"a": {"type": "integer"}, "b": {"type": "string"}, "c": {"type": "array"}}
ADD = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": TYPES}},
}
PLAIN = {"content": "5"}
REASONED = {"content": "5", "reasoning_content": "why"}
INLINE = {"content": "<think>why</think>5"}


def chat_of(folder, family):
    """Its configs list only the end of text, as a tuned base model's do."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([*SPECIAL.get(family, CHATML), "<|endoftext|>"], special_tokens=True)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.chat_template = (files("trl") / f"chat_templates/{family}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return Chat("policy", ModelSettings(path=str(folder)))


@pytest.mark.parametrize(
    ("family", "reply", "taught"),
    [
        ("qwen2_5", PLAIN, "5<|im_end|>"),
        ("qwen2_5", INLINE, "<think>why</think>5<|im_end|>"),
        ("qwen3", REASONED, "<think>\nwhy\n</think>\n\n5<|im_end|>"),
        ("qwen3_5_think", REASONED, "why\n</think>\n\n5<|im_end|>"),
        ("qwen3_5_think", INLINE, "why\n</think>\n\n5<|im_end|>"),
        ("qwen3_5_think", PLAIN, "\n</think>\n\n5<|im_end|>"),
        ("qwen3_5_nothink", PLAIN, "5<|im_end|>"),
        ("gptoss", PLAIN, "<|channel|>final<|message|>5<|return|>"),
        (
            "gptoss",
            REASONED,
            "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>5<|return|>",
        ),
        ("gemma3", PLAIN, "5<end_of_turn>"),
        ("llama3", PLAIN, "5<|eot_id|>"),
        ("phi3", PLAIN, "5<|end|>"),
    ],
)
def test_a_demonstration_is_the_turn_as_the_template_writes_it_and_its_end_stops_sampling(
    tmp_path, family, reply, taught
):
    chat = chat_of(tmp_path, family)
    _, ids = chat.encode_demonstration(as_messages([*said("2+3?"), {"role": "assistant", **reply}]))
    assert chat.decode(ids, keep_special_tokens=True) == taught
    assert [token in chat.stop_ids for token in ids].index(True) == len(ids) - 1


@pytest.mark.parametrize("reply", [REASONED, INLINE])
def test_reasoning_that_the_cue_opens_is_closed_once_though_the_template_strips_it(tmp_path, reply):
    chat = chat_of(tmp_path, "deepseek_r1_distill")
    conversation = [*said("2+3?"), {"role": "assistant", **reply}]
    prompt, reply = chat.encode_demonstration(conversation)
    whole = chat.decode(prompt + reply)
    assert whole.endswith("<think>\nwhy\n</think>\n\n5") and whole.count("<think>") == 1


@pytest.mark.parametrize(
    ("family", "sampled", "text"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Maybe 41.<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>",
            "<think>Maybe 41.</think>42",
        ),
        ("gptoss", "<|channel|>analysis<|message|>Maybe 41", "<think>Maybe 41"),
        ("gptoss", "<|channel|>final<|message|>42<|return|>", "42"),
        ("gemma4", "<|channel>thought\nMaybe 41.<channel|>42<turn|>", "<think>Maybe 41.</think>42"),
    ],
)
def test_reasoning_in_a_channel_is_kept_apart_from_the_answer(tmp_path, family, sampled, text):
    chat = chat_of(tmp_path, family)
    assert chat.decode(chat.tokenizer.encode(sampled, add_special_tokens=False)) == text


def test_a_template_with_no_system_role_gets_that_text_in_the_users_turn(tmp_path):
    chat = chat_of(tmp_path, "gemma")
    assert chat.encode_prompt([{"role": "system", "content": "Judge."}, *said("a")]) == chat.encode_prompt(
        said("Judge.\n\na")
    )


def test_a_conversation_to_be_scored_has_transformers_own_tokens(tmp_path):
    chat = chat_of(tmp_path, "qwen2_5")
    assert chat.encode_conversation(said("a", "b")) == chat.tokenizer.apply_chat_template(said("a", "b"))["input_ids"]


def test_an_adapter_that_added_a_token_is_merged_as_peft_has_it_with_its_own_tokenizer(tmp_path):
    base = save(tiny_model(tie_word_embeddings=False), tmp_path / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(385)
    theirs = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    settings = ModelSettings(path=str(tmp_path / "adapter"))
    ids = torch.tensor([[3, 384, 7]])
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(merged_model_folder(settings))(ids).logits, theirs(ids).logits
    )
    chat = Chat("policy", settings)
    assert chat.encode_prompt(said("a"))[-1] == chat.stop_ids[0] == tokenizer.eos_token_id


def prompt_text(chat, row):
    task = job_of(task="prompts").task
    return chat.decode(
        chat.encode_prompt(as_messages(task.first_prompts(task.validate(row))["policy"])), keep_special_tokens=True
    )


def test_a_prompt_that_is_templated_already_is_not_templated_again(tmp_path):
    chat = chat_of(tmp_path, "qwen2_5")
    text = chat.tokenizer.apply_chat_template(said("2+3?"), tokenize=False, add_generation_prompt=True)
    assert prompt_text(chat, {"prompt": text}) == text
    assert chat.encode_prompt(said(text)).count(chat.stop_ids[0]) == 2  # Anyone else's text stays text.
    with pytest.raises(ValueError, match=r"another model.*template"):
        prompt_text(chat, {"prompt": "<start_of_turn>user\n2+3?"})


@pytest.mark.parametrize("row", [{"prompt": HH}, {"messages": HH + " The answer."}, {"prompt": HH.strip() + " 5"}])
def test_a_dialogue_in_one_text_becomes_its_turns_without_the_answer(tmp_path, row):
    chat = chat_of(tmp_path, "qwen2_5")
    assert prompt_text(chat, row) == prompt_text(chat, {"prompt": said("Hi.", "Hello.", "2+3?")})


def test_a_rows_tools_and_template_options_reach_the_template_from_any_format(tmp_path):
    chat, options = chat_of(tmp_path, "qwen3"), {"enable_thinking": False}
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    padded = [{"type": "function", "function": tools[0]["function"] | {"description": None}}]
    theirs = chat.tokenizer.apply_chat_template(said("a"), tools, tokenize=False, add_generation_prompt=True, **options)
    for given, kwargs in ((tools, options), (json.dumps(tools), json.dumps(options)), (padded, options | {"b": None})):
        assert prompt_text(chat, {"prompt": "a", "tools": given, "chat_template_kwargs": kwargs}) == theirs


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_r1_distill",
        "deepseekv3",
        "olmo3_think",
        "gptoss",
        "glm4moe",
        "glm4_7",
        "glm5_1",
        "lfm2_2_5",
        "mistral_medium_3_5",
    ],
)
def test_calls_are_read_back_as_each_familys_template_writes_them(tmp_path, family):
    chat = chat_of(tmp_path, family)
    arguments = {"a": 2, "b": "x y", "c": [1, True]}
    calls = [tool_call("add", arguments, f"call0000{number}") for number in range(1 if family == "gptoss" else 2)]
    asked = [{"role": "tools", "content": "", "tools": [ADD]}, *said("2+3?")]
    parsed = chat.read_calls(
        chat.encode_demonstration([*asked, {"role": "assistant", "content": "", "tool_calls": calls}])[1], [ADD]
    )
    assert (parsed.calls, parsed.content, parsed.parse_error) == ([("add", arguments)] * len(calls), "", None)


def test_a_call_as_gpt_oss_samples_it_is_read_with_its_reasoning(tmp_path):
    chat = chat_of(tmp_path, "gptoss")
    text = "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant"
    text += '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 2}<|call|>'
    parsed = chat.read_calls(chat.tokenizer.encode(text, add_special_tokens=False), [ADD])
    assert (parsed.calls, parsed.thinking, parsed.content) == ([("add", {"a": 2})], "Add.", "")


@pytest.mark.parametrize("call", ["[add(a=print(1))]", "[add(1)]", "[add(a={1})]", "[add(a=", "[add(**b)]"])
def test_a_call_in_python_that_is_no_plain_data_is_a_fault(tmp_path, call):
    parsed = chat_of(tmp_path, "lfm2_2_5").call_reader.read(f"<|tool_call_start|>{call}<|tool_call_end|>", "", [ADD])
    assert parsed.parse_error and not parsed.calls


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")])
def test_reasoning_between_special_tokens_is_kept_apart_from_the_answer(tmp_path, tags):
    chat = Chat("policy", ModelSettings(path=str(save_tokenizer(tmp_path, "qwen2_5", further=tags))))
    ids = chat.tokenizer.encode(f"{tags[0]}Maybe 41.{tags[1]}42<|im_end|>", add_special_tokens=False)
    assert chat.decode(ids) == "<think>Maybe 41.</think>42"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["cohere2", "inkling", "mistral", "llama3"])
def test_a_next_turn_goes_on_from_a_whole_reply_as_the_template_would(tmp_path, family, kind):
    chat = Chat("policy", ModelSettings(path=str(save_tokenizer(tmp_path, family, kind))))
    prompt, reply = chat.encode_demonstration(said("the port", "the tide"))
    added = chat.encode_next_turn(said("the port"), reply, said("high"))
    assert prompt + reply + added == chat.encode_prompt(said("the port", "the tide", "high"))
