"""A program earns 1 if it passes every hidden test. After a failure it hears why, and may try again for less."""

import asyncio
import builtins
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, NonNegativeInt

from raylrl import Context, Message, ModelFailure, Reply, Row, Settings, Task, Unread, as_messages
from raylrl.tasks.code.cases import Exchange, called_names, cases_of, setup_of
from raylrl.tasks.code.grading import grade

HERE = Path(__file__).parent
FENCED = re.compile(r"^ *```[ \t]*(\w*)[ \t]*\r?\n(.*?)(?:^ *```|\Z)", re.DOTALL | re.MULTILINE)
PROBLEM = ("prompt", "question", "text", "messages")


class CodeSettings(Settings):
    repairs: NonNegativeInt = 1
    """How many more turns the policy gets to fix a program that fails, each after being told of the failure."""
    repair_discount: float = Field(0.5, ge=0, le=1)
    """The reward is multiplied by this once for each repair turn that the policy used."""
    partial_credit: bool = False
    """If true, the reward is the share of tests that pass. If false, it is 1 when all pass and 0 otherwise."""


class Code(Task):
    settings_type = CodeSettings
    settings: CodeSettings
    judges = ()
    uses_sandbox = True
    columns = (
        *PROBLEM,
        "system",
        "task_id",
        "starter_code",
        "tests",
        "test_list",
        "test_imports",
        "setup",
        "test_setup_code",
        "test",
        "entry_point",
    )
    prompt_folder = HERE / "prompts"
    profile_file = HERE / "profiles.yaml"

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        replies = await ctx.model("policy").sample(self.first_prompts(row)["policy"], n=ctx.group_size)
        return list(await asyncio.gather(*(self._see_through(it, row, ctx) for it in replies)))

    async def _see_through(self, reply: Reply, row: Row, ctx: Context) -> Reply:
        settings, cases, shares = self.settings, cases_of(row), []
        setup, ending = setup_of(row), "turns"
        for repairs_left in range(settings.repairs, -1, -1):
            result = await grade(program_in(reply.answer, called_names(cases)), setup, cases, ctx)
            shares.append(result.passed / result.total)
            if not result.fault or not repairs_left:
                break
            feedback = f"It passes {result.passed} of {result.total} tests. {result.fault}\n\n{self.prompts['repair']}"
            try:
                reply = await ctx.model("policy").extend(reply, feedback)
            except ModelFailure as error:
                if error.kind != "too_long":
                    raise
                ending = "context"
                break
        earned = shares[-1] if settings.partial_credit else float(shares[-1] == 1)
        reply.reward = earned * settings.repair_discount ** (len(shares) - 1)
        reply.metrics |= {"passed": shares[-1] == 1, "passed_at_once": shares[0] == 1, "tests_passed": shares[-1]}
        reply.ending, reply.info["fault"] = ending if result.fault else "answered", result.fault
        return reply

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        *turns, last = _asked(row)
        cases, parts = cases_of(row), [last["content"]]
        starter = str(row.get("starter_code") or "").strip("\n")
        if starter.strip() not in last["content"]:
            parts.append(f"Start from this code:\n```python\n{starter}\n```")
        if unnamed := [name for name in called_names(cases) if not _is_named(name, "\n".join(parts))]:
            parts.append(f"The tests call {', '.join(unnamed)}.")
        if any(isinstance(case, Exchange) for case in cases):
            parts.append("The program reads standard input, and prints its answer.")
        parts.append(self.prompts["instruction"])
        return {"policy": [*turns, last | {"content": "\n\n".join(parts)}]}

    def validate(self, row: Row) -> Row:
        self.first_prompts(row)
        setup_of(row)
        limit_kb = self.settings.sandbox.output_kb
        if any(len(it.expected.strip().encode()) > 1024 * limit_kb for it in cases_of(row) if isinstance(it, Exchange)):
            raise ValueError(f"a test expects more output than sandbox.output_kb ({limit_kb}) lets a program print")
        return row

    def gold_answer(self, row: Row) -> str | None:
        return row.get("canonical_solution") or row.get("code") or super().gold_answer(row)

    def unread_settings(self, command: str) -> list[Unread]:
        if self.settings.repairs:
            return []
        refusal = None if command == "score" else "a program gets no repair. Set repairs to 1 or more."
        return [Unread(["repair_discount", "prompts.repair"], refusal, ["repairs"])]

    def row_id(self, row: Row) -> str | None:
        return super().row_id({"id": row.get("task_id")} | row)

    def asked_in(self, row: Row) -> object:
        return _asked(row)


def program_in(text: str, called: Sequence[str]) -> str:
    """Tests, usage or output may follow it. So: the last block that defines what is called, or is marked as Python."""
    found = [(kind.lower(), textwrap.dedent(body)) for kind, body in FENCED.findall(text)]
    blocks = [(bool(kind), body) for kind, body in found if kind in ("", "py", "python", "python3")] or [(False, text)]

    def rank(block: tuple[bool, str]) -> tuple[int, bool]:
        is_marked, body = block
        defined = sum(bool(re.search(rf"^((def|class) {it}\b|{it} *=)", body, re.MULTILINE)) for it in called)
        return defined, is_marked and not defined

    return max(reversed(blocks), key=rank)[1]


def _is_named(function: str, problem: str) -> bool:
    """A built-in name, such as sum, may stand there as a plain word."""
    return bool(re.search(rf"\b{function}\b", problem)) and not hasattr(builtins, function)


def _asked(row: Row) -> list[Message]:
    """The problem, after the row's `system` unless it has a system message of its own."""
    problem = _problem(row)
    if not row.get("system") or any(turn["role"] == "system" for turn in problem):
        return problem
    return as_messages([{"role": "system", "content": row["system"]}, *problem])


def _problem(row: Row) -> list[Message]:
    return as_messages(row[next((it for it in PROBLEM if row.get(it) is not None), PROBLEM[0])])
