"""Hidden tests, each split into what the candidate is given and what it must produce."""

import ast
import builtins
import json
import math
from dataclasses import dataclass
from typing import Any

from raylrl import Row

EXPECTED = "expected `assert CALL == LITERAL`, or an object with input and output"
NOT_A_LITERAL = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError)


@dataclass(frozen=True)
class Call:
    expression: str
    expected: Any
    tolerances: dict[str, float] | None = None
    """For `math.isclose`."""

    @property
    def to_evaluate(self) -> str:
        """`isclose` takes any real number, such as a Decimal that equals no float. So does `fsum`, which gives one."""
        return self.expression if self.tolerances is None else f"__import__('math').fsum([{self.expression}])"

    def accepts(self, value: Any) -> bool:
        if self.tolerances is None:
            return bool(value == self.expected)
        return math.isclose(value, self.expected, **self.tolerances)


@dataclass(frozen=True)
class Exchange:
    """For a whole program: its standard input and output."""

    given: str
    expected: str


@dataclass(frozen=True)
class Check:
    """HumanEval's form: `test` defines `check(candidate)`, for the function `name` that `problem` begins."""

    problem: str
    test: str
    name: str


Case = Call | Exchange | Check


def cases_of(row: Row) -> list[Case]:
    """From every column that holds tests."""
    cases: list[Case] = []
    for column in ("test_list", "tests"):
        if row.get(column):
            cases += _listed(column, row[column])
    if row.get("entry_point") and row.get("test"):
        cases.append(_check(row))
    if not cases:
        tests = row["tests"] if row.get("test_list") is None else row["test_list"]
        raise ValueError(f"tests is {tests!r:.60}; expected a list of at least one test")
    return cases


def _listed(column: str, tests: Any) -> list[Case]:
    if isinstance(tests, str):  # JSON in a table's cell, or lines of asserts.
        tests = json.loads(tests) if tests.lstrip().startswith("[") else [tests]
    if not isinstance(tests, list):
        raise ValueError(f"{column} is {tests!r:.60}; expected a list of at least one test")
    cases = []
    for test in tests:
        cases += _cases(test)
    return cases


def setup_of(row: Row) -> str:
    imports = row.get("test_imports") or []
    lines = [imports] if isinstance(imports, str) else list(imports)
    code = [row[column] for column in ("setup", "test_setup_code") if row.get(column)]
    return "\n".join([*lines, "\n".join(code)])


def called_names(cases: list[Case]) -> list[str]:
    names = {it.name for it in cases if isinstance(it, Check)}
    for calls in (_calls_in(ast.parse(it.expression)) for it in cases if isinstance(it, Call)):
        # A test that calls only built-in names means the innermost to be the candidate's own.
        own = [it for it in calls if not _is_built_in(it)] or calls[-1:]
        names |= {it.func.id for it in own if isinstance(it.func, ast.Name)}
    return sorted(names)


def _check(row: Row) -> Check:
    check = Check(str(row["prompt"]), str(row["test"]), str(row["entry_point"]).strip())
    try:
        ast.parse(check.problem)
        defined = [it.name for it in ast.parse(check.test).body if isinstance(it, ast.FunctionDef)]
    except SyntaxError as error:
        raise ValueError(f"with an entry_point, prompt and test must both be Python: {error.msg}") from None
    if "check" not in defined or not check.name.isidentifier():
        raise ValueError("test must define check(candidate), and entry_point must name a function")
    return check


def _cases(test: Any) -> list[Case]:
    if isinstance(test, dict) and isinstance(test.get("input"), str) and isinstance(test.get("output"), str | int):
        return [Exchange(test["input"], str(test["output"]))]
    try:
        return [_call(it) for it in ast.parse(test.strip()).body]
    except (*NOT_A_LITERAL, AttributeError):
        raise ValueError(f"a test is {test!r:.80}; {EXPECTED}") from None


def _call(statement: ast.stmt) -> Call:
    """Only a literal can be compared outside the candidate, which could answer any comparison made beside it."""
    match statement:
        case ast.Assert(ast.Call(ast.Name("isclose") | ast.Attribute(attr="isclose"), [call, literal], keywords)):
            tolerances = {str(it.arg): ast.literal_eval(it.value) for it in keywords}
            (case := Call(ast.unparse(call), _literal(literal), tolerances)).accepts(
                0
            )  # Raises unless all are numbers.
        case ast.Assert(ast.Compare(call, [ast.Is()], [ast.Constant(True | False | None as constant)])):
            case = Call(f"({ast.unparse(call)}) is {constant}", True)
        case ast.Assert(ast.Compare(left, [ast.Eq() | ast.Is()], [right])):
            call, literal = (left, right) if _calls_in(left) else (right, left)
            case = Call(ast.unparse(call), _literal(literal))
        case ast.Assert(ast.UnaryOp(ast.Not(), call)):
            case = Call(f"not not ({ast.unparse(call)})", False)
        case ast.Assert(call):
            case = Call(f"not not ({ast.unparse(call)})", True)
        case _:
            raise ValueError(EXPECTED)
    if any(isinstance(it, ast.Compare) for it in ast.walk(call)) or (isinstance(case.expected, bool) and _judges(call)):
        raise ValueError(EXPECTED)
    return case


def _judges(node: ast.expr) -> bool:
    """Whether it does more than call the candidate, as `all(...)` and `check(f(2), 4)` do."""
    if not isinstance(node, ast.Call) or _is_built_in(node):
        return True
    return not all(_is_built_in(it) for argument in [*node.args, *node.keywords] for it in _calls_in(argument))


def _is_built_in(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) and hasattr(builtins, call.func.id)


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("set"), [items], []):
            return set(ast.literal_eval(items))
    return ast.literal_eval(node)


def _calls_in(node: ast.AST) -> list[ast.Call]:
    return [it for it in ast.walk(node) if isinstance(it, ast.Call)]
