"""The sandbox gets only a test's input. What comes out is compared here, where the candidate cannot reach."""

import ast
import asyncio
import json
import re
import textwrap
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raylrl import Context, SandboxFailure
from raylrl.tasks.code.cases import NOT_A_LITERAL, Call, Case, Check, Exchange

HARNESS = Path(__file__).with_name("harness.txt").read_text("utf-8")
CHECKER = Path(__file__).with_name("checker.txt").read_text("utf-8")
MAX_FAULT_CHARS = 300
WRONG = "It gives a wrong result."


@dataclass(frozen=True)
class Grade:
    passed: int
    total: int
    fault: str | None
    """The first, with nothing of the tests but what the program itself said."""


async def grade(program: str, setup: str, cases: list[Case], ctx: Context) -> Grade:
    calls = [it for it in cases if isinstance(it, Call)]
    runs = [_exchange(program, it, ctx) for it in cases if isinstance(it, Exchange)]
    runs += [_calls(program, setup, calls, ctx)] if calls else []
    runs += [_checked(program, it, ctx) for it in cases if isinstance(it, Check)]
    faults = [fault for each in await asyncio.gather(*runs) for fault in each]
    first = next((it[:MAX_FAULT_CHARS].encode(errors="replace").decode() for it in faults if it), None)
    return Grade(faults.count(None), len(faults), first)


async def _calls(program: str, setup: str, calls: list[Call], ctx: Context) -> list[str | None]:
    run, lines = await _evaluated(program, [it.to_evaluate for it in calls], ctx, setup=setup)
    faults = [_fault(line, call) for line, call in zip(lines, calls, strict=False)]
    return faults + [_ending(run) or "It ended before the tests had run."] * (len(calls) - len(faults))


async def _checked(program: str, check: Check, ctx: Context) -> list[str | None]:
    """Three runs: the test names its calls, the candidate answers them, and the test judges those answers."""

    async def run_checker(values: dict[str, str] | None) -> Any:
        run = await ctx.sandbox.run(CHECKER, {"order.json": json.dumps(asdict(check) | {"values": values})})
        if values is None and run.status != "ok":
            raise SandboxFailure(f"the row's own test does not run. {_ending(run)}")
        return json.loads(run.files["result.json"]) if run.status == "ok" else {"held": [False]}

    calls = (await run_checker(None))["calls"]
    if not re.search(rf"^def {check.name}\b", program, re.MULTILINE):  # It is only the function's body.
        program = textwrap.indent(textwrap.dedent(program), "    ")
    run, lines = await _evaluated(f"{check.problem}\n{program}", calls, ctx)
    outcomes = list(map(_outcome, lines))
    values = {call: it["value"] for call, it in zip(calls, outcomes, strict=False) if "value" in it}
    raised = next((f"It raises {it['error']}" for it in outcomes if "error" in it), None)
    return [None if it else raised or _ending(run) or WRONG for it in (await run_checker(values))["held"] or [False]]


async def _evaluated(program: str, calls: list[str], ctx: Context, **order: str) -> tuple[Any, list[bytes]]:
    """The run, and the harness's line for each call that it finished."""
    run = await ctx.sandbox.run(HARNESS, {"solution.py": program, "order.json": json.dumps(order | {"calls": calls})})
    return run, run.files.get("values.jsonl", b"").split(b"\n", len(calls))[:-1]


def _outcome(line: bytes) -> dict[str, Any]:
    """The candidate can write anything in its place."""
    with suppress(*NOT_A_LITERAL):
        return dict(json.loads(line))
    return {}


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
