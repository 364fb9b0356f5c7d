"""The self-test's checks of a model's tokenizer and chat template, each against what the template itself writes.

Each check returns a status, and a sentence on what it found. A `Chat` holds a model's tokenizer and chat template.
"""

from raylrl.commands.selftest.results import Outcome, pass_or_fail
from raylrl.conversation.types import Message, tool_call
from raylrl.models.chat import Chat

ANSWER = "The sum is five."
QUESTION: list[Message] = [{"role": "user", "content": "What is 2 + 3?"}]
QUESTION_AND_ANSWER: list[Message] = [*QUESTION, {"role": "assistant", "content": ANSWER}]

TOOL_NAME = "repeat"
TOOL_ARGUMENTS = {"count": 2, "text": 'a "b"'}
TOOL_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How often."},
        "text": {"type": "string", "description": "What."},
    },
    "required": ["count", "text"],
}
TOOL = {
    "type": "function",
    "function": {"name": TOOL_NAME, "description": "Repeats a text.", "parameters": TOOL_PARAMETERS},
}


def check_end_of_turn(chat: Chat) -> Outcome:
    """Checks that the template ends a reply with a token at which sampling stops."""
    text = chat.decode(chat.encode_conversation(QUESTION_AND_ANSWER), keep_special_tokens=True)
    _, _, ending = text.rpartition(ANSWER)
    ending = ending.strip()
    for stop_id in chat.stop_ids:
        stop_token = chat.decode([stop_id], keep_special_tokens=True)
        if stop_token and ending.startswith(stop_token):
            return "passed", f"the template ends a reply with {stop_token}, at which sampling stops"
    return "failed", f"the template ends a reply with {ending!r}, which is no stop token, so replies would run on"


def check_multi_turn(chat: Chat) -> Outcome:
    """Checks that raylrl adds the same tokens after a reply as the template does, when the conversation goes on."""
    next_question: list[Message] = [{"role": "user", "content": "And 2 + 4?"}]
    # A demonstration is an SFT example. `reply_ids` are its last message's tokens, up to and including the stop token.
    _prompt_ids, reply_ids = chat.encode_demonstration(QUESTION_AND_ANSWER)
    template_ids = chat.encode_prompt([*QUESTION_AND_ANSWER, *next_question])
    # These are only the tokens after the reply: the rest of its turn's ending, the question, and a generation prompt.
    appended_ids = chat.encode_next_turn(QUESTION, reply_ids, next_question)
    if template_ids == chat.encode_prompt(QUESTION) + reply_ids + appended_ids:
        return "passed", "a further turn extends the tokens of the one before"
    # Some templates change earlier turns, as by dropping their reasoning. Then only the ending can be compared.
    appended_text = chat.decode(appended_ids, keep_special_tokens=True)
    if chat.decode(template_ids, keep_special_tokens=True).endswith(appended_text):
        return "passed", "the template rewrites earlier turns, and a trajectory keeps the tokens that were sampled"
    return "failed", f"a further turn would be {appended_text!r}, which the template does not write"


def check_tool_calls(chat: Chat) -> Outcome:
    """Checks that a tool call, as the template writes it, is read back with the same name and arguments."""
    # raylrl carries the tools' definitions in a first message with the role "tools".
    tools_message: Message = {"role": "tools", "content": "", "tools": [TOOL]}
    call = tool_call(TOOL_NAME, TOOL_ARGUMENTS, call_id="call00001")
    call_message: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    _prompt_ids, call_ids = chat.encode_demonstration([tools_message, *QUESTION, call_message])
    parsed = chat.read_calls(call_ids, [TOOL])
    detail = f"{chat.decode(call_ids, keep_special_tokens=True)!r} is read as {parsed.parse_error or parsed.calls}"
    return pass_or_fail(parsed.calls == [(TOOL_NAME, TOOL_ARGUMENTS)], detail)


TEMPLATE_CHECKS = {"end of turn": check_end_of_turn, "multi-turn": check_multi_turn, "tool calls": check_tool_calls}
