"""A turn that was written rather than sampled, as the chat template writes it after its prompt."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

from raylrl.conversation.types import Message
from raylrl.models.reasoning import OPENS_THINKING, with_reasoning_apart
from raylrl.models.template import MARK, PROBE_CALL, PROBE_OFFER, ChatTemplate

SKIPS_THINKING = re.compile(r"(</think>|<channel\|>)\s*\Z")


class WrittenTurn(NamedTuple):
    prompt: str
    text: str
    end: str
    """The stop token after `text`. It is empty if the template writes none."""


def written_turn(template: ChatTemplate, conversation: list[Message], ends: Sequence[str]) -> WrittenTurn:
    """The last message, under the prompt that the model would get if it were asked for that message."""
    *history, given = conversation
    if template.reads_reasoning:
        history = [with_reasoning_apart(message) for message in history]
    prompt = template.render(history)
    turn = with_reasoning_apart(given, prompt)
    reasoning = turn.get("reasoning_content", "")
    whole = _in_context(template, history, turn, prompt)
    for part, lesser in _without_each_part(turn).items():
        if whole == _in_context(template, history, lesser, prompt):
            raise ValueError(f"the chat template of {template.name} leaves out {part}")

    if reasoning and whole == _in_context(template, history, _without(turn, "reasoning_content"), prompt):
        whole = _with_lost_reasoning(template, history, given, whole, prompt)
    elif not reasoning and not whole.startswith(prompt):
        if OPENS_THINKING.search(prompt):
            whole = prompt + _closing(prompt) + _after_opening(template, history, whole, prompt)
        elif SKIPS_THINKING.search(prompt):
            whole = prompt + _after_opening(template, history, whole, prompt)

    start = len(commonprefix([prompt, whole]))
    text, end = up_to_end(whole[start:], ends)
    said = turn["content"].strip()
    is_cut_short = said not in text and said in whole[start + len(text + end) :]
    if is_cut_short or any(stop in prompt[start:] for stop in ends):
        raise _no_place(template)
    return WrittenTurn(whole[:start], text, end)


def _with_lost_reasoning(
    template: ChatTemplate, history: list[Message], given: Message, whole: str, prompt: str
) -> str:
    """Many templates write only past turns, which they strip of their reasoning, and others know of none."""
    turn = with_reasoning_apart(given, prompt)
    reasoning = turn["reasoning_content"].strip()
    if OPENS_THINKING.search(prompt):
        return prompt + reasoning + _closing(prompt) + _after_opening(template, history, whole, prompt)
    if SKIPS_THINKING.search(prompt):
        raise ValueError(
            f"an answer has reasoning, which the chat template of {template.name} has switched off. "
            "Switch it on in chat_template_kwargs, or remove it from the rows"
        )
    if not whole.startswith(prompt):
        raise _no_place(template)
    if before_a_call := _reasoning_before_a_call(template):
        return prompt + before_a_call.replace(MARK * 2, reasoning) + whole.removeprefix(prompt)
    tagged = f"<think>\n{reasoning}\n</think>\n\n"
    in_text = given
    if "reasoning_content" in given:  # Otherwise its text has the tags already.
        in_text = _without(given, "reasoning_content") | {"content": tagged + given["content"]}
    with_tags = _in_context(template, history, in_text, prompt)
    return with_tags if reasoning in with_tags[len(prompt) :] else prompt + tagged + whole.removeprefix(prompt)


def _reasoning_before_a_call(template: ChatTemplate) -> str:
    """Gemma 4's template writes reasoning only there. Returns how, with a mark in the reasoning's place."""
    if not template.reads_reasoning:
        return ""
    asked = [PROBE_OFFER[0] | {"chat_template_kwargs": {"enable_thinking": True}}, *PROBE_OFFER[1:]]
    prompt = template.render(asked)
    plain = _in_context(template, asked, PROBE_CALL, prompt)
    reasoned = _in_context(template, asked, PROBE_CALL | {"reasoning_content": MARK * 2}, prompt)
    call = plain.removeprefix(prompt)
    if not (plain.startswith(prompt) and reasoned.startswith(prompt) and reasoned.endswith(call) and MARK in reasoned):
        return ""
    return reasoned.removeprefix(prompt).removesuffix(call)


def _without_each_part(turn: Message) -> dict[str, Message]:
    """The turn without each of the parts that some templates pass over, by the name of that part."""
    calls, lesser = turn.get("tool_calls", []), {}
    if calls and turn["content"].strip():
        lesser["the text of a turn that has a tool call"] = turn | {"content": ""}
    if len(calls) > 1:
        lesser["a turn's tool calls after the first"] = turn | {"tool_calls": calls[:1]}
    if turn.get("function_calls"):  # OLMo's template reads this field.
        lesser["a turn's function_calls"] = _without(turn, "function_calls")
    return lesser


def _without(turn: Message, field: str) -> Message:
    return {key: value for key, value in turn.items() if key != field}


def _closing(prompt: str) -> str:
    """A reply must close the reasoning that its cue opens."""
    return "\n</think>\n\n" if prompt.endswith("\n") else "</think>"


def _in_context(template: ChatTemplate, history: list[Message], turn: Message, prompt: str) -> str:
    """The text of `history` and `turn`. `prompt` is that of `history` with its cue.

    Some templates rewrite earlier turns once an answer follows. gpt-oss's drops the reasoning before its calls, and
    Mistral's drops the system message. The model did see those when it answered, so they are taken from `prompt`.
    """
    whole = template.render([*history, turn], cue=False)
    if whole.startswith(prompt):
        return whole
    marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + MARK}]
    _, is_in_prompt, cue = template.render(marked).partition(MARK)
    _, is_in_whole, rest = template.render([*marked, turn], cue=False).partition(MARK)
    if not (is_in_prompt and is_in_whole and prompt.endswith(cue)):
        raise _no_place(template)
    return prompt.removesuffix(cue) + rest


def _after_opening(template: ChatTemplate, history: list[Message], whole: str, prompt: str) -> str:
    """The last turn in `whole`, without what the template writes before every answer, such as an empty reasoning."""
    plain = _in_context(template, history, {"role": "assistant", "content": MARK * 2}, prompt)
    opening = plain.partition(MARK * 2)[0]
    return whole[len(commonprefix([opening, whole])) :]


def _no_place(template: ChatTemplate) -> ValueError:
    return ValueError(f"the chat template of {template.name} has no place for the whole of this answer")


def up_to_end(text: str, ends: Sequence[str]) -> tuple[str, str]:
    """What comes before the first stop token, and that token."""
    place, end = min(((text.index(end), end) for end in ends if end in text), default=(len(text), ""))
    return text[:place], end


def without_end(text: str, ends: Sequence[str]) -> tuple[str, str]:
    """An answer without a stop token that was typed at its end, and that token."""
    for end in ends:
        if text.rstrip().endswith(end):
            return text.rstrip().removesuffix(end), end
    return text, ""
