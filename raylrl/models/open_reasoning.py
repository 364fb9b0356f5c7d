"""Tells whether a prompt ends with an open <think> tag, so that the reply starts in the middle of the reasoning.

Many chat templates write that tag themselves, at the end of the generation prompt. The model's reply then has a closing
</think> and no opening tag.
"""

from raylrl.models.chat import Chat
from raylrl.models.reasoning import ENDS_WITH_OPEN_THINK_TAG, with_think_tags

MAX_TAG_TOKENS = 32  # Any family's opening tag fits in this many tokens, even if each byte is a token.


def opens_reasoning(chat: Chat, prompt_ids: list[int], prefill: str = "") -> bool:
    """Returns whether the prompt has opened the reasoning, so that the reply has no <think> tag of its own.

    `chat` holds the model's tokenizer. `prefill` is any text that the caller has written as the start of the reply.
    `prompt_ids` end with the prefill's tokens, but the prefill counts as part of the reply, so a tag inside the
    prefill is ignored.
    """
    most_prefill_tokens = len(prefill.encode())  # A text has no more tokens than bytes.
    tokens_to_decode = MAX_TAG_TOKENS + most_prefill_tokens
    ending = chat.decode(prompt_ids[-tokens_to_decode:], keep_special_tokens=True)
    ending_before_prefill = ending.rstrip().removesuffix(prefill.strip())
    # Some families have other tags, such as Mistral's [THINK], which are turned into <think> first.
    ending_with_standard_tags = with_think_tags(ending_before_prefill)
    return bool(ENDS_WITH_OPEN_THINK_TAG.search(ending_with_standard_tags))
