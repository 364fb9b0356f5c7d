"""Parses a row's hidden tests into cases. Each case separates what the program is given from what it must produce.

The candidate, which is the policy's program, never shares a sandbox with an expected value, and so cannot read it.
"""

import ast
import builtins
import json
import math
from dataclasses import dataclass
from typing import Any

from raylrl import Row

EXPECTED_FORM = "expected `assert CALL == LITERAL`, or an object with input and output"
# What `ast.parse` and `ast.literal_eval` may raise, and the AttributeError for a test that is not text.
PARSING_ERRORS = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError, AttributeError)


@dataclass(frozen=True)
class CallCase:
    """A test such as `assert add(1, 2) == 3`, as in MBPP: an expression, and the value that it must have."""

    expression: str
    expected: Any
    tolerances: dict[str, float] | None = None
    """The keyword arguments for `math.isclose`, if the test uses that. None means that the values must be equal."""

    @property
    def expression_to_evaluate(self) -> str:
        """The expression for the sandbox to evaluate.

        `isclose` takes any real number, such as a Decimal that equals no float. `fsum` takes the same numbers, and
        turns them into a float, which can leave the sandbox.
        """
        if self.tolerances is None:
            return self.expression
        return f"__import__('math').fsum([{self.expression}])"

    def accepts(self, value: Any) -> bool:
        """Returns whether `value`, which the expression had in the sandbox, passes the test."""
        if self.tolerances is None:
            return bool(value == self.expected)
        return math.isclose(value, self.expected, **self.tolerances)


@dataclass(frozen=True)
class StdioCase:
    """A test of a whole program: its standard input, and the output that it must print."""

    stdin: str
    expected: str


@dataclass(frozen=True)
class CheckCase:
    """A test in HumanEval's form, which is Python code that defines `check(candidate)`."""

    problem: str
    """The code that begins the function, which the candidate completes."""
    test: str
    name: str
    """The name of the function that is passed to `check`."""


Case = CallCase | StdioCase | CheckCase


def parse_test_cases(row: Row) -> list[Case]:
    """Returns the cases from every column that holds tests. Raises `ValueError` if there are none, or one is bad."""
    cases: list[Case] = []
    for column in ("test_list", "tests"):
        if row.get(column):
            cases += _cases_in_column(column, row[column])
    if row.get("entry_point") and row.get("test"):
        cases.append(_parse_check_case(row))
    if not cases:
        # If the row has neither column, this raises a `KeyError`, which the user sees as a missing column `tests`.
        tests = row["tests"] if row.get("test_list") is None else row["test_list"]
        raise ValueError(f"tests is {tests!r:.60}; expected a list of at least one test")
    return cases


def setup_code_of(row: Row) -> str:
    """Returns the code that must run before the row's tests: their imports, and then any set-up."""
    imports = row.get("test_imports") or []
    import_lines = [imports] if isinstance(imports, str) else list(imports)
    setup_blocks = [row[column] for column in ("setup", "test_setup_code") if row.get(column)]
    return "\n".join([*import_lines, "\n".join(setup_blocks)])


def names_that_tests_call(cases: list[Case]) -> list[str]:
    """Returns the names of the functions and classes that the tests expect the candidate to define."""
    names = set()
    for case in cases:
        if isinstance(case, CheckCase):
            names.add(case.name)
        elif isinstance(case, CallCase):
            calls = _calls_in(ast.parse(case.expression))
            candidates_calls = [call for call in calls if not _is_built_in(call)]
            # In a test such as `assert sum(1, 2) == 3`, every call has a built-in name. The candidate must then define
            # the innermost of them.
            if not candidates_calls:
                candidates_calls = calls[-1:]
            names |= {call.func.id for call in candidates_calls if isinstance(call.func, ast.Name)}
    return sorted(names)


def _cases_in_column(column: str, tests: Any) -> list[Case]:
    if isinstance(tests, str):  # The text is either a JSON list in a table's cell, or lines of asserts.
        tests = json.loads(tests) if tests.lstrip().startswith("[") else [tests]
    if not isinstance(tests, list):
        raise ValueError(f"{column} is {tests!r:.60}; expected a list of at least one test")
    cases = []
    for test in tests:
        cases += _cases_in_test(test)
    return cases


def _cases_in_test(test: Any) -> list[Case]:
    """Returns the cases in one entry of a list of tests: an object with input and output, or a text of asserts."""
    if isinstance(test, dict) and isinstance(test.get("input"), str) and isinstance(test.get("output"), str | int):
        return [StdioCase(stdin=test["input"], expected=str(test["output"]))]
    try:
        statements = ast.parse(test.strip()).body
        return [_parse_call_case(statement) for statement in statements]
    except PARSING_ERRORS:
        raise ValueError(f"a test is {test!r:.80}; {EXPECTED_FORM}") from None


def _parse_check_case(row: Row) -> CheckCase:
    case = CheckCase(problem=str(row["prompt"]), test=str(row["test"]), name=str(row["entry_point"]).strip())
    try:
        ast.parse(case.problem)
        test_statements = ast.parse(case.test).body
    except SyntaxError as error:
        raise ValueError(f"with an entry_point, prompt and test must both be Python: {error.msg}") from None
    defined_functions = [statement.name for statement in test_statements if isinstance(statement, ast.FunctionDef)]
    if "check" not in defined_functions or not case.name.isidentifier():
        raise ValueError("test must define check(candidate), and entry_point must name a function")
    return case


def _parse_call_case(statement: ast.stmt) -> CallCase:
    """Splits an assert into an expression for the sandbox, and a literal to compare its value with outside.

    An assert that leaves any comparison to the sandbox is refused, as the candidate could make that come out true.
    """
    if not isinstance(statement, ast.Assert):
        raise ValueError(EXPECTED_FORM)
    match statement.test:
        # assert math.isclose(CALL, LITERAL, rel_tol=...)
        case ast.Call(
            func=ast.Name("isclose") | ast.Attribute(attr="isclose"), args=[call, literal], keywords=keywords
        ):
            tolerances = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
            case = CallCase(ast.unparse(call), _literal_value(literal), tolerances)
            case.accepts(0)  # This raises unless the literal and the tolerances are numbers.
        # assert CALL is None, or True, or False
        case ast.Compare(left=call, ops=[ast.Is()], comparators=[ast.Constant(True | False | None as constant)]):
            case = CallCase(f"({ast.unparse(call)}) is {constant}", expected=True)
        # assert CALL == LITERAL, or the other way round
        case ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right]):
            call = left if _calls_in(left) else right
            literal = right if call is left else left
            case = CallCase(ast.unparse(call), _literal_value(literal))
        # assert not CALL. "not not" gives the truth value, as `bool(...)` would, but the candidate cannot redefine it.
        case ast.UnaryOp(op=ast.Not(), operand=call):
            case = CallCase(f"not not ({ast.unparse(call)})", expected=False)
        # assert CALL
        case call:
            case = CallCase(f"not not ({ast.unparse(call)})", expected=True)

    has_comparison = any(isinstance(node, ast.Compare) for node in ast.walk(call))
    # An expression such as `all(...)` or `is_equal(f(2), 4)` may compare values without a comparison operator.
    may_hide_comparison = isinstance(case.expected, bool) and not _only_calls_candidate(call)
    if has_comparison or may_hide_comparison:
        raise ValueError(EXPECTED_FORM)
    return case


def _only_calls_candidate(expression: ast.expr) -> bool:
    """Returns whether the expression is one call of the candidate, unlike `all(...)` and `check(f(2), 4)`."""
    if not isinstance(expression, ast.Call) or _is_built_in(expression):
        return False
    for argument in [*expression.args, *expression.keywords]:
        if not all(_is_built_in(call) for call in _calls_in(argument)):
            return False
    return True


def _is_built_in(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) and hasattr(builtins, call.func.id)


def _literal_value(expression: ast.expr) -> Any:
    """Returns the value of a literal, or of `set(LITERAL)`."""
    match expression:
        case ast.Call(func=ast.Name("set"), args=[items], keywords=[]):
            return set(ast.literal_eval(items))
    return ast.literal_eval(expression)


def _calls_in(tree: ast.AST) -> list[ast.Call]:
    """Returns every call within the tree, the outermost first."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
