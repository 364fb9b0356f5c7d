"""Runs a program against its hidden tests.

The program's sandbox gets only a test's input. What comes out is compared elsewhere, where the program cannot reach.

Each test gives a fault: None if it passed, and otherwise a sentence for the policy that reveals nothing of the test.

There are three kinds of case. A `StdioCase` has an input and the output to print. A `CallCase` has an expression and
the value that it must have. A `CheckCase` has HumanEval's function `check(candidate)` as its `test`, and
the `name` and the opening code (`problem`) of the function that the program must complete.

The .txt files beside this one are fragments of Python code. They are joined here into the scripts that run in the
sandbox, and each script reads what to do from the file instructions.json. A value leaves the sandbox *packed*: encoded
as JSON.
"""

import asyncio
import json
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raylrl import Context, SandboxFailure
from raylrl.tasks.code.cases import CallCase, Case, CheckCase, StdioCase
from raylrl.tasks.code.values import unpack


def _join_fragments(*fragment_names: str) -> str:
    return "".join(Path(__file__).with_name(name).read_text("utf-8") for name in fragment_names)


# The harness runs the policy's program. It either feeds the program an input, or evaluates calls of its functions.
STDIO_SCRIPT = _join_fragments("harness.txt")
CALLS_SCRIPT = _join_fragments("values.py", "harness.txt")
# The checker runs `check` in one sandbox, and the answerer runs the program in another. Each call of `candidate` goes
# to the answerer over a socket.
CHECKER_SCRIPT = _join_fragments("values.py", "link.txt", "proxies.txt", "checker.txt")
ANSWERER_SCRIPT = _join_fragments("values.py", "link.txt", "harness.txt", "answering.txt")

MAX_FAULT_CHARACTERS = 300
FIRST_CALL_MARK = "[The test calls the program.]\n"  # The checker writes this to stderr, where it survives a crash.
WRONG_RESULT = "It gives a wrong result."
# A packed value that is longer than this factor times the expected value's repr, plus this margin, cannot be right.
PACKED_LENGTH_FACTOR = 10
PACKED_LENGTH_MARGIN = 10_000


@dataclass(frozen=True)
class GradingResult:
    """How many of a row's tests a program passed."""

    passed: int
    total: int
    fault: str | None
    """The fault of the first test that failed, or None. It may quote the program's own error, but never a test."""


async def run_tests(program: str, setup: str, cases: list[Case], ctx: Context) -> GradingResult:
    """Runs all the cases at once, and returns how many tests passed. `setup` is code that runs before the tests."""
    runs = [_run_stdio_case(program, case, ctx) for case in cases if isinstance(case, StdioCase)]
    call_cases = [case for case in cases if isinstance(case, CallCase)]
    if call_cases:
        runs.append(_run_call_cases(program, setup, call_cases, ctx))
    runs += [_run_check_case(program, setup, case, ctx) for case in cases if isinstance(case, CheckCase)]
    faults = []
    for faults_of_run in await asyncio.gather(*runs):
        faults += faults_of_run

    failures = [fault for fault in faults if fault]
    first_fault = None
    if failures:  # A program's message may hold a lone surrogate, which no tokenizer accepts.
        first_fault = failures[0][:MAX_FAULT_CHARACTERS].encode(errors="replace").decode()
    return GradingResult(passed=faults.count(None), total=len(faults), fault=first_fault)


def defines_name(program: str, name: str) -> bool:
    """Returns whether the program defines `name` at its top level: as a function, as a class, or by assignment."""
    return bool(re.search(rf"^((def|class) {name}\b|{name} *=)", program, re.MULTILINE))


async def _run_stdio_case(program: str, case: StdioCase, ctx: Context) -> list[str | None]:
    """Runs the program on the case's input, and returns a list with that one test's fault."""
    files = {"solution.py": program, "instructions.json": json.dumps({"input": case.stdin})}
    execution = await ctx.sandbox.run(STDIO_SCRIPT, files)
    crash = _describe_crash(execution)
    if crash:
        return [crash]
    if _trimmed_lines(execution.stdout) != _trimmed_lines(case.expected):
        return [WRONG_RESULT]
    return [None]


async def _run_call_cases(program: str, setup: str, cases: list[CallCase], ctx: Context) -> list[str | None]:
    """Evaluates every case's expression in one sandbox, and returns each case's fault."""
    instructions = {"setup": setup, "calls": [case.expression_to_evaluate for case in cases]}
    files = {"solution.py": program, "instructions.json": json.dumps(instructions)}
    execution = await ctx.sandbox.run(CALLS_SCRIPT, files)
    # The harness writes one line for each call. Any text after those lines is unfinished, or forged by the program.
    *lines, _remainder = execution.files.get("values.jsonl", b"").split(b"\n", maxsplit=len(cases))
    faults = [_fault_of_call(line, case) for line, case in zip(lines, cases, strict=False)]
    unanswered_count = len(cases) - len(faults)
    unanswered_fault = _describe_crash(execution) or "It ended before the tests had run."
    return faults + [unanswered_fault] * unanswered_count


def _fault_of_call(line: bytes, case: CallCase) -> str | None:
    """Returns the fault in the harness's line for one call, which holds either a packed value or an error."""
    if len(line) > PACKED_LENGTH_FACTOR * len(repr(case.expected)) + PACKED_LENGTH_MARGIN:  # It may be slow to read.
        return WRONG_RESULT
    try:
        outcome = json.loads(line)
        if "error" in outcome:
            return f"It raises {outcome['error']}"
        returned_value = unpack(outcome["value"])
        return None if case.accepts(returned_value) else WRONG_RESULT
    except Exception:  # The program has forged the line, or its value cannot be compared.
        return WRONG_RESULT


async def _run_check_case(program: str, setup: str, case: CheckCase, ctx: Context) -> list[str | None]:
    """Runs the test in one sandbox, which calls the program in another. Returns a fault for each of its asserts.

    Raises `SandboxFailure` if the row's test is itself broken.
    """
    if not defines_name(program, case.name):  # The program is only the body of the function that the problem begins.
        program = textwrap.indent(textwrap.dedent(program), "    ")
    checker_instructions = {
        "problem": case.problem,
        "test": case.test,
        "name": case.name,
        "setup": setup,
        "wrong_result": WRONG_RESULT,
        "first_call_mark": FIRST_CALL_MARK,
    }
    checker_files = {"instructions.json": json.dumps(checker_instructions)}
    program_files = {"solution.py": f"{case.problem}\n{program}", "instructions.json": json.dumps({"name": case.name})}
    checker_execution, program_execution = await ctx.sandbox.run_linked(
        (CHECKER_SCRIPT, checker_files), (ANSWERER_SCRIPT, program_files)
    )
    program_crash = _describe_crash(program_execution)

    if checker_execution.status != "ok":
        checker_crash = _describe_crash(checker_execution)
        if FIRST_CALL_MARK not in checker_execution.stderr:  # The program had not been called, so it is not to blame.
            raise SandboxFailure(f"the row's own test does not run. {checker_crash}")
        if program_crash:
            return [program_crash]
        # The checker's own error is not shown, as it might quote the test.
        return [WRONG_RESULT] if checker_execution.status == "error" else [checker_crash]

    result = json.loads(checker_execution.files["result.json"])
    if result["test_defects"]:  # The test's own code fails, or never calls the program.
        raise SandboxFailure(f"the row's own test does not run. {result['test_defects'][0]}")
    if program_execution.status not in ("ok", "error"):
        # Any other status means that the program overran a limit. It then passes no test. Otherwise, the share that it
        # passes would depend on which sandbox timed out first.
        return [program_crash]
    faults: list[str | None] = []
    for fault in result["faults"]:
        if fault and program_crash:  # The crash tells the policy more than the failed assert that it caused.
            faults.append(program_crash)
        else:
            faults.append(fault)
    return faults


def _describe_crash(execution: Any) -> str | None:
    """Returns a sentence on how a run in the sandbox went wrong, or None if it ended normally."""
    if execution.status == "ok":
        return None
    if execution.status != "error":
        return f"It overruns a limit: {execution.status}."
    error_lines = execution.stderr.strip().splitlines()
    if not error_lines:
        return f"It fails with exit status {execution.exit_code}"
    return f"It fails with {error_lines[-1]}"


def _trimmed_lines(text: str) -> list[str]:
    """Returns the text's lines, without the white space at their ends or around the whole text."""
    return [line.rstrip() for line in text.strip().splitlines()]
