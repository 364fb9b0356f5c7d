"""The sandbox gets only a test's input. What comes out is compared here, where the candidate cannot reach."""

import asyncio
import json
import re
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raylrl import Context, SandboxFailure
from raylrl.tasks.code.cases import Call, Case, Check, Exchange
from raylrl.tasks.code.values import unpacked

VALUES = Path(__file__).with_name("values.py").read_text("utf-8")
HARNESS = Path(__file__).with_name("harness.txt").read_text("utf-8")
CHECKER = Path(__file__).with_name("checker.txt").read_text("utf-8")
MAX_FAULT_CHARS = 300
MAX_ROUNDS = 8  # Of a check whose calls depend on earlier results.
WRONG = "It gives a wrong result."


@dataclass(frozen=True)
class Grade:
    passed: int
    total: int
    fault: str | None
    """The first, with nothing of the tests but what the program itself said."""


async def grade(program: str, setup: str, cases: list[Case], ctx: Context) -> Grade:
    runs = [_exchange(program, case, ctx) for case in cases if isinstance(case, Exchange)]
    if calls := [case for case in cases if isinstance(case, Call)]:
        runs.append(_calls(program, setup, calls, ctx))
    runs += [_checked(program, setup, case, ctx) for case in cases if isinstance(case, Check)]
    faults = []
    for of_one_run in await asyncio.gather(*runs):
        faults += of_one_run
    first = next(filter(None, faults), None)
    shown = first and first[:MAX_FAULT_CHARS].encode(errors="replace").decode()
    return Grade(faults.count(None), len(faults), shown)


async def _calls(program: str, setup: str, calls: list[Call], ctx: Context) -> list[str | None]:
    run, lines = await _evaluated(program, setup, [call.to_evaluate for call in calls], ctx)
    faults = [_fault(line, call) for line, call in zip(lines, calls, strict=False)]
    return faults + [_ending(run) or "It ended before the tests had run."] * (len(calls) - len(faults))


async def _checked(program: str, setup: str, check: Check, ctx: Context) -> list[str | None]:
    """The test names its calls, the program answers them, and the test judges those answers. Each is a run of its own.

    If the answers lead the test to further calls, those are asked in turn.
    """
    if not re.search(rf"^(def {check.name}\b|{check.name} *=)", program, re.MULTILINE):  # It is only the body.
        program = textwrap.indent(textwrap.dedent(program), "    ")
    outcomes: dict[str, dict[str, Any]] = {}
    calls, held = await _judged(check, setup, outcomes, ctx)
    fault = None
    for _ in range(MAX_ROUNDS):
        run, lines = await _evaluated(f"{check.problem}\n{program}", "", calls, ctx)
        unanswered = [b""] * (len(calls) - len(lines))
        answers = {call: _outcome(line) for call, line in zip(calls, lines + unanswered, strict=True)}
        errors = [f"It raises {answer['error']}" for answer in answers.values() if "error" in answer]
        fault = errors[0] if errors else _ending(run)
        outcomes = answers | outcomes
        calls, held = await _judged(check, setup, outcomes, ctx)
        if outcomes.keys() >= set(calls):
            return [None if holds else fault or WRONG for holds in held or [False]]
    return [fault or "The test goes on making new calls."]


async def _judged(
    check: Check, setup: str, outcomes: dict[str, dict[str, Any]], ctx: Context
) -> tuple[list[str], list[bool]]:
    """The calls that the test makes when it is given these outcomes, and whether each of its asserts holds."""
    order = asdict(check) | {"setup": setup, "outcomes": outcomes}
    run = await ctx.sandbox.run(VALUES + CHECKER, {"order.json": json.dumps(order)})
    if run.status == "ok":
        result = json.loads(run.files["result.json"])
        return result["calls"], result["held"]
    if not outcomes:
        raise SandboxFailure(f"the row's own test does not run. {_ending(run)}")
    return [], [False]


async def _evaluated(program: str, setup: str, calls: list[str], ctx: Context) -> tuple[Any, list[bytes]]:
    """The run, and the harness's line for each call that it finished."""
    files = {"solution.py": program, "order.json": json.dumps({"setup": setup, "calls": calls})}
    run = await ctx.sandbox.run(VALUES + HARNESS, files)
    return run, run.files.get("values.jsonl", b"").split(b"\n", len(calls))[:-1]


def _outcome(line: bytes) -> dict[str, Any]:
    """The candidate can write anything in its place."""
    try:
        outcome = dict(json.loads(line))
        json.dumps([[[outcome]]])  # It must not be nested too deeply to be passed on.
    except (ValueError, TypeError, RecursionError):
        return {}
    return outcome


async def _exchange(program: str, case: Exchange, ctx: Context) -> list[str | None]:
    files = {"solution.py": program, "order.json": json.dumps({"input": case.given})}
    run = await ctx.sandbox.run(HARNESS, files)
    return [_ending(run) or (None if _lines(run.stdout) == _lines(case.expected) else WRONG)]


def _fault(line: bytes, call: Call) -> str | None:
    if len(line) > 10 * len(repr(call.expected)) + 10_000:  # It cannot be right, and may be slow to read.
        return WRONG
    outcome = _outcome(line)
    if "error" in outcome:
        return f"It raises {outcome['error']}"
    try:
        return None if call.accepts(unpacked(outcome["value"])) else WRONG
    except Exception:  # The value is forged, or cannot be compared.
        return WRONG


def _ending(run: Any) -> str | None:
    if run.status == "error":
        return f"It fails with {(run.stderr.strip().splitlines() or [f'exit status {run.exit_code}'])[-1]}"
    return None if run.status == "ok" else f"It overruns a limit: {run.status}."


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
