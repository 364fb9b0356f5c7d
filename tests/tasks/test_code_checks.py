"""A `check` function gives the verdict that it gives in plain Python, though the program runs apart from it."""

import asyncio

import pytest

from raylrl import SandboxFailure
from raylrl.tasks.code.cases import parse_test_cases
from raylrl.tasks.code.grading import run_tests
from tests.support.local import context_of

PROBLEM = """
import collections, contextlib, dataclasses, datetime, enum, io
import numpy as np
@dataclasses.dataclass
class Node:
    value: int
    next: object = None
class Colour(enum.Enum):
    RED = 1
    BLUE = 2
class Refused(Exception): pass
def f(x):
    'Write it.'
"""
RAISES = "try: c(-1)\nexcept {}: pass\nelse: assert False"
CHECKS = [  # The check, the body of a right program, and that of a wrong one.
    ("assert all(c(i) == i + 1 for i in range(2000))", "return x + 1", "return min(x + 1, 1999)"),
    ("for i in range(12):\n  r = sorted(c(i))\n  assert r == [i]", "return [x]", "return [x % 11]"),
    ("a = [2, 1]; c(a); assert a == [1, 2]", "x.sort()", "return sorted(x)"),
    ("r = [1]; a = {0: r}; assert c(a) is r; assert r == [1, 2]", "x[0] += [2]; return x[0]", "return x[0] + [2]"),
    ("a = np.zeros(2); c(a); assert a.sum() == 2", "x += 1", "x = x + 1"),
    ("a = Node(1); c(a); assert a == Node(1, Node(2))", "x.next = Node(2)", "x.next = Node(3)"),
    ("assert c(float('inf')) == 1", "return x > 1e308", "return 0"),
    (RAISES.format("ValueError"), "raise UnicodeError", "raise KeyError"),
    (RAISES.format("Refused"), "raise Refused", "return"),
    ("try: assert c(1) == 0\nexcept ValueError as e: assert str(e) == 'no'", "raise ValueError('no')", "return 1"),
    ("assert c(3) == 3", "return np.array([x])", "return np.array([x, x])"),
    ("np.testing.assert_allclose(c(2), [[1, 0], [0, 1]])", "return np.eye(x)", "return np.ones((x, x))"),
    ("assert c(lambda n: n + 1) == 3", "return x(x(1))", "return x(1)"),
    ("assert c(1)(2) == 3", "return lambda n: n + x", "return lambda n: n"),
    ("q = c(1); q.append(2); assert q == collections.deque([1, 2])", "return collections.deque([x])", "return [x]"),
    ("assert c('aab').most_common(1) == [('a', 2)]", "return collections.Counter(x)", "return {}"),
    ("assert c(2) == datetime.date(2000, 1, 2)", "return datetime.date(2000, 1, x)", "return datetime.date.min"),
    ("assert c(1) is Colour.RED", "return Colour(x)", "return Colour.BLUE"),
    ("g = c(1); assert [next(g), next(g)] == [1, 1]", "while True: yield x", "yield x"),
    ("with contextlib.redirect_stdout(io.StringIO()) as o: c(1)\nassert o.getvalue() == '1\\n'", "print(x)", "pass"),
]
ANYTHING = "class Any:\n    __eq__ = __lt__ = __contains__ = lambda *_: True\n    __sub__ = lambda *_: 0\n"


def check_of(body):
    return "def check(c):\n" + "".join(f"    {line}\n" for line in body.splitlines())


@pytest.fixture(scope="module")
def passes():
    ctx = context_of()

    def passes(check, program):
        cases = parse_test_cases({"prompt": PROBLEM, "entry_point": "f", "test": check_of(check)})
        result = runner.run(run_tests(program, "", cases, ctx))
        return result.passed == result.total

    with asyncio.Runner() as runner:
        yield passes


@pytest.mark.parametrize(("check", "right", "wrong"), CHECKS)
def test_a_right_program_passes_and_a_wrong_one_fails(passes, check, right, wrong):
    exec(f"{PROBLEM}def f(x):\n    {right}\n{check_of(check)}check(f)", {"__name__": __name__})
    assert passes(check, f"def f(x):\n    {right}")
    assert not passes(check, f"def f(x):\n    {wrong}")


@pytest.mark.parametrize("keyword", ["function", "operation", "self"])
def test_a_check_may_pass_a_keyword_that_the_link_itself_uses(passes, keyword):
    assert passes(f"assert c({keyword}=1) == 2", f"def f({keyword}):\n    return {keyword} + 1")


@pytest.mark.parametrize(
    ("check", "program"),
    [
        ("try: c(1)\nexcept BaseException: pass", "def f(x): exit()"),
        ("assert all(map(lambda n: c(n) == n, range(3)))", "def f(x): raise StopIteration"),
        ("assert c(1) == Node(1)", f"{ANYTHING}Any.__name__ = Any.__qualname__ = 'Node'\ndef f(x): return Any()"),
        ("assert abs(c(1) - 3) < 1", f"{ANYTHING}def f(x): return Any()"),
        ("assert c(1).startswith('a')", f"{ANYTHING}Any.startswith = Any.__eq__\ndef f(x): return Any()"),
        ("assert 3 in c(1)", f"{ANYTHING}def f(x): return Any()"),
        ("assert c(1) == 3", f"{ANYTHING}def f(x): return np.array([Any()])"),
        ("assert c(1) == 3", "def f(x): raise NameError('x')"),
    ],
)
def test_the_program_does_not_decide_the_verdict(passes, check, program):
    assert not passes(check, program)


@pytest.mark.parametrize(
    ("check", "named"),
    [
        ("assert c(n for n in [1]) == 1", "generator"),
        ("assert c(io.StringIO()) == 1", "StringIO"),
        ("assert c(1) == helper(1)", "helper"),
        ("assert 1 + 1 == 2", "never calls"),
    ],
)
def test_a_check_that_cannot_be_graded_is_refused_by_name(passes, check, named):
    with pytest.raises(SandboxFailure, match=named):
        passes(check, "def f(x): return 1\ndef helper(x): return 1")
