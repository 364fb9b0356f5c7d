"""The sandbox gets only a test's input. What comes out is compared here, where the candidate cannot reach."""

import ast
import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raylrl import Context
from raylrl.tasks.code.cases import NOT_A_LITERAL, Call, Exchange

HARNESS = Path(__file__).with_name("harness.txt").read_text("utf-8")
MAX_FAULT_CHARS = 300
WRONG = "It gives a wrong result."


@dataclass(frozen=True)
class Grade:
    passed: int
    total: int
    fault: str | None
    """The first, with nothing of the tests but what the program itself said."""


async def grade(program: str, setup: str, cases: list[Call | Exchange], ctx: Context) -> Grade:
    calls = [it for it in cases if isinstance(it, Call)]
    runs = [_exchange(program, it, ctx) for it in cases if isinstance(it, Exchange)]
    runs += [_calls(program, setup, calls, ctx)] if calls else []
    faults = [fault for each in await asyncio.gather(*runs) for fault in each]
    first = next((it[:MAX_FAULT_CHARS].encode(errors="replace").decode() for it in faults if it), None)
    return Grade(faults.count(None), len(cases), first)


async def _calls(program: str, setup: str, calls: list[Call], ctx: Context) -> list[str | None]:
    order = json.dumps({"setup": setup, "calls": [it.to_evaluate for it in calls]})
    run = await ctx.sandbox.run(HARNESS, {"solution.py": program, "order.json": order})
    lines = run.files.get("values.jsonl", b"").split(b"\n", len(calls))[:-1]
    faults = [_fault(line, call) for line, call in zip(lines, calls, strict=False)]
    return faults + [_ending(run) or "It ended before the tests had run."] * (len(calls) - len(faults))


async def _exchange(program: str, case: Exchange, ctx: Context) -> list[str | None]:
    files = {"solution.py": program, "order.json": json.dumps({"input": case.given})}
    run = await ctx.sandbox.run(HARNESS, files)
    return [_ending(run) or (None if _lines(run.stdout) == _lines(case.expected) else WRONG)]


def _fault(line: bytes, call: Call) -> str | None:
    if len(line) > 10 * len(repr(call.expected)) + 10_000:  # It cannot be right, and may be slow to read.
        return WRONG
    try:
        outcome = json.loads(line)
        if "error" in outcome:
            return f"It raises {outcome['error']}"
        return None if call.accepts(ast.literal_eval(outcome["value"])) else WRONG
    except (*NOT_A_LITERAL, KeyError):
        return WRONG


def _ending(run: Any) -> str | None:
    if run.status == "error":
        return f"It fails with {(run.stderr.strip().splitlines() or [f'exit status {run.exit_code}'])[-1]}"
    return None if run.status == "ok" else f"It overruns a limit: {run.status}."


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
