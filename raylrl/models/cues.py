"""What a prompt leaves open for its reply. Many chat templates end their cue inside the reasoning."""

from raylrl.models.chat import Chat
from raylrl.models.reasoning import OPENS_THINKING, with_think_tags

CUE_TOKENS = 32  # Enough for the tag that opens the reasoning, even at one token to a byte.


def opens_reasoning(chat: Chat, prompt_ids: list[int], prefill: str = "") -> bool:
    """Whether the reply to this prompt, with its `prefill`, begins inside the reasoning."""
    last_ids = prompt_ids[-(CUE_TOKENS + len(prefill.encode())) :]
    ending = chat.decode(last_ids, markup=True)
    cue = ending.rstrip().removesuffix(prefill.strip())
    return bool(OPENS_THINKING.search(with_think_tags(cue)))
