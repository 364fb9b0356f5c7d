"""Finds the tokens at which sampling from a model stops: its configs' EOS tokens, and its end-of-turn token."""

from typing import Any

from raylrl.models.template import MARKER_CHARACTER, ChatTemplate


def find_stop_ids(template: ChatTemplate, tokenizer: Any, configured_ids: int | list[int] | None) -> list[int]:
    """Returns the ids of the stop tokens, each once. The token with which the template ends a reply is first, if any.

    `configured_ids` is the `eos_token_id` of the model's config.
    """
    candidates = [_end_of_turn_id(template, tokenizer), tokenizer.eos_token_id]
    if isinstance(configured_ids, list):
        candidates += configured_ids
    else:
        candidates.append(configured_ids)

    stop_ids = []
    for token_id in candidates:
        if token_id is not None and token_id not in stop_ids:
            stop_ids.append(token_id)
    return stop_ids


def _end_of_turn_id(template: ChatTemplate, tokenizer: Any) -> int | None:
    """Returns the special token with which the chat template ends a reply, or None if there is no such token.

    A base model that was fine-tuned with a chat template stops at this token, but its configs list only the EOS.
    """
    # No template writes the marker itself. It stands for the reply, so the text after it closes a reply.
    exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARKER_CHARACTER}]
    try:
        text = template.render(exchange, add_generation_prompt=False)
    except ValueError:  # The template refuses this conversation.
        return None
    if MARKER_CHARACTER not in text:
        return None
    closing_text = _text_after_marker(text).strip()
    closing_ids = tokenizer.encode(closing_text, add_special_tokens=False)

    added_tokens = tokenizer.added_tokens_decoder
    are_special = [token_id in added_tokens and added_tokens[token_id].special for token_id in closing_ids]
    if not closing_ids or not are_special[0]:
        return None
    # Some templates end a reply with several special tokens, such as one for the end of its text and then one for the
    # end of the turn. The reply is whole only after the last of them.
    if all(are_special) and _closes_every_reply(template, closing_text):
        return int(closing_ids[-1])
    return int(closing_ids[0])


def _closes_every_reply(template: ChatTemplate, closing_text: str) -> bool:
    """Returns whether the template also writes `closing_text` after a reply that is not the last message.

    Some templates add a token after the last reply only.
    """
    question = {"role": "user", "content": "a"}
    text = template.render([question, {"role": "assistant", "content": MARKER_CHARACTER}, question])
    return _text_after_marker(text).lstrip().startswith(closing_text)


def _text_after_marker(text: str) -> str:
    _, _, ending = text.rpartition(MARKER_CHARACTER)
    return ending
