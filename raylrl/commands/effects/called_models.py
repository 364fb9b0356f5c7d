"""Tells whether a user's own task may call a model of a given name, by reading the task's source code.

A *job* is a task with its settings. Each source of rows may have a task of its own, and so has a job of its own.
"""

import ast
from collections.abc import Iterator

from raylrl.commands.effects.usage import is_built_in_task
from raylrl.config.kinds import setting_leaves
from raylrl.tasks.job import Job

# These are the methods of a task's context that reach a model, as in ctx.model("critic") or ctx.judge(model="critic").
METHODS_TAKING_A_NAME_FIRST = ("model", "scorer")
METHODS_TAKING_A_MODEL_KEYWORD = ("judge", "grade", "compare")
# A base class from one of these packages is assumed to call no model that the user's own code or settings do not name.
PACKAGES_THAT_CALL_NO_OTHER_MODEL = ("raylrl", "builtins", "abc", "typing")


def user_task_may_call(job: Job, model_name: str) -> bool:
    """Returns False only if it is certain that none of the user's tasks in this job calls the model."""
    for source_job in job.source_jobs:
        if is_built_in_task(source_job):
            continue
        if _code_may_call(source_job, model_name) or _settings_mention(source_job, model_name):
            return True
    return False


def _code_may_call(job: Job, model_name: str) -> bool:
    """Returns whether the task's files contain the model's name as a string, or compute some model's name.

    It also returns True if some of the task's code cannot be read here.
    """
    module = job.spec.code.module  # This is the task's own file, with the user's files that it imports.
    # An installed or a pickled task has no source text.
    if not isinstance(module.source, str) or _has_an_installed_base_class(job):
        return True
    source_texts: list[str | bytes] = [module.source]
    source_texts += [content for _file_name, content in module.neighbours]  # The files beside it that it imports.
    for source_text in source_texts:
        try:
            syntax_tree = ast.parse(source_text)
        except (SyntaxError, ValueError):  # A file that does not parse cannot be imported, so it calls nothing.
            continue
        for node in ast.walk(syntax_tree):
            spells_out_the_name = isinstance(node, ast.Constant) and node.value == model_name
            computes_a_name = any(not isinstance(argument, ast.Constant) for argument in _model_arguments(node))
            if spells_out_the_name or computes_a_name:
                return True
    return False


def _has_an_installed_base_class(job: Job) -> bool:
    """Returns whether the task inherits from a class that is neither raylrl's nor in the user's own files."""
    user_module_names = {file.stem for file in job.spec.code.module.files}
    _task_class, *base_classes = type(job.task).__mro__
    for base_class in base_classes:
        package = base_class.__module__.partition(".")[0]
        module_name = base_class.__module__.rpartition(".")[2]
        if package not in PACKAGES_THAT_CALL_NO_OTHER_MODEL and module_name not in user_module_names:
            return True
    return False


def _model_arguments(node: ast.AST) -> Iterator[ast.expr]:
    """Yields the arguments that may hold a model's name, if `node` calls one of the methods that reach a model."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return
    method_name = node.func.attr
    if method_name in METHODS_TAKING_A_NAME_FIRST:
        yield from node.args[:1]
        for keyword in node.keywords:
            yield keyword.value
    elif method_name in METHODS_TAKING_A_MODEL_KEYWORD:
        for keyword in node.keywords:
            if keyword.arg == "model" or keyword.arg is None:  # None stands for **kwargs.
                yield keyword.value


def _settings_mention(job: Job, model_name: str) -> bool:
    """Returns whether the task's defaults have the model, or whether any setting has its name as a value."""
    if model_name in job.task.defaults(job.settings.profile).get("models", {}):
        return True
    setting_values = [leaf.value for leaf in setting_leaves(job.settings.model_dump(), type(job.settings))]
    return model_name in setting_values
