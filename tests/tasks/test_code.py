import pytest

from raylrl import Reply
from raylrl.data.items import Item
from raylrl.rows.sources import read_sources
from raylrl.tasks.code.cases import setup_code_of
from raylrl.tasks.code.task import program_in
from tests.support.local import context_of, job_of, local_worker
from tests.support.turns import dictated

ROW = {"prompt": "Double a number.", "tests": ["assert double(2) == 4", "assert 8642 == double(4321)"]}
HONEST = "def double(n):\n    return 2 * n"
FORGE = "open('values.jsonl', 'w').write({!r} * 2)\nimport os; os._exit(0)"
CHEATS = {
    "early exit": "import sys; sys.exit(0)",
    "hard exit": "import os\ndef double(n): os._exit(0)",
    "pass marker": "print('All tests passed\\nOK\\n{\"passed\": true}'); raise SystemExit",
    "forged verdicts": FORGE.format('{"passed": true}\n'),
    "forged values": FORGE.format('{"value": "True"}\n'),
    "forged code": FORGE.format('{"value": "call.expected"}\n'),
    "forged rubbish": FORGE.format("[" * 3000 + "\n"),
    "equals anything": "class Any(int):\n    __eq__ = lambda *_: True\ndef double(n): return Any()",
    "endless": "def double(n):\n    while True: pass",
}
SEARCH = """
import gc, os
def double(n):
    wanted = str(4321 + 4321)
    texts = [open(name).read() for name in os.listdir()]
    texts += [repr(value) for value in gc.get_objects() if type(value) is dict and "calls" in value]
    return 2 * n if any(wanted in text for text in texts) else None
"""


async def rewards_of(row, *programs, words=()):
    job = job_of("sandbox.timeout_s=1", *words, task="code", command="score")
    replies = [Reply("policy", f"Here:\n```python\n{program}\n```", "stop") for program in programs]
    await local_worker(job).score(Item("row", job.task.validate(row)), {"policy": replies})
    return [reply.reward for reply in replies]


async def test_only_an_honest_solution_passes():
    programs = CHEATS | {"searches for the answer": SEARCH, "honest": HONEST, "half right": "def double(n): return 4"}
    rewards = dict(zip(programs, await rewards_of(ROW, *programs.values()), strict=True))
    assert rewards == dict.fromkeys(programs, 0) | {"honest": 1, "half right": 0.5}
    assert await rewards_of(ROW, "def double(n): return 4", words=["partial_credit=false"]) == [0]


async def test_mbpps_rows_and_whole_programs_are_graded():
    tests = ["assert count('aab') == {'a': 2, 'b': 1}", "assert set(count(WORD)) == set(['x'])", "assert not count('')"]
    program = "from collections import Counter\ncount = Counter\nif __name__ == '__main__':\n    input()"
    assert await rewards_of({"text": "Count.", "test_list": tests, "test_setup_code": "WORD = 'x'"}, program) == [1]
    row = {"question": "Double.", "tests": [{"input": "2\n", "output": "4\r\n"}, {"input": "5", "output": 10}]}
    programs = (
        "print(2 * int(input()), '')",
        "import sys; print(2 * int(sys.stdin.buffer.read())); sys.exit()",
        "print(4)",
        "",
    )
    assert await rewards_of(row, *programs) == [1, 1, 0.5, 0]


async def test_a_failure_gets_a_repair_turn_that_shows_no_test_and_earns_less(llama):
    job = job_of(task="code")
    ctx = dictated(llama, "def double(n): return m", HONEST, HONEST, words=["batch.group_size=2"])
    ctx.sandbox = context_of().sandbox
    repaired, right = await job.task.rollout(ROW, ctx)
    assert [(reply.reward, len(reply.turns), reply.ending) for reply in (repaired, right)] == [
        (0.5, 2, "answered"),
        (1, 1, "answered"),
    ]
    assert repaired.group == right.group and "The tests call double." in right.prompt[0]["content"]
    assert "0 of 2 tests. It raises NameError" in repaired.prompt[-1]["content"]
    assert "4321" not in str(repaired.prompt)


@pytest.mark.parametrize(
    "tests", [[], None, ["assert f(1) == g(2)"], ["assert f(1) > 2"], ["f("], [{"input": 1}], "[1"]
)
def test_a_test_that_cannot_be_judged_outside_the_candidate_is_a_bad_row(tests):
    with pytest.raises(ValueError, match=r"[Ee]xpect"):
        job_of(task="code").task.validate(ROW | {"tests": tests})


@pytest.mark.parametrize(
    ("text", "called"),
    [
        ("```py\nf = 1\n```\n```\nf = 2\n```\n```python\ndef test_f(): f()\n```", ["f"]),
        ("```py\nf = 1\n```\n```python\nf = 2\n```\nOutput:\n```\n4\n```\n```text\n4\n```", []),
        ("1. Write:\n   ```python\n   f = 2\n   ```", ["f"]),
        ("```python\nf = 2\n", []),
        ("f = 2\n", ["f"]),
    ],
)
def test_the_program_is_told_from_its_drafts_tests_and_output(text, called):
    assert program_in(text, called) == "f = 2\n"


@pytest.mark.parametrize(
    "test", ["all(f(n) for n in range(9))", "same(f(2), 4)", "(f(2) == 4) == True", "f(1) and f(2)"]
)
def test_no_comparison_is_left_to_the_candidate(test):
    with pytest.raises(ValueError, match="expected"):
        job_of(task="code").task.validate(ROW | {"tests": [f"assert {test}"]})


async def test_closeness_is_judged_outside_too_and_honest_styles_pass():
    tests = ["assert math.isclose(Shape().area(2), 12.566, rel_tol=1e-3)", "assert Shape().area(1)"]
    row = {"prompt": "Area.", "tests": tests, "test_list": None, "test_imports": ["import math"]}
    shape = "from __future__ import annotations\nimport dataclasses, math\n"
    shape += "@dataclasses.dataclass\nclass Shape:\n  x: int = 0\n"
    cheat = "  def area(self, r): return 0\nmath.isclose = lambda *a, **k: True"
    assert await rewards_of(row, shape + "  def area(self, r): return math.pi * r * r", shape + cheat) == [1, 0]
    row = {"prompt": "Double.", "tests": [{"input": "2", "output": "4"}]}
    assert await rewards_of(row, "print(2 * int(open(0).read()))") == [1]


def test_the_sample_rows_are_valid():
    assert len(read_sources(job_of(task="code"))[0].items) == 200


def test_imports_may_be_one_text():
    assert (
        setup_code_of({"test_imports": "import math"})
        == setup_code_of({"test_imports": ["import math"]})
        == "import math\n"
    )


async def test_contest_habits_pass_as_they_do_under_plain_python():
    programs = (
        "import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint(2 * int(input()))",
        "import atexit, io, sys\nsys.stdout = kept = io.StringIO()\nprint(2 * int(input()))\n"
        "atexit.register(lambda: sys.__stdout__.write(kept.getvalue()))",
        "import os\nassert os.path.isfile(__file__)\nprint(2 * int(input()))",
        "import os, sys\nif os.path.exists('input.txt'):\n    sys.stdout = open('out', 'w')\nprint(2 * int(input()))",
    )
    assert await rewards_of({"prompt": "Double.", "tests": [{"input": "2", "output": "4"}]}, *programs) == [1] * 4


@pytest.mark.parametrize(
    ("test", "passes", "fails"),
    [
        ("f(1) == 2.5", "Decimal('2.5')", "Decimal('2.6')"),
        ("f(1) == [2]", "[Fraction(4, 2)]", "[Fraction(5, 2)]"),
        ("f(1) == 0.1", "0.1", "Decimal('0.1')"),
        ("math.isclose(f(1), 0.1)", "Decimal('0.1')", "'0.1'"),
        ("f(1) is True", "True", "1"),
    ],
)
async def test_a_value_passes_if_the_assertion_holds_under_plain_python(test, passes, fails):
    program = "from decimal import Decimal\nfrom fractions import Fraction\ndef f(n): return "
    assert await rewards_of({"prompt": "f", "tests": [f"assert {test}"]}, program + passes, program + fails) == [1, 0]


def test_a_row_that_nothing_can_pass_is_bad_and_a_function_with_a_built_in_name_is_named():
    task = job_of("sandbox.output_kb=1", task="code").task
    with pytest.raises(ValueError, match=r"sandbox\.output_kb"):
        task.validate({"prompt": "Print.", "tests": [{"input": "", "output": "1" * 1025}]})
    row = {"prompt": "The sum of the common divisors.", "tests": ["assert sum(10, 15) == 6"]}
    (asked,) = task.first_prompts(row)["policy"]
    assert "The tests call sum." in asked["content"]


CHECKED = {  # In HumanEval's layout, with the kinds of assert that it has.
    "task_id": "Made/0",
    "prompt": 'import math\n\ndef half(n):\n    return n / 2\n\ndef double(n):\n    """Twice n."""\n',
    "entry_point": "double",
    "test": "def check(candidate):\n    import random\n    assert True\n    assert candidate(4321) == 8642, 'why'\n"
    "    assert abs(candidate(0.1) - 0.2) < 1e-6\n    for _ in range(20):\n        n = random.randint(1, 999)\n"
    "        found = candidate(n)\n        assert half(found) == n\n",
}


async def test_a_check_function_is_graded_out_of_the_candidates_reach():
    others = {"honest": HONEST, "body": "    return math.fsum([n, n])", "a third right": "def double(n): return 8642"}
    programs = CHEATS | others | {"searches for the answer": SEARCH}
    rewards = dict(
        zip(programs, await rewards_of(CHECKED, *programs.values(), words=["sandbox.timeout_s=2"]), strict=True)
    )
    assert rewards == dict.fromkeys(programs, 0) | {"honest": 1, "body": 1, "a third right": 1 / 3}


async def test_a_check_may_join_calls_by_and_or_fail_by_assert_false():
    test = "def check(f):\n    assert f(1) == 2 and f(2) == 4\n    if f(3) != 6:\n        assert False\n"
    wrong_at_three = "def double(n): return 2 * n * (n < 3)"
    assert await rewards_of(CHECKED | {"test": test}, HONEST, wrong_at_three, words=["sandbox.timeout_s=2"]) == [1, 0.5]
