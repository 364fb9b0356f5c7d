"""Tells whether a prompt ends inside the reasoning, so that its reply begins without an opening <think> tag.

Many chat templates write that tag themselves, as the end of the generation prompt.
"""

from raylrl.models.chat import Chat
from raylrl.models.reasoning import ENDS_WITH_OPEN_THINK_TAG, with_think_tags

MAX_TAG_TOKENS = 32  # This is enough for the tag that opens the reasoning, even at one token to a byte.


def opens_reasoning(chat: Chat, prompt_ids: list[int], prefill: str = "") -> bool:
    """Returns whether the reply to this prompt begins inside the reasoning.

    `prefill` is the text with which the reply is made to begin. `prompt_ids` end with it, and it counts as reply.
    """
    tokens_to_decode = MAX_TAG_TOKENS + len(prefill.encode())
    ending = chat.decode(prompt_ids[-tokens_to_decode:], markup=True)
    ending_before_prefill = ending.rstrip().removesuffix(prefill.strip())
    return bool(ENDS_WITH_OPEN_THINK_TAG.search(with_think_tags(ending_before_prefill)))
