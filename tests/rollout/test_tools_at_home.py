"""A tool gets its arguments, its thread and its say as it would in the user's own program."""

import asyncio
import json
import signal
import sqlite3
import threading
from dataclasses import dataclass
from datetime import date
from enum import IntEnum
from typing import Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from raylrl import SandboxFailure, UsageError, with_tools
from raylrl.conversation.types import tool_call
from raylrl.data.items import Item
from raylrl.rollout.context import EpisodeContext
from raylrl.tasks.tools import Toolbox
from tests.models.test_tool_calls import chat_of
from tests.rollout.test_endpoint import ADD, served
from tests.rollout.test_tool_loop import call
from tests.support.local import job_of, said
from tests.support.messages import naming
from tests.support.models import CALL
from tests.support.turns import dictated


@dataclass
class Place:
    town: str


class Trip(BaseModel):
    model_config = ConfigDict(strict=True)

    stops: tuple[Place, ...]
    day: date
    then: "Trip | None" = None


class Seats(IntEnum):
    TWO = 2


@pytest.mark.parametrize("family", ["qwen3_5_nothink", "glm4moe", "qwen3"])
async def test_arguments_of_any_type_arrive_from_a_call_as_the_models_template_writes_it(tmp_path, family):
    received = {}

    def book(
        place: Place,
        trip: Trip,
        back: Place | None,
        never: Place | None,
        seats: Seats,
        level: Literal[1, "max"],
        anything: Any,
        note: str,
        days: int = Field(3, le=7),
    ) -> None:
        received.update({name: value for name, value in locals().items() if name != "received"})

    oban = {"town": "Oban"}
    trip = {"stops": [oban], "day": "2027-01-02", "then": {"stops": [], "day": "2027-01-03"}}
    written = {"place": oban, "trip": trip, "back": oban, "never": None, "seats": 2, "level": 1, "anything": [1]}
    written["note"] = '{"a": 1}'
    chat, asked = chat_of(tmp_path, family), with_tools("Go.", [book])
    turn = {"role": "assistant", "content": "", "tool_calls": [tool_call("book", written, "abcdefghi")]}
    whole = chat.decode(chat.encode_conversation([*asked, turn]), keep_special_tokens=True)
    text = whole[whole.rindex("<tool_call>") : whole.rindex("</tool_call>")] + "</tool_call>"
    ((name, arguments),) = chat.read_calls(chat.tokenizer.encode(text), asked[0]["tools"]).calls
    assert arguments == written
    await Toolbox([book]).call(name, arguments, 5)
    assert (received["place"], received["back"], received["days"]) == (Place("Oban"), Place("Oban"), 3)
    assert received["trip"].then.day == date(2027, 1, 3) and received["seats"] is Seats.TWO


TOOLS = """
import enum, json, signal, sqlite3, time

DATABASE = sqlite3.connect(":memory:")


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


def ring(*_):
    raise TimeoutError


def timed(speed: Speed) -> str:
    try:
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        time.sleep(30 if speed is Speed.SLOW else 0)
        return "in time"
    except Exception as error:
        return type(error).__name__
    finally:
        signal.alarm(0)


def guarded() -> str:
    signal.signal(signal.SIGUSR1, ring)
    return "guarded"


def query() -> list:
    try:
        return DATABASE.execute("select 'A3', 12").fetchall()
    except sqlite3.Error as error:
        return {"error": str(error)}


def lookup() -> dict:
    return {"found": True}


def fragile() -> str:
    raise ValueError("no such shelf")


def parts() -> list:
    return [{"type": "text", "text": "Done."}]


def seen(completions, log_extra):
    log_extra("seen", [[turn["content"] for turn in turns if turn["role"] == "tool"] for turns in completions])
    return [0.0] * len(completions)
"""


async def rolled_out(llama, folder, calls, *tools):
    file = folder / "tools.py"
    file.write_text(TOOLS)
    named = ",".join(f"{file}:{name}" for name in tools)
    words = f"tools={named}", f"reward={file}:seen", f"models.policy.path={llama}", "rollout.processes=1"
    job = job_of(*words, "batch.group_size=1", "models.policy.sampling.max_tokens=300", task="prompts")
    ctx = EpisodeContext(job, dictated(llama, calls, "Done.").pools, "1-0")
    (reply,) = await job.task.rollout(Item("row", {"prompt": said("Go.")}).row, ctx)
    return reply


def results_in(reply):
    return [turn["content"] for turn in reply.prompt if turn["role"] == "tool"]


async def test_a_tool_that_needs_a_main_thread_gets_one_even_if_it_swallows_the_error(llama, tmp_path):
    calls = call("timed", speed="fast") + call("timed", speed="slow") + call("guarded") + call("query")
    reply = await rolled_out(llama, tmp_path, calls, "timed", "guarded", "query")
    assert results_in(reply) == ["in time", "TimeoutError", "guarded", '[["A3", 12]]']
    assert reply.metrics["tool_errors"] == 0


async def test_a_reward_sees_each_result_as_trl_would_give_it(llama, tmp_path):
    names = "query", "lookup", "fragile", "parts"
    reply = await rolled_out(llama, tmp_path, "".join(map(call, names)), *names)
    done = [{"type": "text", "text": "Done."}]
    assert reply.info["seen"] == [[("A3", 12)], "{'found': True}", "{'error': 'no such shelf'}", done]
    assert results_in(reply) == ['[["A3", 12]]', '{"found": true}', "Error: ValueError: no such shelf", "Done."]


async def test_a_closure_with_an_alarm_is_moved_unless_it_would_lose_a_change(llama):
    found, log = {"rope": 12}, []

    def stock(item: str) -> int:
        signal.alarm(5)
        signal.alarm(0)
        return found[item]

    def note(item: str) -> None:
        log.append(item)
        signal.alarm(5)
        signal.alarm(0)

    turns = call("stock", item="rope"), "12", call("note", item="rope")
    policy = dictated(llama, *turns, words=["rollout.processes=1"]).model("policy")
    (reply,) = await policy.act("Go.", [stock])
    assert results_in(reply) == ["12"]
    with pytest.raises(UsageError, match=naming("note", "thread", "sets an alarm", "own state")):
        await policy.act("Go.", [note])


async def test_a_tool_that_only_quotes_such_an_error_or_does_without_its_handler_stays_here(llama):
    lock, calls = threading.Lock(), []
    page = "signal only works in main thread. SQLite objects created in a thread: this is thread id 7."

    def search() -> str:
        with lock:
            return page

    def tolerant() -> str:
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        except ValueError:
            calls.append(1)
        return "fine"

    policy = dictated(llama, call("search") + call("tolerant"), "Done.").model("policy")
    (reply,) = await policy.act("Go.", [search, tolerant])
    assert results_in(reply) == [page, "fine"] and calls == [1]


async def test_an_object_keeps_the_thread_that_made_it(llama):
    class Shelves:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def count(self) -> int:
            return self.database.execute("select 12").fetchone()[0]

    ctx = dictated(llama, call("count"), "12")
    shelves = await ctx.in_thread(Shelves, keeps_thread=True)
    (reply,) = await ctx.model("policy").act("Go.", [shelves.count])
    assert results_in(reply) == ["12"]


async def test_a_task_group_in_a_tool_hides_neither_our_failure_nor_its_own(llama):
    async def grouped(is_ours: bool) -> None:
        async def fail():
            raise SandboxFailure("gone") if is_ours else KeyError("rope")

        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    policy = dictated(llama, call("grouped", is_ours=False), call("grouped", is_ours=True)).model("policy")
    with pytest.raises(SandboxFailure):
        await policy.act("Go.", [grouped])
    assert results_in(policy.episode.policy_replies[0]) == ["Error: KeyError: 'rope'"]


def dump(size: int) -> str:
    return "START" + "x" * size + "END"


def rows() -> list:
    return [(number, "row") for number in range(5000)]


@pytest.mark.parametrize("budget", [None, 900])
async def test_a_long_result_is_cut_and_counted_and_the_trajectory_goes_on(llama, budget):
    turns = call("dump", size=3) + call("dump", size=3_000_000), call("dump", size=9000), "Found."
    ctx = dictated(llama, *turns, words=["models.policy.max_model_len=2000"])
    (reply,) = await ctx.model("policy").act("Go.", [dump], max_total_tokens=budget)
    short, long, _ = results_in(reply)
    assert (reply.ending, reply.text, ctx.counts["results/cut"], short) == ("answered", "Found.", 2, "STARTxxxEND")
    assert long.startswith("STARTxxx") and long.endswith("xxxEND")
    assert f"[{3_000_000 - long.count('x')} characters are cut" in long
    assert long in ctx.job.chat("policy").decode(reply.prompt_ids)


async def test_a_list_that_is_cut_is_still_a_list_of_the_rows_that_the_model_saw(llama):
    ctx = dictated(llama, call("rows"), "Many.", words=["models.policy.max_model_len=2000"])
    (reply,) = await ctx.model("policy").act("Go.", [rows])
    result = reply.prompt[-1]
    assert 10 < len(result["returned"]) < 100
    assert result["returned"] == rows()[: len(result["returned"])]
    assert result["content"].startswith(json.dumps(result["returned"][:-1])[:-1])


async def test_a_result_that_a_task_passes_to_extend_is_cut_too(llama):
    ctx = dictated(llama, CALL, "Found.")
    (first,) = await ctx.model("policy").sample("Go.")
    last = await ctx.model("policy").extend(first, [{"role": "tool", "content": dump(50_000)}])
    assert (last.text, last.earlier, ctx.counts["results/cut"]) == ("Found.", [first], 1)


async def test_an_agents_long_result_is_cut_once_and_its_calls_stay_one_sequence(llama):
    ctx = dictated(llama, CALL, "Found.", "Sure.")
    async with served(ctx) as (endpoint, ask):
        message = (await ask(said("Go."), tools=[ADD])).message
        history = [*said("Go."), message, {"role": "tool", "tool_call_id": message.tool_calls[0].id}]
        history[-1]["content"] = dump(50_000)
        answer = (await ask(history, tools=[ADD])).message
        await ask([*history, answer, *said("Really?")], tools=[ADD])
    _, second, third = endpoint.reply.turns
    assert (endpoint.reply.ending, ctx.counts["results/cut"]) == ("answered", 1)
    assert third.prompt_ids[: len(second.prompt_ids)] == second.prompt_ids
    assert results_in(third) == results_in(second) and "characters are cut" in results_in(third)[0]
