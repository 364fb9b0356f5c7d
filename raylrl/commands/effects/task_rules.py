"""What the built-in tasks do not read. With several sources, a setting is read if the task of any source reads it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from raylrl.commands.effects.usage import Unread, Usage, is_our_task, is_under, keys_of
from raylrl.config.data import EVAL, TRAIN
from raylrl.config.settings import Settings
from raylrl.data.columns import COMMON, SHAREGPT, plain
from raylrl.errors import did_you_mean
from raylrl.tasks.job import Job

SANDBOX_LIMITS = keys_of("sandbox", "timeout_s memory_mb output_kb files_mb processes")
# What the readers and the built-in tasks look for in a row, beyond the `columns` of a task.
OTHER_COLUMNS = (
    *(*COMMON, SHAREGPT, "system", "tools", "chat_template_kwargs", "role", "content", "turn"),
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
    if not is_our_task(job):
        return
    name = job.spec.code.name
    if not job.task.uses_sandbox:
        refusal = f"task={name} runs nothing in the sandbox, and your own functions are not confined. Leave it out."
        yield Unread(SANDBOX_LIMITS, refusal)
    if not job.uses_sandbox:
        yield Unread(["sandbox"])
    if not any(model.url for model in job.settings.models.values()):
        yield Unread(["verdicts"])
    if job.settings.data.columns and not _may_read_any_column(job, usage.command):
        yield from _column_rules(job)
    if name in RULES:
        yield from RULES[name](job.settings, usage)


def _may_read_any_column(job: Job, command: str) -> bool:
    """An environment may, and so may a reward that takes `**kwargs`, or that `raylrl rows` has not been told of."""
    task: Any = job.task
    if job.spec.code.name != "prompts":
        return job.spec.code.name == "environment"
    if command == "rows" and not task.settings.reward and not task.settings.is_offline:
        return True
    return any(keywords.takes_any for keywords in task.keywords)


def _column_rules(job: Job) -> Iterator[Unread]:
    known = {*job.task.columns, *OTHER_COLUMNS}
    plain_names = {plain(name) for name in known}
    for ours, theirs in job.settings.data.columns.items():
        hides_a_column = plain(theirs) in plain_names and plain(ours) not in plain_names
        if ours not in known and not hides_a_column:
            advice = did_you_mean(ours, job.task.columns)
            refusal = f"the task reads no such column. The task's name goes left, and the file's right. {advice}"
            yield Unread([f"data.columns.{ours}"], refusal, ["reward"])


def _environment(settings: Any, usage: Usage) -> Iterator[Unread]:
    if settings.is_offline:
        yield Unread(["reward", "reward_weights", "reward_timeout_s", "rubric", "rubric_weight"])
    elif not settings.rubric:
        yield Unread(["rubric_weight"], "there is no rubric. Set rubric, or weigh with reward_weights.", ["rubric"])


def _prompts(settings: Any, usage: Usage) -> Iterator[Unread]:
    yield from _environment(settings, usage)
    limits = ["max_turns", "max_total_tokens"]
    if settings.is_offline:
        yield Unread(limits)
    elif not settings.tools:
        refusal = "with no tools, a reply is one turn. Set tools, or models.policy.sampling.max_tokens."
        yield Unread(limits, refusal, ["tools"])


def _learn2ask(settings: Any, usage: Usage) -> Iterator[Unread]:
    yield Unread(["system_prompt"], "each prompt of task=learn2ask has its own. Replace it with prompts.policy=FILE.")
    if settings.train_mode != "Ra+Rs":
        yield Unread(["fusion_mode"])  # An ablation crosses the two modes.
    if settings.train_mode == "Ra":
        yield Unread(["prompts.stop_rule"], "with train_mode=Ra the policy never stops. Leave it out.", ["train_mode"])
    yield from _without_a_judge(["prompts.judge", "prompts.extraction", "extraction"], settings, usage)


def _rlaif(settings: Any, usage: Usage) -> Iterator[Unread]:
    yield from _without_a_judge(["votes", "prompts.question"], settings, usage)
    if settings.target_of("judge") != "policy":
        refusal = "it stands in only for a judge that is the policy. Set it for models.judge."
        yield Unread(["models.frozen_judge"], refusal, ["models.judge"])


def _without_a_judge(keys: list[str], settings: Any, usage: Usage) -> Iterator[Unread]:
    if settings.has_model("judge"):
        return
    refusal = "there is no LLM judge. Set models.judge.url or models.judge.path."
    calls_none = settings.is_offline or usage.command == "rows"
    yield Unread(keys, None if calls_none else refusal, ["models.judge", "profile"])


def _writing(settings: Any, usage: Usage) -> Iterator[Unread]:
    if settings.turns == 1:
        keys = ["discount", "early_termination_threshold"]
        yield Unread(keys, "the agents have one turn. Set turns to 2 or more.", ["turns"])
    if not settings.baselines:
        yield Unread(keys_of("models", "single untrained_0 untrained_1"))


def _code(settings: Any, usage: Usage) -> Iterator[Unread]:
    if not settings.repairs:
        refusal = None if usage.command == "score" else "a program gets no repair. Set repairs to 1 or more."
        yield Unread(["repair_discount", "prompts.repair"], refusal, ["repairs"])


RULES: dict[str, Callable[[Any, Usage], Iterator[Unread]]] = {
    "prompts": _prompts,
    "environment": _environment,
    "learn2ask": _learn2ask,
    "rlaif": _rlaif,
    "tldr": _writing,
    "arxiv": _writing,
    "code": _code,
}
