"""Tells whether code that sets an alarm has a fallback for a thread, where Python refuses that with a `ValueError`.

A call's result cannot tell: many tools catch every error, and return a message in place of doing their work.
"""

import ast
import functools
import linecache
from collections.abc import Iterable
from types import FrameType

CATCH_ALL = {"Exception", "BaseException"}
OF_SIGNALS = {"signal", "getsignal", "alarm", "setitimer", "siginterrupt"}
STEPS = (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return)


def has_fallback(frames: Iterable[tuple[FrameType, int]]) -> bool:
    """Whether the block that would catch the error skips nothing but the alarm. The innermost frame comes first."""
    for frame, line in frames:
        source = "".join(linecache.getlines(frame.f_code.co_filename))
        for block in _blocks_around(source, line):
            for caught, handler in _handlers_of(block):
                if "ValueError" in caught or caught & CATCH_ALL:
                    return _skips_no_work(block.body, handler, line if "ValueError" in caught else None)
    return False


@functools.lru_cache(maxsize=256)
def _blocks_around(source: str, line: int) -> list[ast.Try | ast.With]:
    """Those within the line's function, the innermost first."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has been edited.
        return []
    blocks: list[ast.Try | ast.With] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _holds(node.body, line):
            blocks.clear()
        elif isinstance(node, ast.Try | ast.With) and _holds(node.body, line):
            blocks.insert(0, node)
    return blocks


def _handlers_of(block: ast.Try | ast.With) -> list[tuple[set[str], list[ast.stmt]]]:
    """Each with the names of the errors that it catches."""
    if isinstance(block, ast.With):
        managers = [_names_in(item.context_expr) for item in block.items]
        return [(names, []) for names in managers if "suppress" in names]
    return [(_names_in(handler.type) if handler.type else CATCH_ALL, handler.body) for handler in block.handlers]


def _skips_no_work(body: list[ast.stmt], handler: list[ast.stmt], expected_at: int | None) -> bool:
    """`expected_at` is the line that fails, if the handler names the error. A helper there may set the alarm."""
    if isinstance(handler[-1] if handler else None, ast.Raise):
        return False
    repeated = {ast.dump(node) for node in _nodes_in(handler) if isinstance(node, ast.expr)}
    for step in _nodes_in(body):
        if not isinstance(step, STEPS) or step.value is None or ast.dump(step.value) in repeated:
            continue
        is_of_signals = isinstance(step.value, ast.Call) and bool(_names_in(step.value.func) & OF_SIGNALS)
        is_flag = isinstance(step, ast.Assign) and isinstance(getattr(step.value, "value", None), bool)
        is_helper = isinstance(step, ast.Expr) and expected_at is not None and _holds([step], expected_at)
        if not (is_of_signals or is_flag or is_helper):
            return False
    return True


def _holds(statements: list[ast.stmt], line: int) -> bool:
    return statements[0].lineno <= line <= (statements[-1].end_lineno or 0)


def _nodes_in(statements: list[ast.stmt]) -> list[ast.AST]:
    return [node for statement in statements for node in ast.walk(statement)]


def _names_in(expression: ast.expr) -> set[str]:
    return {getattr(node, "attr", getattr(node, "id", "")) for node in ast.walk(expression)}
