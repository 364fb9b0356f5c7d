"""The checks of a model's own tokenizer and chat template, each against the text that the template itself writes."""

from raylrl.commands.selftest.results import Outcome, outcome
from raylrl.conversation.types import Message, tool_call
from raylrl.models.chat import Chat

ANSWER = "The sum is five."
ASKED: list[Message] = [{"role": "user", "content": "What is 2 + 3?"}]
ANSWERED: list[Message] = [*ASKED, {"role": "assistant", "content": ANSWER}]
ARGUMENTS = {"count": 2, "text": 'a "b"'}
TYPES = {"count": {"type": "integer", "description": "How often."}, "text": {"type": "string", "description": "What."}}
PARAMETERS = {"type": "object", "properties": TYPES, "required": list(TYPES)}
TOOL = {"type": "function", "function": {"name": "repeat", "description": "Repeats a text.", "parameters": PARAMETERS}}


def end_of_turn(chat: Chat) -> Outcome:
    after = chat.decode(chat.encode_conversation(ANSWERED), markup=True).rpartition(ANSWER)[2].strip()
    if stop := next(
        (it for stop in chat.stop_ids if (it := chat.decode([stop], markup=True)) and after.startswith(it)), None
    ):
        return "passed", f"the template ends a reply with {stop}, at which sampling stops"
    return "failed", f"the template ends a reply with {after!r}, which is no stop token, so replies would run on"


def multi_turn(chat: Chat) -> Outcome:
    further: list[Message] = [{"role": "user", "content": "And 2 + 4?"}]
    _, reply = chat.encode_demonstration(ANSWERED)
    whole = chat.encode_prompt([*ANSWERED, *further])
    added = chat.encode_next_turn(ASKED, reply, further)
    if whole == chat.encode_prompt(ASKED) + reply + added:
        return "passed", "a further turn extends the tokens of the one before"
    if chat.decode(whole, markup=True).endswith(chat.decode(added, markup=True)):
        return "passed", "the template rewrites earlier turns, and a trajectory keeps the tokens that were sampled"
    return "failed", f"a further turn would be {chat.decode(added, markup=True)!r}, which the template does not write"


def tool_calls(chat: Chat) -> Outcome:
    call: Message = {"role": "assistant", "content": "", "tool_calls": [tool_call("repeat", ARGUMENTS, "call00001")]}
    _, written = chat.encode_demonstration([{"role": "tools", "content": "", "tools": [TOOL]}, *ASKED, call])
    read = chat.read_calls(written, [TOOL])
    found = f"{chat.decode(written, markup=True)!r} is read as {read.fault or read.calls}"
    return outcome(read.calls == [("repeat", ARGUMENTS)], found)


TEMPLATE_CHECKS = {"end of turn": end_of_turn, "multi-turn": multi_turn, "tool calls": tool_calls}
