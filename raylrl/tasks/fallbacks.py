"""Reads a user's source code to tell whether code that sets an alarm can do its work without that alarm.

raylrl runs a user's code in a thread, where `signal.signal` raises `ValueError`. Code has a fallback if catching that
error skips nothing but the alarm, and it may then stay in its thread:

    try:
        signal.signal(signal.SIGALRM, on_timeout)
        signal.alarm(5)
    except ValueError:
        pass
    return solve(problem)

If `solve` were called inside the `try`, the error would skip the work, and raylrl would have to run the call again on
the main thread of another process. The source has to be read because a call's result does not show which case it is:
many tools catch every error, and return a message in place of their work.
"""

import ast
import functools
import linecache
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

CATCH_ALL_ERRORS = {"Exception", "BaseException"}
SIGNAL_FUNCTIONS = {"signal", "getsignal", "alarm", "setitimer", "siginterrupt"}
STATEMENTS_WITH_A_VALUE = (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return)


class _Handler(NamedTuple):
    """An `except` clause, or a `contextlib.suppress`, which has an empty body."""

    caught_names: set[str]
    body: list[ast.stmt]


def works_without_alarm(frames: Iterable[tuple[FrameType, int]]) -> bool:
    """Returns whether the block that would catch a `ValueError` skips nothing but the alarm.

    `frames` holds each frame of the call with its current line, the innermost first.
    """
    for frame, line in frames:
        source = "".join(linecache.getlines(frame.f_code.co_filename))
        for block in _blocks_around(source, line):
            for handler in _handlers_of(block):
                if "ValueError" in handler.caught_names:
                    return _skips_no_work(block.body, handler.body, line_expected_to_fail=line)
                if handler.caught_names & CATCH_ALL_ERRORS:
                    return _skips_no_work(block.body, handler.body, line_expected_to_fail=None)
    return False


@functools.lru_cache(maxsize=256)
def _blocks_around(source: str, line: int) -> list[ast.Try | ast.With]:
    """Returns the `try` and `with` blocks that enclose a line within its own function, the innermost first."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has been edited since it was loaded.
        return []
    blocks: list[ast.Try | ast.With] = []
    for node in ast.walk(tree):  # An outer node comes before the nodes within it.
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _contains_line(node.body, line):
            blocks.clear()  # A block around a function's definition catches nothing that its calls raise.
        elif isinstance(node, ast.Try | ast.With) and _contains_line(node.body, line):
            blocks.insert(0, node)
    return blocks


def _handlers_of(block: ast.Try | ast.With) -> list[_Handler]:
    """Returns the block's handlers, in the order in which they are written."""
    handlers = []
    if isinstance(block, ast.With):
        for item in block.items:
            names = _names_in(item.context_expr)
            if "suppress" in names:
                handlers.append(_Handler(names, body=[]))
    else:
        for clause in block.handlers:
            names = _names_in(clause.type) if clause.type else CATCH_ALL_ERRORS
            handlers.append(_Handler(names, clause.body))
    return handlers


def _skips_no_work(block_body: list[ast.stmt], handler_body: list[ast.stmt], line_expected_to_fail: int | None) -> bool:
    """Returns whether all that the block does is either about the alarm, or done again by the handler.

    `line_expected_to_fail` is the block's line that is running now. It is given only if the handler names
    `ValueError`, which shows that the author foresaw the error. A call on that line whose result is unused is then
    assumed to be a helper that only sets the alarm.
    """
    if handler_body and isinstance(handler_body[-1], ast.Raise):  # The handler gives up, so the work is not done.
        return False
    handlers_expressions = {ast.dump(node) for node in _nodes_in(handler_body) if isinstance(node, ast.expr)}
    for statement in _nodes_in(block_body):
        if not isinstance(statement, STATEMENTS_WITH_A_VALUE) or statement.value is None:
            continue
        # The handler evaluates the same expression, such as `solve(problem)`, so this work is not skipped.
        if ast.dump(statement.value) in handlers_expressions:
            continue
        if not _is_about_the_alarm(statement, line_expected_to_fail):
            return False
    return True


def _is_about_the_alarm(statement: ast.stmt, line_expected_to_fail: int | None) -> bool:
    """Returns whether the statement only calls the signal module, sets a flag, or calls the alarm's helper."""
    value = getattr(statement, "value", None)
    if isinstance(value, ast.Call) and _names_in(value.func) & SIGNAL_FUNCTIONS:
        return True
    if isinstance(statement, ast.Assign):  # As in `has_alarm = True`.
        return isinstance(value, ast.Constant) and isinstance(value.value, bool)
    if isinstance(statement, ast.Expr) and line_expected_to_fail is not None:
        return _contains_line([statement], line_expected_to_fail)
    return False


def _contains_line(statements: list[ast.stmt], line: int) -> bool:
    first_line = statements[0].lineno
    last_line = statements[-1].end_lineno or 0
    return first_line <= line <= last_line


def _nodes_in(statements: list[ast.stmt]) -> list[ast.AST]:
    """Returns the statements and every node within them."""
    nodes: list[ast.AST] = []
    for statement in statements:
        nodes += ast.walk(statement)
    return nodes


def _names_in(expression: ast.expr) -> set[str]:
    """Returns the variables and attributes that an expression mentions, such as "signal" and "alarm"."""
    names = set()
    for node in ast.walk(expression):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Name):
            names.add(node.id)
    return names
