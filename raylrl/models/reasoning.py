"""A reply's reasoning and its answer: as a chat template writes them, and as a task reads them."""

import re
from collections.abc import Sequence

from raylrl.messages import Message
from raylrl.models.tool_calls import OPENS_THINKING, Render, up_to_end

THINKING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
CHANNEL_TOKENS = ("<|channel|>", "<|channel>")  # gpt-oss's and Gemma 4's.
CHANNEL_OF_REASONING = re.compile(
    r"<\|channel\|>analysis<\|message\|>(?P<harmony>.*?)(?P<end><\|end\|>|\Z)"
    r"|<\|channel>thought\n?(?P<gemma>.*?)(?P<close><channel\|>|\Z)",
    re.DOTALL,
)
CHANNEL_HEADER = re.compile(r"(<\|start\|>assistant[^<]*)?<\|channel\|>[^<]*(<\|constrain\|>[^<]*)?<\|message\|>")


def written_answer(conversation: list[Message], render: Render, ends: Sequence[str]) -> tuple[str, str]:
    """What follows the cue when the last message is the reply, and the stop token after it."""
    *history, last = conversation
    parts = THINKING.fullmatch(last["content"])
    reasoning, answer = (parts[1], parts[2].lstrip()) if parts else (last.get("reasoning_content", ""), last["content"])
    reasoning = reasoning.strip()
    turn = {"role": "assistant", "content": answer}
    turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning) if reasoning else {}
    cued, whole = render(history, True), render([*history, turn], False)
    if whole.startswith(cued) and reasoning in whole[len(cued) :]:
        return up_to_end(whole[len(cued) :], ends)
    # The template writes only earlier turns, which it strips of their reasoning.
    if OPENS_THINKING.search(cued):
        return f"{reasoning}\n</think>\n\n{answer}", ""
    if reasoning and not parts and not cued.rstrip().endswith("</think>"):
        return f"<think>\n{reasoning}\n</think>\n\n{answer}", ""
    return last["content"], ""


def with_think_tags(text: str) -> str:
    """For a model whose channels are special tokens. Decoding drops those, which would glue reasoning to the answer."""

    def tagged(match: re.Match[str]) -> str:
        return f"<think>{match['harmony'] or match['gemma'] or ''}{'</think>' * bool(match['end'] or match['close'])}"

    return CHANNEL_HEADER.sub("", CHANNEL_OF_REASONING.sub(tagged, text))
