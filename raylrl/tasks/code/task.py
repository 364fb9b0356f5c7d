"""The task `code`: the policy writes a Python program, and earns 1 if that passes every hidden test.

After a failure, the policy is told why, and may repair its program for a smaller reward. The tests may be asserts as in
MBPP, pairs of input and output, or a `check` function as in HumanEval.

A reply's `answer` is its text without any reasoning.
"""

import asyncio
import builtins
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import Field, NonNegativeInt

from raylrl import Context, Message, ModelFailure, Reply, Row, Settings, Task, Unread, as_messages
from raylrl.tasks.code.cases import StdioCase, names_that_tests_call, parse_test_cases, setup_code_of
from raylrl.tasks.code.grading import defines_name, run_tests

HERE = Path(__file__).parent
PROBLEM_COLUMNS = ("prompt", "question", "text", "messages")
# A block between ``` fences. The closing fence may be missing, as it is from a reply that was cut off.
FENCED_BLOCK = re.compile(
    r"^ *```[ \t]*(?P<language>\w*)[ \t]*\r?\n(?P<code>.*?)(?:^ *```|\Z)", re.DOTALL | re.MULTILINE
)
PYTHON_NAMES = ("py", "python", "python3")
BYTES_PER_KB = 1024


class CodeSettings(Settings):
    repairs: NonNegativeInt = 1
    """How many more turns the policy gets to fix a program that fails, each after being told of the failure."""
    repair_discount: float = Field(0.5, ge=0, le=1)
    """The reward is multiplied by this once for each repair turn that the policy used."""
    partial_credit: bool = False
    """If true, the reward is the share of tests that pass. If false, it is 1 when all pass and 0 otherwise."""


class Code(Task):
    """The task `code`. Its cases are the row's hidden tests, and a fault is a sentence on why a test failed."""

    settings_type = CodeSettings
    settings: CodeSettings
    judges = ()  # The task calls no model but the policy.
    uses_sandbox = True
    columns = (
        *PROBLEM_COLUMNS,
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
    prompt_folder = HERE / "prompts"  # Each NAME.txt in it becomes `self.prompts[NAME]`.
    profile_file = HERE / "profiles.yaml"  # The task's default settings for each kind of hardware.

    async def rollout(self, row: Row, ctx: Context) -> list[Reply]:
        """Samples a group of programs, and returns the last attempt of each, with its reward."""
        prompt = self.first_prompts(row)["policy"]
        first_attempts = await ctx.model("policy").sample(prompt, n=ctx.group_size)
        return list(await asyncio.gather(*(self._grade_and_repair(reply, row, ctx) for reply in first_attempts)))

    async def _grade_and_repair(self, reply: Reply, row: Row, ctx: Context) -> Reply:
        """Tests a program, and lets the policy repair it until it passes or no turn is left. Returns the last turn."""
        settings = self.settings
        cases = parse_test_cases(row)
        setup = setup_code_of(row)
        function_names = names_that_tests_call(cases)
        passed_shares = []  # The share of the tests that each attempt passed.
        # `reply.ending` records why the attempts stopped: the program passed, or the turns or the context ran out.
        while True:
            result = await run_tests(program_in(reply.answer, function_names), setup, cases, ctx)
            passed_shares.append(result.passed / result.total)
            repairs_used = len(passed_shares) - 1
            if not result.fault:
                reply.ending = "answered"
                break
            if repairs_used == settings.repairs:
                reply.ending = "turns"
                break
            feedback = f"It passes {result.passed} of {result.total} tests. {result.fault}\n\n{self.prompts['repair']}"
            try:
                reply = await ctx.model("policy").extend(reply, feedback)  # The next turn of the same conversation.
            except ModelFailure as error:
                if error.kind != "too_long":
                    raise
                reply.ending = "context"
                break

        final_share = passed_shares[-1]
        has_passed = final_share == 1
        undiscounted_reward = final_share if settings.partial_credit else float(has_passed)
        reply.reward = undiscounted_reward * settings.repair_discount**repairs_used
        reply.metrics["passed"] = has_passed
        reply.metrics["passed_at_once"] = passed_shares[0] == 1
        reply.metrics["tests_passed"] = final_share
        reply.info["fault"] = result.fault
        return reply

    def first_prompts(self, row: Row) -> dict[str, list[Message]]:
        """Returns the problem, with whatever else the policy must know to pass tests that it cannot see."""
        *earlier_messages, last_message = _problem_messages(row)
        cases = parse_test_cases(row)
        paragraphs = [last_message["content"]]
        starter_code = str(row.get("starter_code") or "").strip("\n")
        if starter_code.strip() not in last_message["content"]:  # This is false if there is no starter code.
            paragraphs.append(f"Start from this code:\n```python\n{starter_code}\n```")
        problem_text = "\n".join(paragraphs)
        unmentioned_names = [name for name in names_that_tests_call(cases) if not _is_mentioned(name, problem_text)]
        if unmentioned_names:
            paragraphs.append(f"The tests call {', '.join(unmentioned_names)}.")
        if any(isinstance(case, StdioCase) for case in cases):
            paragraphs.append("The program reads standard input, and prints its answer.")
        paragraphs.append(self.prompts["instruction"])
        return {"policy": [*earlier_messages, last_message | {"content": "\n\n".join(paragraphs)}]}

    def validate(self, row: Row) -> Row:
        """Refuses a row whose tests cannot be read, or expect more output than the sandbox keeps."""
        # These two calls raise if the problem, the tests or their set-up cannot be read.
        self.first_prompts(row)
        setup_code_of(row)
        limit_kb = self.settings.sandbox.output_kb
        for case in parse_test_cases(row):
            if isinstance(case, StdioCase) and len(case.expected.strip().encode()) > limit_kb * BYTES_PER_KB:
                raise ValueError(f"a test expects more output than sandbox.output_kb ({limit_kb}) lets a program print")
        return row

    def gold_answer(self, row: Row) -> str | None:
        """Returns HumanEval's `canonical_solution`, or MBPP's `code`, or else a column such as `solution`."""
        return row.get("canonical_solution") or row.get("code") or super().gold_answer(row)

    def unread_settings(self, command: str) -> list[Unread]:
        """Returns the settings that would have no effect.

        To set one is an error only if its `Unread` has a refusal, which is the error's message. `causes` are the
        settings that make it ineffective.
        """
        if self.settings.repairs:
            return []
        # `raylrl score` grades stored replies. It switches repairs off by itself, so the user has made no mistake.
        refusal = None if command == "score" else "a program gets no repair. Set repairs to 1 or more."
        return [Unread(["repair_discount", "prompts.repair"], refusal, causes=["repairs"])]

    def row_id(self, row: Row) -> str | None:
        """Returns the row's `id` or, if it has no such column, its `task_id`."""
        return super().row_id({"id": row.get("task_id")} | row)

    def asked_in(self, row: Row) -> object:
        """Returns the problem without our instruction. Rows with the same problem count as the same row."""
        return _problem_messages(row)


class _CodeBlock(NamedTuple):
    code: str
    is_marked_as_python: bool


def program_in(text: str, function_names: Sequence[str]) -> str:
    """Returns the program in a reply, which may also have blocks with tests, usage or output.

    The program is the last of the blocks that define the most of `function_names`. If no block defines any, it is the
    last block that is marked as Python, or else the last unmarked block. A reply with no such block is taken whole.
    """
    blocks = []
    for match in FENCED_BLOCK.finditer(text):
        language = match["language"].lower()
        if not language or language in PYTHON_NAMES:
            blocks.append(_CodeBlock(textwrap.dedent(match["code"]), is_marked_as_python=bool(language)))
    if not blocks:
        return text

    def preference(block: _CodeBlock) -> tuple[int, bool]:
        defined_count = sum(defines_name(block.code, name) for name in function_names)
        wins_by_its_mark = defined_count == 0 and block.is_marked_as_python
        return defined_count, wins_by_its_mark

    best_block = max(reversed(blocks), key=preference)  # Of equal blocks, `max` takes the first that it sees.
    return best_block.code


def _is_mentioned(function_name: str, problem_text: str) -> bool:
    """Returns whether the problem names the function. A built-in name, such as sum, may be just a word there."""
    if hasattr(builtins, function_name):
        return False
    return bool(re.search(rf"\b{function_name}\b", problem_text))


def _problem_messages(row: Row) -> list[Message]:
    """Returns the problem as messages. The row's `system` comes first, unless the problem has a system message."""
    filled_columns = [column for column in PROBLEM_COLUMNS if row.get(column) is not None]
    # With no such column, `row["prompt"]` raises a KeyError, which validation reports as a missing column.
    problem_column = filled_columns[0] if filled_columns else "prompt"
    messages = as_messages(row[problem_column])  # This parses a plain text, or a conversation in any layout.
    if not row.get("system") or any(message["role"] == "system" for message in messages):
        return messages
    return as_messages([{"role": "system", "content": row["system"]}, *messages])
