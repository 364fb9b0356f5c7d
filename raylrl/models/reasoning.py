"""Separates a reply's reasoning from its answer, and gives every model family's reasoning the same tags.

Data files and tasks mark reasoning as <think>...</think>. Chat templates take it in a message's `reasoning_content`.
Some families write other tags, or put their reasoning in a "channel" that special tokens open and close.
"""

import re

from raylrl.conversation.turns import REASONING_THEN_ANSWER
from raylrl.conversation.types import Message

THINK_TAGS = ("<think>", "</think>")
ENDS_WITH_OPEN_THINK_TAG = re.compile(r"<think>\s*\Z")
THINK_TAG_BY_OTHER_TAG = {
    "[THINK]": "<think>",  # Mistral writes these two.
    "[/THINK]": "</think>",
    "<seed:think>": "<think>",
    "</seed:think>": "</think>",
    "<channel|>": "</think>",  # Gemma 4 writes only this, if the prompt has opened the channel.
}
# Any of these tokens shows that a reply has reasoning. The first opens a channel in gpt-oss, and the second in Gemma 4.
ALL_FAMILIES_REASONING_TOKENS = ("<|channel|>", "<|channel>", *THINK_TAG_BY_OTHER_TAG, *THINK_TAGS)
# A whole channel of reasoning, in gpt-oss's format or in Gemma 4's. A reply that was cut off lacks the channel's end.
REASONING_CHANNEL = re.compile(
    r"<\|channel\|>analysis<\|message\|>(?P<gpt_oss_reasoning>.*?)(?P<gpt_oss_end><\|end\|>|\Z)"
    r"|<\|channel>thought\n?(?P<gemma_reasoning>.*?)(?P<gemma_end><channel\|>|\Z)",
    re.DOTALL,
)
# What gpt-oss writes before the text of any other channel, such as <|start|>assistant<|channel|>final<|message|>.
CHANNEL_HEADER = re.compile(r"(<\|start\|>assistant[^<]*)?<\|channel\|>[^<]*(<\|constrain\|>[^<]*)?<\|message\|>")


def with_reasoning_in_own_field(message: Message, prompt: str = "") -> Message:
    """Returns an assistant's message with any reasoning moved from its text to `reasoning_content`.

    Any other message is returned unchanged. The text may lack the opening tag if `prompt` ends with that tag.
    """
    if message["role"] != "assistant" or "reasoning_content" in message or "</think>" not in message["content"]:
        return message
    parts = REASONING_THEN_ANSWER.fullmatch(message["content"])  # This matches "<think>reasoning</think>answer".
    if not parts and ENDS_WITH_OPEN_THINK_TAG.search(prompt):
        parts = REASONING_THEN_ANSWER.fullmatch("<think>" + message["content"])
    if not parts:
        return message
    return message | {"content": parts["answer"].lstrip("\n"), "reasoning_content": parts["reasoning"].strip("\n")}


def with_think_tags(text: str) -> str:
    """Returns `text` with a family's own marks of reasoning replaced by <think> and </think>.

    For example, "[THINK]a[/THINK]b" becomes "<think>a</think>b". Those marks are special tokens, and dropping them with
    the other special tokens would glue the reasoning to the answer.
    """
    text = REASONING_CHANNEL.sub(_channel_as_think_tags, text)
    text = CHANNEL_HEADER.sub("", text)
    for other_tag, think_tag in THINK_TAG_BY_OTHER_TAG.items():
        text = text.replace(other_tag, think_tag)
    return text


def _channel_as_think_tags(channel: re.Match[str]) -> str:
    reasoning = channel["gpt_oss_reasoning"] or channel["gemma_reasoning"] or ""
    if channel["gpt_oss_end"] or channel["gemma_end"]:
        return f"<think>{reasoning}</think>"
    return f"<think>{reasoning}"
