"""The helpers for lists of messages."""

from raylrl import unfolded


def test_an_unfolded_dialogue_keeps_its_options_for_the_chat_template():
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    dialogue = {"role": "user", "content": "Human: Hi.\n\nAssistant: Hello.\n\nHuman: 2+3?\n\nAssistant:"}
    assert unfolded([dialogue | options]) == [
        {"role": "user", "content": "Hi."} | options,
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "2+3?"},
    ]
