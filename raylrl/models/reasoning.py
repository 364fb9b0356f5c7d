"""A reply's reasoning and its answer: as data files hold them, and as a task reads them."""

import re

from raylrl.conversation.turns import THINKING
from raylrl.conversation.types import Message

THINK_TAGS = ("<think>", "</think>")
OPENS_THINKING = re.compile(r"<think>\s*\Z")
OTHER_TAGS = {
    "[THINK]": "<think>",  # Mistral's.
    "[/THINK]": "</think>",
    "<seed:think>": "<think>",
    "</seed:think>": "</think>",
    "<channel|>": "</think>",  # Gemma 4's, where the cue has opened the channel.
}
REASONING_TOKENS = ("<|channel|>", "<|channel>", *OTHER_TAGS, *THINK_TAGS)  # The first are gpt-oss's and Gemma 4's.
CHANNEL_OF_REASONING = re.compile(
    r"<\|channel\|>analysis<\|message\|>(?P<harmony>.*?)(?P<end><\|end\|>|\Z)"
    r"|<\|channel>thought\n?(?P<gemma>.*?)(?P<close><channel\|>|\Z)",
    re.DOTALL,
)
CHANNEL_HEADER = re.compile(r"(<\|start\|>assistant[^<]*)?<\|channel\|>[^<]*(<\|constrain\|>[^<]*)?<\|message\|>")


def with_reasoning_apart(message: Message, prompt: str = "") -> Message:
    """An assistant's message with the reasoning in its text moved to `reasoning_content`. Any other as it is.

    The text may lack the opening tag if the `prompt` ends in one.
    """
    if message["role"] != "assistant" or "reasoning_content" in message or "</think>" not in message["content"]:
        return message
    parts = THINKING.fullmatch(message["content"])
    if not parts and OPENS_THINKING.search(prompt):
        parts = THINKING.fullmatch("<think>" + message["content"])
    if not parts:
        return message
    return message | {"content": parts[2].lstrip("\n"), "reasoning_content": parts[1].strip("\n")}


def with_think_tags(text: str) -> str:
    """For a model that marks its reasoning with special tokens. To drop those would glue reasoning to the answer."""

    def tagged(match: re.Match[str]) -> str:
        closing = "</think>" if match["end"] or match["close"] else ""
        return f"<think>{match['harmony'] or match['gemma'] or ''}{closing}"

    text = CHANNEL_HEADER.sub("", CHANNEL_OF_REASONING.sub(tagged, text))
    for other, tag in OTHER_TAGS.items():
        text = text.replace(other, tag)
    return text
