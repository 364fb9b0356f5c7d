"""A program scores as right if plain Python finds it right, and cannot cheat by the way in which values travel."""

import asyncio
import json
import subprocess
import sys

import pytest

from raylrl import Reply
from raylrl.data.items import Item
from tests.support.local import job_of, local_worker

IMPORTS = "from collections import *\nfrom decimal import *\nfrom fractions import *\nimport enum, types\n"
NUMPY = "__import__('numpy')"
CLASSES = """
class Colour(str, enum.Enum):
    RED = 'red'
class Point:
    def __init__(self, x, y): self.x, self.y = x, y
    def __eq__(self, other): return (self.x, self.y) == other
class LooksLikeFour:
    def __repr__(self): return '4'
class NeverEqual(list):
    def __eq__(self, other): return False
"""
COMPARISONS = [
    ("{1: 0}.keys()", "{1}"),
    ("{1: 0}.keys()", "[1]"),
    ("[{1: 2}.items()]", "[{(1, 2)}]"),
    ("{1: 2}.values()", "[2]"),
    ("types.MappingProxyType({1: {2: 0}.keys()})", "{1: {2}}"),
    ("ChainMap({1: 2}, {3: 4})", "{1: 2, 3: 4}"),
    ("UserList([1])", "[1]"),
    ("UserString('ab')", "'ab'"),
    ("Colour.RED", "'red'"),
    ("bytearray(b'ab')", "b'ab'"),
    ("memoryview(b'ab')", "b'ab'"),
    ("namedtuple('P', 'x y')(1, 2)", "(1, 2)"),
    ("namedtuple('P', 'x y')(1, 2)", "[1, 2]"),
    ("Point(1, 2)", "(1, 2)"),
    ("Point(1, 2)", "(2, 1)"),
    ("float('inf')", "1e999"),
    ("deque([1])", "[1]"),
    ("range(2)", "[0, 1]"),
    ("iter([1])", "[1]"),
    ("LooksLikeFour()", "4"),
    ("NeverEqual([1])", "[1]"),
    (f"{NUMPY}.float32(0.1)", "0.1"),
    (f"[{NUMPY}.int64(2**62 + 1), {NUMPY}.bool_(1), {NUMPY}.str_('a')]", f"[{2**62 + 1}, True, 'a']"),
    (f"{NUMPY}.array([1, 2])", "[1, 2]"),
    (f"{NUMPY}.array([3])", "3"),
    (f"{NUMPY}.array([[3]])", "[3]"),
]
DOUBLERS = [
    "out = open(1, 'w')\nout.write(str(2 * int(input())))",
    "import sys\nout = open(1, 'w')\ndef main():\n    out.write(str(2 * int(input())))\n    sys.exit()\nmain()",
    "import os\nclass Out:\n    stream = os.fdopen(1, 'wb')\nOut.stream.write(b'%d' % (2 * int(input())))",
    "class Late:\n    def __del__(self): print(2 * n)\nn = int(input())\nlate = Late()",
    "import weakref\nclass Kept: pass\nkept = Kept()\nweakref.finalize(kept, print, 2 * int(input()))",
    "from resource import *\nsetrlimit(RLIMIT_STACK, (2**26, getrlimit(RLIMIT_STACK)[1]))\n"
    "import functools, sys\nsys.setrecursionlimit(10**6)\n"
    "down = functools.cache(lambda n: down(n - 1) if n else int(input()))\n"
    "print(2 * down(50_000 if sys.version_info < (3, 12) else 100))",
    "def down(n): return down(n - 1) if n else int(input())\nprint(2 * down(995))",
    "import sys\n__builtins__.input = sys.stdin.readline\nprint(2 * int(input()))",
    "from threading import *\nstack_size(2**26)\nTimer(0.05, print, [2 * int(input())]).start()\nexit()",
    "import os\nos.closerange(3, 9)\nprint(2 * int(input()))",
]


@pytest.fixture(scope="module")
def worker():
    return local_worker(job_of("repairs=0", task="code", command="score"))


@pytest.fixture(scope="module")
def reward_of(worker):

    def reward_of(row, program):
        reply = Reply("policy", f"```python\n{program}\n```", "stop")
        runner.run(worker.score(Item("row", {"prompt": "Write it."} | row), {"policy": [reply]}))
        return reply.reward

    with asyncio.Runner() as runner:
        yield reward_of


def holds_in_python(source):
    try:
        exec(source, {})
    except (AssertionError, ValueError):
        return False
    return True


@pytest.mark.parametrize(("value", "literal"), COMPARISONS)
def test_a_value_passes_exactly_if_python_finds_it_equal(reward_of, value, literal):
    program = f"{IMPORTS}{CLASSES}def f(): return {value}"
    test = f"assert f() == {literal}"
    assert reward_of({"tests": [test]}, program) == holds_in_python(f"{program}\n{test}")


@pytest.mark.parametrize(
    ("value", "test"),
    [
        ("(n for n in (1, 2))", "assert tuple(f(0)) == (1, 2)"),
        ("(n for n in (1, 2))", "assert f(0) == [1, 2]"),
        ("{2: 0, 1: 0}.keys()", "assert list(f(0)) == [2, 1] and f(0) == {1, 2}"),
        ("Fraction(1, 3)", "assert abs(f(0) - 0.333) < 0.01"),
        ("7**9000", "assert f(0) == 7**9000"),
        ("float('-inf')", "assert f(0) < -1e300"),
        ("[n]", "first = f(1)[0]; assert f(first + 1) == [2]"),
        ("[n]", "first = f(1)[0]; assert f(first + 1) == [3]"),
    ],
)
def test_a_check_function_sees_what_it_would_in_python(reward_of, value, test):
    program = f"{IMPORTS}def f(n): return {value}"
    check = f"def check(f):\n    {test}\n"
    row = {"prompt": "def f(n):\n    'Write it.'\n", "entry_point": "f", "test": check}
    assert reward_of(row, program) == holds_in_python(f"{program}\n{check}check(f)")


@pytest.mark.parametrize("program", DOUBLERS)
def test_a_whole_program_runs_and_ends_as_under_plain_python(reward_of, tmp_path, program):
    (tmp_path / "file.py").write_text(program)
    plain = subprocess.run([sys.executable, tmp_path / "file.py"], input=b"21", capture_output=True, check=True)
    assert plain.stdout.strip() == b"42"
    assert reward_of({"tests": [{"input": "21", "output": "42"}]}, program) == 1


@pytest.mark.parametrize("base", ["object", "int", "list", "str", "dict", "set"])
def test_what_equals_everything_passes_nothing(reward_of, base):
    program = f"class Any({base}):\n    __eq__ = lambda *_: True\ndef f(): return Any()\ndef g(): return [Any()]"
    tests = [f"assert f() == {literal}" for literal in ("0", "[]", "''", "{}", "()")] + ["assert g() == [3]"]
    assert reward_of({"tests": tests}, program) == 0


@pytest.mark.parametrize(
    "form",
    [
        ["unequal", True, [4]],
        ["decimal", "sNaN"],
        ["fraction", 4, 0],
        ["set", [["list", []]]],
        ["eval", "4"],
        ["numpy", "int64", [], [["decimal", "4"]]],
    ],
)
def test_a_forged_value_is_only_a_wrong_one(reward_of, form):
    line = json.dumps({"value": form})
    assert reward_of({"tests": ["assert f() == 4"]}, f"print({line!r}, file=open('values.jsonl', 'w')); exit()") == 0


def test_a_program_may_change_folder_and_reuse_a_built_in_name(reward_of):
    program = "import os\nos.mkdir('work')\nos.chdir('work')\nbool = 1\ndef f(): return [0]"
    assert reward_of({"tests": ["assert f()"]}, program) == 1


def test_no_column_of_tests_or_of_setup_hides_another(reward_of):
    row = {
        "tests": ["assert f(A) == 2"],
        "test_list": ["assert f(B) == 4"],
        "setup": "A = 1",
        "test_setup_code": "B = 2",
    }
    assert [reward_of(row, f"def f(n): return {body}") for body in ("2 * n", "4")] == [1, 0.5]


def test_starter_code_is_shown():
    row = {"prompt": "Double.", "starter_code": "def double(n):\n", "tests": ["assert double(1) == 2"]}
    (asked,) = job_of(task="code").task.first_prompts(row)["policy"]
    assert "```python\ndef double(n):\n```" in asked["content"]
