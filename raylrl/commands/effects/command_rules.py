"""What a command does not read, of its own settings and of those for evaluation and rows."""

import re
from collections.abc import Iterator

from raylrl.commands.effects.usage import COMMAND, Usage
from raylrl.config.data import EVAL, TRAIN
from raylrl.config.models import START
from raylrl.config.overrides import Tree, merge, nested
from raylrl.data.readers import hub_repo
from raylrl.errors import did_you_mean
from raylrl.rows.lineage import exported_ancestors
from raylrl.tasks.job import Job
from raylrl.tasks.unread import Unread, keys_of

FILE_NAME = re.compile(r"\.((nd)?jsonl?|[ct]sv|parquet|arrow|xlsx|te?xt|md|html|ya?ml|log|out|gz)$", re.IGNORECASE)


def command_rules(usage: Usage) -> Iterator[Unread]:
    command, settings = usage.command, usage.job.settings
    if command in ("eval", "try"):
        paths = [f"models.{name}.path" for name in usage.job.task.policies]
        advice = f"Give what `raylrl export RUN step=N` writes as {' and '.join(paths)}."
        yield Unread(["start_from"], f"{command} loads no checkpoint. {advice}", paths)
    if command in ("rows", "score", "try"):
        names_a_file = FILE_NAME.search(settings.output or "")  # Anything else is a run's.
        refusal = f"{command} writes to standard output. Redirect that with > FILE."
        yield Unread(["output"], refusal if names_a_file else None, [COMMAND])
    if usage.trains:
        refusal = "only `raylrl score` reads it. To train on written answers, give them as rows, with algo=sft."
        yield Unread(["replies"], refusal, [COMMAND])
    elif command != "score":
        yield Unread(["replies"])

    no_budget = f"only a run keeps to a budget. Give {command} fewer rows, and leave the budget out."
    if command in ("eval", "prepare", "score"):
        yield Unread(["budget"], no_budget, [COMMAND])
    if command == "try":
        yield Unread(["budget.judge_tokens"], no_budget, [COMMAND])

    if command in ("rows", "prepare", "try") and not usage.gave(TRAIN):
        yield Unread([EVAL], f"{command} reads only {TRAIN}. Give these rows as {TRAIN}.", [COMMAND])
    if command == "eval" and not settings.output:
        yield Unread(["wandb"])
    if usage.trains or command == "eval":
        yield from _split_rules(usage)
        yield from _evaluation_rules(usage)
    yield from _revision_rules(usage)


def _split_rules(usage: Usage) -> Iterator[Unread]:
    settings = usage.job.settings
    if settings.data.eval and usage.gave(EVAL):
        yield Unread(["data.eval_fraction"])
    elif settings.data.eval and usage.trains and settings.eval.every:
        refusal = f"the run has a {EVAL} of its own. To hold out a part of {TRAIN}, set {EVAL}=null."
        yield Unread(["data.eval_fraction"], refusal)
    elif usage.command == "eval" and not settings.data.eval and usage.gave("data.eval_fraction"):
        yield from _export_rules(usage.job)
    for key in settings.data.sources(EVAL):
        yield Unread([f"{key}.weight"], f"each evaluated row counts alike. To limit a set, give it {key}.max_rows.")
    if settings.data.eval:
        refusal = f"it limits a source's held-out rows, and beside {EVAL} there are none. Set its weight, or steps."
        limits = [f"{key}.max_rows" for key in settings.data.sources(TRAIN)]
        yield Unread(limits, refusal if usage.trains else None, [EVAL])


def _evaluation_rules(usage: Usage) -> Iterator[Unread]:
    settings = usage.job.settings
    if usage.trains and not settings.eval.every:
        limits = [f"{key}.max_rows" for key in settings.data.sources(TRAIN, EVAL)]
        yield Unread(["eval", "checkpoint.best_by", *limits])
    elif settings.is_offline:
        yield Unread(keys_of("eval", "samples pass_by pass_threshold sampling"))
    elif settings.eval.samples == 1:
        refusal = "pass@K needs several replies to a row. Set eval.samples to 2 or more."
        yield Unread(["eval.pass_by", "eval.pass_threshold"], refusal, ["eval.samples"])
    elif usage.has_only_our_tasks and _is_evaluated_greedily(usage.job):
        refusal = "the evaluation is greedy, so its replies would be copies. Set eval.sampling.temperature above 0."
        yield Unread(["eval.samples"], refusal, ["eval.sampling.temperature"])


def _export_rules(job: Job) -> Iterator[Unread]:
    fractions = [ancestor.split["fraction"] for ancestor in exported_ancestors(job) if ancestor.split["fraction"]]
    if fractions and fractions[0] != job.settings.data.eval_fraction:
        refusal = f"an export is evaluated on the {fractions[0]:g} that its run held out. Name other rows in {EVAL}."
        yield Unread(["data.eval_fraction"], refusal)


def _is_evaluated_greedily(job: Job) -> bool:
    changes = job.settings.eval.sampling.given()
    return not any(job.settings.models[name].sampling.changed(changes).temperature for name in job.task.policies)


def _revision_rules(usage: Usage) -> Iterator[Unread]:
    data = usage.job.settings.data
    repos = set()
    for source in data.sources(TRAIN, EVAL).values():
        if repo := hub_repo(source.path):
            repos.add(repo)
    unpinned = repos - data.revisions.keys()
    for name in data.revisions.keys() - repos:
        key = f"data.revisions.{name}"
        if "/" in name and not unpinned:  # It pins the rows of another stage.
            yield Unread([key])
        else:
            refusal = f"a key there names one of the run's hub data sets. {did_you_mean(name, repos)}"
            yield Unread([key], refusal, [TRAIN, EVAL] if "/" in name else [])


def with_given_sampling(usage: Usage) -> Job:
    """Under `raylrl eval`, the sampling that a user gives a policy wins over the task's default `eval.sampling`."""
    job, policies = usage.job, usage.job.task.policies
    if usage.command != "eval":
        return job
    changes: Tree = {}
    for option, task_value in job.settings.eval.sampling.given().items():
        with_their_own = [name for name in policies if usage.gave(f"models.{name}.sampling.{option}")]
        if usage.gave(f"eval.sampling.{option}") or not with_their_own:
            continue
        changes = merge(changes, nested(["eval", "sampling", option], None))
        for name in job.settings.models:
            policy = name.removesuffix(START)
            if policy in policies and policy not in with_their_own:  # Any other policy is evaluated as before.
                changes = merge(changes, nested(["models", name, "sampling", option], task_value))
    return job.changed(changes) if changes else job
