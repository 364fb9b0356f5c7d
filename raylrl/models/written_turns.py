"""Renders an assistant's turn that was written in advance, such as an SFT answer, as the model should have sampled it.

The prompt must be the very text that the model gets when it is asked for that turn. Rendering the whole conversation is
not enough, as many chat templates write a finished turn differently from one that is being generated: they drop its
reasoning, or rewrite the turns before it. This file finds such differences and repairs them, or raises ValueError.

Throughout, `history` is the messages before the turn, `prompt` is their text with the generation prompt, and
`full_text` is the text of both the history and the turn. A *probe* renders a short sample conversation, to see what a
template does: `PROBE_PROMPT` offers one tool and asks for a call, and `PROBE_CALL_TURN` makes that call.
"""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple
from weakref import WeakKeyDictionary

from raylrl.conversation.types import Message
from raylrl.models.reasoning import ENDS_WITH_OPEN_THINK_TAG, with_reasoning_in_own_field
from raylrl.models.template import MARKER_CHARACTER, PROBE_CALL_TURN, PROBE_PROMPT, ChatTemplate

# A template whose reasoning is switched off ends its prompt by closing an empty reasoning.
ENDS_WITH_CLOSED_REASONING = re.compile(r"(</think>|<channel\|>)\s*\Z")
# A marker is a character that no template writes, so it can be found again in a template's output. A single marker
# marks the end of the history, and this double marker stands for a part of the turn.
TURN_MARKER = MARKER_CHARACTER * 2

# This caches the results of `_probe_reasoning_before_call`.
_reasoning_format_by_template: WeakKeyDictionary[ChatTemplate, str] = WeakKeyDictionary()


class WrittenTurn(NamedTuple):
    """An assistant's turn as text, after the prompt that asks for it."""

    prompt: str
    text: str
    stop_token: str
    """The spelling of the stop token after `text`. It is empty if the template writes none."""


def render_and_split_last_turn(
    template: ChatTemplate, conversation: list[Message], stop_tokens: Sequence[str]
) -> WrittenTurn:
    """Returns the text of the conversation's last message, and the prompt that would ask the model for that message."""
    *history, original_turn = conversation
    if template.reads_reasoning:  # The template shows a message's field `reasoning_content`.
        history = [with_reasoning_in_own_field(message) for message in history]
    prompt = template.render(history)
    # This moves the text between think tags to `reasoning_content`. The opening tag may be at the end of `prompt`.
    turn = with_reasoning_in_own_field(original_turn, prompt)
    full_text = _render_with_history(template, history, turn, prompt)

    # If removing a part of the turn changes nothing in the text, the template has left that part out.
    for part_name, turn_without_part in _turns_without_each_part(turn).items():
        if full_text == _render_with_history(template, history, turn_without_part, prompt):
            raise ValueError(f"the chat template of {template.name} leaves out {part_name}")

    if turn.get("reasoning_content"):
        turn_without_reasoning = _without_field(turn, "reasoning_content")
        if full_text == _render_with_history(template, history, turn_without_reasoning, prompt):
            full_text = _restore_reasoning(template, history, original_turn, full_text, prompt)
    elif not full_text.startswith(prompt):
        # The generation prompt may open or close a reasoning that the finished turn lacks, or writes differently.
        if ENDS_WITH_OPEN_THINK_TAG.search(prompt):
            full_text = prompt + _closing_think_tag(prompt) + _answer_part(template, history, full_text, prompt)
        elif ENDS_WITH_CLOSED_REASONING.search(prompt):
            full_text = prompt + _answer_part(template, history, full_text, prompt)

    # If the two texts still differ near the prompt's end, the prompt that is returned stops where they diverge.
    turn_start = len(commonprefix([prompt, full_text]))
    text, stop_token = _split_at_first_stop(full_text[turn_start:], stop_tokens)
    text_after_stop = full_text[turn_start + len(text + stop_token) :]
    answer = turn["content"].strip()
    stops_before_answer = answer not in text and answer in text_after_stop
    # If a stop token is in the part of the prompt that `full_text` does not match, they diverge in an earlier turn.
    differs_in_earlier_turn = any(spelling in prompt[turn_start:] for spelling in stop_tokens)
    if stops_before_answer or differs_in_earlier_turn:
        raise _cannot_render_error(template)
    return WrittenTurn(full_text[:turn_start], text, stop_token)


def _restore_reasoning(
    template: ChatTemplate, history: list[Message], original_turn: Message, full_text: str, prompt: str
) -> str:
    """Returns `full_text` with the turn's reasoning, which the template has left out, put back in.

    Many templates drop the reasoning of every finished turn. Other templates have no field for reasoning at all.
    """
    reasoning = with_reasoning_in_own_field(original_turn, prompt)["reasoning_content"].strip()
    if ENDS_WITH_OPEN_THINK_TAG.search(prompt):
        return prompt + reasoning + _closing_think_tag(prompt) + _answer_part(template, history, full_text, prompt)
    if ENDS_WITH_CLOSED_REASONING.search(prompt):
        raise ValueError(
            f"an answer has reasoning, which the chat template of {template.name} has switched off. "
            "Switch it on in chat_template_kwargs, or remove it from the rows"
        )
    if not full_text.startswith(prompt):
        raise _cannot_render_error(template)

    text_after_prompt = full_text.removeprefix(prompt)
    if template not in _reasoning_format_by_template:
        _reasoning_format_by_template[template] = _probe_reasoning_before_call(template)
    reasoning_format = _reasoning_format_by_template[template]
    if reasoning_format:
        return prompt + reasoning_format.replace(TURN_MARKER, reasoning) + text_after_prompt

    # The template has no format for reasoning, so the reasoning goes between think tags, in the turn's own text.
    tagged_reasoning = f"<think>\n{reasoning}\n</think>\n\n"
    tagged_turn = original_turn
    if "reasoning_content" in original_turn:  # Otherwise the turn's text has the tags already.
        tagged_turn = _without_field(original_turn, "reasoning_content")
        tagged_turn["content"] = tagged_reasoning + original_turn["content"]
    tagged_full_text = _render_with_history(template, history, tagged_turn, prompt)
    if reasoning in tagged_full_text[len(prompt) :]:
        return tagged_full_text
    return prompt + tagged_reasoning + text_after_prompt


def _probe_reasoning_before_call(template: ChatTemplate) -> str:
    """Returns how the template writes reasoning before a tool call, with `TURN_MARKER` in the reasoning's place.

    Gemma 4's template writes reasoning only there. The result is empty if the template writes none there either.
    """
    if not template.reads_reasoning:
        return ""
    tools_message, question = PROBE_PROMPT
    history = [tools_message | {"chat_template_kwargs": {"enable_thinking": True}}, question]
    prompt = template.render(history)
    marked_turn = PROBE_CALL_TURN | {"reasoning_content": TURN_MARKER}
    text_without_reasoning = _render_with_history(template, history, PROBE_CALL_TURN, prompt)
    text_with_reasoning = _render_with_history(template, history, marked_turn, prompt)
    if not text_without_reasoning.startswith(prompt) or not text_with_reasoning.startswith(prompt):
        return ""
    call_text = text_without_reasoning.removeprefix(prompt)
    if not text_with_reasoning.endswith(call_text) or MARKER_CHARACTER not in text_with_reasoning:
        return ""
    return text_with_reasoning.removeprefix(prompt).removesuffix(call_text)


def _turns_without_each_part(turn: Message) -> dict[str, Message]:
    """Returns copies of the turn that each lack one part, by a description of the missing part.

    The parts are those that some templates ignore.
    """
    calls = turn.get("tool_calls", [])
    turns = {}
    if calls and turn["content"].strip():
        turns["the text of a turn that has a tool call"] = turn | {"content": ""}
    if len(calls) > 1:
        turns["a turn's tool calls after the first"] = turn | {"tool_calls": calls[:1]}
    if turn.get("function_calls"):  # OLMo's template reads this field.
        turns["a turn's function_calls"] = _without_field(turn, "function_calls")
    return turns


def _without_field(turn: Message, field: str) -> Message:
    return {key: value for key, value in turn.items() if key != field}


def _closing_think_tag(prompt: str) -> str:
    """Returns the tag that closes the prompt's open <think>, with line breaks if a line break follows <think>."""
    return "\n</think>\n\n" if prompt.endswith("\n") else "</think>"


def _render_with_history(template: ChatTemplate, history: list[Message], turn: Message, prompt: str) -> str:
    """Returns the text of `history` and `turn`, in which the history reads as it does in `prompt`.

    Some templates rewrite earlier turns once an answer follows. gpt-oss's template drops the reasoning before its
    calls, and Mistral's drops the system message. The model did see that text when it answered, so the history's text
    is taken from `prompt`.
    """
    full_text = template.render([*history, turn], add_generation_prompt=False)
    if full_text.startswith(prompt):
        return full_text

    # A marker at the end of the history's last message shows where the two texts can be spliced.
    *earlier_messages, last_message = history
    marked_history = [*earlier_messages, last_message | {"content": last_message["content"] + MARKER_CHARACTER}]
    marked_prompt = template.render(marked_history)
    marked_full_text = template.render([*marked_history, turn], add_generation_prompt=False)
    _, marker_in_prompt, prompt_ending = marked_prompt.partition(MARKER_CHARACTER)
    _, marker_in_full_text, full_text_ending = marked_full_text.partition(MARKER_CHARACTER)
    if not (marker_in_prompt and marker_in_full_text and prompt.endswith(prompt_ending)):
        raise _cannot_render_error(template)
    return prompt.removesuffix(prompt_ending) + full_text_ending


def _answer_part(template: ChatTemplate, history: list[Message], full_text: str, prompt: str) -> str:
    """Returns the last turn in `full_text`, without what precedes every answer, such as an empty reasoning."""
    marked_turn = {"role": "assistant", "content": TURN_MARKER}
    marked_full_text = _render_with_history(template, history, marked_turn, prompt)
    text_before_answer, _, _ = marked_full_text.partition(TURN_MARKER)
    answer_start = len(commonprefix([text_before_answer, full_text]))
    return full_text[answer_start:]


def _cannot_render_error(template: ChatTemplate) -> ValueError:
    return ValueError(f"the chat template of {template.name} has no place for the whole of this answer")


def _split_at_first_stop(text: str, stop_tokens: Sequence[str]) -> tuple[str, str]:
    """Returns the text before the first stop token, and that token. Without one, returns the whole text and ""."""
    occurrences = [(text.index(stop_token), stop_token) for stop_token in stop_tokens if stop_token in text]
    if not occurrences:
        return text, ""
    index, first_stop_token = min(occurrences)
    return text[:index], first_stop_token


def split_off_final_stop(text: str, stop_tokens: Sequence[str]) -> tuple[str, str]:
    """Splits off a stop token that an answer's author typed at its end. Returns the text, and the token or ""."""
    stripped_text = text.rstrip()
    for stop_token in stop_tokens:
        if stripped_text.endswith(stop_token):
            return stripped_text.removesuffix(stop_token), stop_token
    return text, ""
