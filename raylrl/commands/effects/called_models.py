"""Whether a user's own task may call a model, as far as its code tells."""

import ast
from collections.abc import Iterator

from raylrl.commands.effects.usage import is_our_task
from raylrl.config.kinds import leaves
from raylrl.tasks.job import Job

TAKE_A_NAME_FIRST = ("model", "scorer")
TAKE_A_MODEL_KEYWORD = ("judge", "grade", "compare")


def may_call(job: Job, name: str) -> bool:
    """True unless all of each user's task is in files that neither spell out the name nor compute a model's name."""
    for own in job.of_sources:
        if not is_our_task(own) and (_code_may_call(own, name) or _settings_name(own, name)):
            return True
    return False


def _code_may_call(job: Job, name: str) -> bool:
    module = job.spec.code.module
    if not isinstance(module.source, str) or _has_an_installed_base(job):
        return True
    sources: list[str | bytes] = [module.source]
    sources += [content for _, content in module.neighbours]
    for source in sources:
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError):  # Such a file cannot be imported either.
            continue
        for node in nodes:
            if isinstance(node, ast.Constant) and node.value == name:
                return True
            if any(not isinstance(argument, ast.Constant) for argument in _model_arguments(node)):
                return True
    return False


def _has_an_installed_base(job: Job) -> bool:
    """Whether the task inherits from a class that is neither raylrl's nor in the user's own files."""
    stems = {file.stem for file in job.spec.code.module.files}
    for base in type(job.task).__mro__[1:]:
        parts = base.__module__.split(".")
        if parts[0] not in ("raylrl", "builtins", "abc", "typing") and parts[-1] not in stems:
            return True
    return False


def _model_arguments(node: ast.AST) -> Iterator[ast.expr]:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return
    if node.func.attr in TAKE_A_NAME_FIRST:
        yield from node.args[:1]
        yield from (keyword.value for keyword in node.keywords)
    elif node.func.attr in TAKE_A_MODEL_KEYWORD:
        yield from (keyword.value for keyword in node.keywords if keyword.arg in ("model", None))


def _settings_name(job: Job, name: str) -> bool:
    """Whether the task's defaults have the model, or a setting has its name as a value."""
    if name in job.task.defaults(job.settings.profile).get("models", {}):
        return True
    return any(leaf.value == name for leaf in leaves(job.settings.model_dump(), type(job.settings)))
