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

HERE = Path(__file__).parent
VALUES = (HERE / "values.py").read_text("utf-8")
HARNESS = (HERE / "harness.txt").read_text("utf-8")
LINK = VALUES + (HERE / "link.txt").read_text("utf-8")
CHECKER = LINK + (HERE / "proxies.txt").read_text("utf-8") + (HERE / "checker.txt").read_text("utf-8")
ANSWERER = LINK + HARNESS + (HERE / "answering.txt").read_text("utf-8")
MAX_FAULT_CHARS = 300
FIRST_CALL_MARK = "[The test calls the program.]\n"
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
    order = {"setup": setup, "calls": [call.to_evaluate for call in calls]}
    run = await ctx.sandbox.run(VALUES + HARNESS, {"solution.py": program, "order.json": json.dumps(order)})
    lines = run.files.get("values.jsonl", b"").split(b"\n", len(calls))[:-1]
    faults = [_fault(line, call) for line, call in zip(lines, calls, strict=False)]
    return faults + [_ending(run) or "It ended before the tests had run."] * (len(calls) - len(faults))


async def _checked(program: str, setup: str, check: Check, ctx: Context) -> list[str | None]:
    """The test runs in one sandbox, and calls the program in another, which never holds the test."""
    if not re.search(rf"^((def|class) {check.name}\b|{check.name} *=)", program, re.MULTILINE):  # It is only the body.
        program = textwrap.indent(textwrap.dedent(program), "    ")
    order = asdict(check) | {"setup": setup, "wrong": WRONG, "first_call_mark": FIRST_CALL_MARK}
    program_files = {"solution.py": f"{check.problem}\n{program}", "order.json": json.dumps({"name": check.name})}
    test, run = await ctx.sandbox.run_linked((CHECKER, {"order.json": json.dumps(order)}), (ANSWERER, program_files))
    if test.status == "ok":
        result = json.loads(test.files["result.json"])
    elif FIRST_CALL_MARK in test.stderr:
        return [_ending(run) or (WRONG if test.status == "error" else _ending(test))]
    else:
        result = {"refusals": [_ending(test)]}
    if result["refusals"]:
        raise SandboxFailure(f"the row's own test does not run. {result['refusals'][0]}")
    if run.status not in ("ok", "error"):  # Or the share would depend on which sandbox ran out of time first.
        return [_ending(run)]
    return [fault and (_ending(run) or fault) for fault in result["faults"]]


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
        return None if call.accepts(unpacked(outcome["value"])) else WRONG
    except Exception:  # The value is forged, or cannot be compared.
        return WRONG


def _ending(run: Any) -> str | None:
    if run.status == "error":
        return f"It fails with {(run.stderr.strip().splitlines() or [f'exit status {run.exit_code}'])[-1]}"
    return None if run.status == "ok" else f"It overruns a limit: {run.status}."


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
