"""What a task does not read. With several sources, a setting is read if the task of any source reads it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raylrl.commands.effects.row_rules import holds_for_the_rows
from raylrl.commands.effects.usage import Usage, is_our_task, is_under
from raylrl.config.data import EVAL, TRAIN
from raylrl.config.settings import Settings
from raylrl.conversation.turns import ATTACHMENT_KEYS
from raylrl.data.columns import COMMON, SHAREGPT
from raylrl.tasks.built_in import is_defined_by_user
from raylrl.tasks.job import Job
from raylrl.tasks.unread import Unread, keys_of

SANDBOX_LIMITS = keys_of("sandbox", "timeout_s memory_mb output_kb files_mb processes")
# What the readers and the built-in tasks look for in a row, beyond the `columns` of a task.
BESIDE_A_PROMPT = (
    "system",
    "system_prompt",
    "history",
    "tools",
    "functions",
    "chat_template_kwargs",
    "enable_thinking",
)
ALPACA_QUESTIONS, ALPACA_ANSWERS = ("instruction", "query"), ("output", "response")
OTHER_COLUMNS = (
    *(*COMMON, SHAREGPT, *BESIDE_A_PROMPT, *ALPACA_QUESTIONS, "input", "role", "content", "turn"),
    *("answer", "solution", "reference", "ground_truth", "canonical_solution", "code"),
    *("conversation_id", "question_id", "info"),
)


def task_rules(usage: Usage) -> Iterator[Unread]:
    job = usage.job
    rules_of_sources = []
    for key in job.settings.data.sources(TRAIN, EVAL) or [TRAIN]:
        rules = list(_rules_of(job.of(key), usage))
        rules_of_sources.append((job.of(key), rules))
        if key not in (TRAIN, EVAL):
            yield from _for_source(key, rules, job)

    for _, rules in rules_of_sources:
        for rule in rules:
            keys = []
            for key in rule.keys:
                if not any(_reads(own, own_rules, key, job) for own, own_rules in rules_of_sources):
                    keys.append(key)
            yield replace(rule, keys=keys)


def _reads(own: Job, own_rules: list[Unread], key: str, job: Job) -> bool:
    """Whether one source's job reads the run's `key`. A source with another task gets none of the run's task's own."""
    section = key.partition(".")[0]
    is_shared = section in Settings.model_fields and section != "prompts"
    if own.spec.code != job.spec.code and not is_shared:
        return False
    return not any(is_under(key, rule.keys) for rule in own_rules)


def _for_source(source: str, rules: list[Unread], job: Job) -> Iterator[Unread]:
    """The rules for a source's own keys. An evaluation set inherits those of the training source of its name."""
    if source.replace(TRAIN, EVAL, 1) in job.settings.data.sources(EVAL) and source.startswith(TRAIN):
        return
    for rule in rules:
        keys = [f"{source}.{key.removeprefix('data.')}" for key in rule.keys]
        yield Unread(keys, rule.refusal, [*rule.causes, source])


def _rules_of(job: Job, usage: Usage) -> Iterator[Unread]:
    # A user's subclass of a built-in task may read what that task does not.
    if is_our_task(job) or is_defined_by_user(job.task, "unread_settings"):
        yield from (rule for rule in job.task.unread_settings(usage.command) if holds_for_the_rows(rule, usage))
    if not is_our_task(job):
        return
    name = job.spec.code.name
    if not job.task.uses_sandbox:
        refusal = f"task={name} runs nothing in the sandbox, and your own functions are not confined. Leave it out."
        yield Unread(SANDBOX_LIMITS, refusal)
    if name == "environment" and not job.settings.is_offline:
        refusal = "an environment's prompt comes from its reset, and is not measured. Set models.policy.max_model_len."
        yield Unread(["data.max_prompt_tokens"], refusal, ["task"])
    if not job.roles.uses_sandbox:
        yield Unread(["sandbox"])
    if not any(model.url for model in job.settings.models.values()):
        yield Unread(["verdicts"])
    if job.settings.data.columns and not _may_read_any_column(job, usage.command):
        yield from _column_rules(job)


def _may_read_any_column(job: Job, command: str) -> bool:
    """An environment may, and so may a reward that takes `**kwargs`, or that `raylrl rows` has not been told of."""
    task: Any = job.task
    if job.spec.code.name != "prompts":
        return job.spec.code.name == "environment"
    if command == "rows" and not task.settings.reward and not task.settings.is_offline:
        return True
    return any(keywords.takes_any for keywords in task.keywords)


def _column_rules(job: Job) -> Iterator[Unread]:
    mapped = job.settings.data.columns
    known = {*job.task.columns, *OTHER_COLUMNS}
    if not mapped.keys().isdisjoint(ALPACA_QUESTIONS):
        known.update(ALPACA_ANSWERS)
    columns = ", ".join(job.task.columns)
    refusal = f"the task reads no such column. The file's name goes on the right, and on the left one of: {columns}."
    for ours, theirs in mapped.items():
        hides_a_column = theirs in (*BESIDE_A_PROMPT, *ATTACHMENT_KEYS)  # Under another name, it is only a column.
        if ours not in known and not hides_a_column:
            yield Unread([f"data.columns.{ours}"], refusal, ["reward"])
