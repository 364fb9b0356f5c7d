"""The rules for what a particular command does not read, and for the settings of evaluation and of the rows' sources.

Each rule is an `Unread(keys, refusal, causes)`, and says that the settings in `keys` will not be read. If the user gave
one of them, the command stops with the message `refusal`. If the rule has no refusal, the command only *lists* the key
in a note. The `causes` are the settings that make the keys unread. Even a rule with a refusal only lists the key if
the user set a cause to 0, or if the key comes from a config file and a cause from the command line.

`usage` holds the *job* (a task with its settings) and the command's name. `usage.user_gave(KEY)` says whether the user
set KEY, or a setting under it, for this command. A *source* is a file or a data set of rows. An *export* is a model
that an earlier run trained and saved.
"""

import re
from collections.abc import Iterator

from raylrl.commands.effects.usage import COMMAND_AS_CAUSE, Usage
from raylrl.config.data import DATA_EVAL_KEY, DATA_TRAIN_KEY
from raylrl.config.models import START_SUFFIX
from raylrl.config.overrides import SettingsTree, deep_merge, nest_at_path
from raylrl.data.readers import hub_repo_of
from raylrl.errors import did_you_mean
from raylrl.rows.lineage import exported_ancestors
from raylrl.tasks.job import Job
from raylrl.tasks.unread import Unread, keys_in_section

FILE_EXTENSION = re.compile(r"\.((nd)?jsonl?|[ct]sv|parquet|arrow|xlsx|te?xt|md|html|ya?ml|log|out|gz)$", re.IGNORECASE)


def command_rules(usage: Usage) -> Iterator[Unread]:
    command = usage.command
    settings = usage.job.settings
    if command in ("eval", "try"):
        path_keys = [f"models.{name}.path" for name in usage.job.task.policies]
        advice = f"Give what `raylrl export RUN step=N` writes as {' and '.join(path_keys)}."
        yield Unread(["start_from"], f"{command} loads no checkpoint. {advice}", causes=path_keys)
    if command in ("rows", "score", "try"):
        # An `output` without a file extension is probably a run's folder, in a config that `raylrl run` uses too. So
        # only a file's name is refused.
        names_a_file = FILE_EXTENSION.search(settings.output or "")
        refusal = f"{command} writes to standard output. Redirect that with > FILE."
        yield Unread(["output"], refusal if names_a_file else None, causes=[COMMAND_AS_CAUSE])
    if usage.is_run_or_check:
        refusal = "only `raylrl score` reads it. To train on written answers, give them as rows, with algo=sft."
        yield Unread(["replies"], refusal, causes=[COMMAND_AS_CAUSE])
    elif command != "score":
        yield Unread(["replies"])

    budget_refusal = f"only a run keeps to a budget. Give {command} fewer rows, and leave the budget out."
    if command in ("eval", "prepare", "score"):
        yield Unread(["budget"], budget_refusal, causes=[COMMAND_AS_CAUSE])
    if command == "try":
        yield Unread(["budget.judge_tokens"], budget_refusal, causes=[COMMAND_AS_CAUSE])

    if command in ("rows", "prepare", "try") and not usage.user_gave(DATA_TRAIN_KEY):
        yield Unread(
            [DATA_EVAL_KEY],
            f"{command} reads only data.train. Give these rows as data.train.",
            causes=[COMMAND_AS_CAUSE],
        )
    if command == "eval" and not settings.output:
        yield Unread(["wandb"])
    if usage.is_run_or_check or command == "eval":
        yield from _held_out_rules(usage)
        yield from _evaluation_rules(usage)
    yield from _revision_rules(usage)


def _held_out_rules(usage: Usage) -> Iterator[Unread]:
    """Yields the rules for the settings that choose which rows are evaluated on."""
    settings = usage.job.settings
    if settings.data.eval and usage.user_gave(DATA_EVAL_KEY):
        yield Unread(["data.eval_fraction"])
    elif settings.data.eval and usage.is_run_or_check and settings.eval.every:
        refusal = "the run has a data.eval of its own. To hold out a part of data.train, set data.eval=null."
        yield Unread(["data.eval_fraction"], refusal)
    elif usage.command == "eval" and not settings.data.eval and usage.user_gave("data.eval_fraction"):
        yield from _exported_model_rules(usage.job)

    for key in settings.data.sources(DATA_EVAL_KEY):  # A key is "data.eval", or "data.eval.NAME" for a named source.
        refusal = f"every evaluated row has the same weight. To limit the size of this set, give {key}.max_rows."
        yield Unread([f"{key}.weight"], refusal)
    if settings.data.eval:
        refusal = (
            "it limits a source's held-out rows, and none are held out when data.eval is set. "
            "To train on less of the source, set its weight, or steps."
        )
        limit_keys = [f"{key}.max_rows" for key in settings.data.sources(DATA_TRAIN_KEY)]
        yield Unread(limit_keys, refusal if usage.is_run_or_check else None, causes=[DATA_EVAL_KEY])


def _exported_model_rules(job: Job) -> Iterator[Unread]:
    """Yields a rule if the policy comes from a run that held out another share of rows than data.eval_fraction."""
    for ancestor in exported_ancestors(job):  # For each policy that is an export, this is the run that made it.
        fraction = ancestor.split["fraction"]  # This is the share of its rows that the run held out.
        if not fraction:
            continue
        if fraction != job.settings.data.eval_fraction:
            refusal = f"an export is evaluated on the {fraction:g} that its run held out. Name other rows in data.eval."
            yield Unread(["data.eval_fraction"], refusal)
        return  # With several policies, the first whose run held out any rows decides.


def _evaluation_rules(usage: Usage) -> Iterator[Unread]:
    settings = usage.job.settings
    if usage.is_run_or_check and not settings.eval.every:
        limit_keys = [f"{key}.max_rows" for key in settings.data.sources(DATA_TRAIN_KEY, DATA_EVAL_KEY)]
        yield Unread(["eval", "checkpoint.best_by", *limit_keys])
    elif settings.is_offline:  # SFT and DPO are evaluated by their loss, and sample nothing.
        yield Unread(keys_in_section("eval", "samples pass_by pass_threshold sampling"))
    elif settings.eval.samples == 1:
        refusal = "pass@K needs several replies to a row. Set eval.samples to 2 or more."
        yield Unread(["eval.pass_by", "eval.pass_threshold"], refusal, causes=["eval.samples"])
    elif usage.has_only_built_in_tasks and _is_evaluated_greedily(usage.job):
        refusal = "the evaluation is greedy, so its replies would be copies. Set eval.sampling.temperature above 0."
        yield Unread(["eval.samples"], refusal, causes=["eval.sampling.temperature"])


def _is_evaluated_greedily(job: Job) -> bool:
    """Returns whether every policy is evaluated at temperature 0."""
    changes_for_evaluation = job.settings.eval.sampling.non_null_fields()
    for name in job.task.policies:
        sampling = job.settings.models[name].sampling.with_changes(changes_for_evaluation)
        if sampling.temperature > 0:
            return False
    return True


def _revision_rules(usage: Usage) -> Iterator[Unread]:
    """Yields a rule for each key of `data.revisions` that is none of the hub data sets that the command reads."""
    data = usage.job.settings.data
    repos = set()
    for source in data.sources(DATA_TRAIN_KEY, DATA_EVAL_KEY).values():
        repo = hub_repo_of(source.path)
        if repo:
            repos.add(repo)
    all_repos_have_a_revision = repos <= data.revisions.keys()
    for name in data.revisions.keys() - repos:
        key = f"data.revisions.{name}"
        looks_like_a_repo = "/" in name
        if looks_like_a_repo and all_repos_have_a_revision:
            # No data set lacks a revision, so this is no misspelling. It is for another run that shares the config.
            yield Unread([key])
        else:
            refusal = f"each key of data.revisions must be one of the run's hub data sets. {did_you_mean(name, repos)}"
            yield Unread([key], refusal, causes=[DATA_TRAIN_KEY, DATA_EVAL_KEY] if looks_like_a_repo else [])


def with_user_sampling_for_eval(usage: Usage) -> Job:
    """Returns the job, changed so that `raylrl eval` uses the sampling settings that the user gave a policy.

    Otherwise a task's default, such as eval.sampling.temperature=0, would override the user's
    models.policy.sampling.temperature=0.7.
    """
    job = usage.job
    if usage.command != "eval":
        return job
    policies = job.task.policies
    changes: SettingsTree = {}
    overrides_for_evaluation = job.settings.eval.sampling.non_null_fields()
    for option, task_default in overrides_for_evaluation.items():
        policies_given_it = [name for name in policies if usage.user_gave(f"models.{name}.sampling.{option}")]
        if usage.user_gave(f"eval.sampling.{option}") or not policies_given_it:
            continue
        changes = deep_merge(changes, nest_at_path(["eval", "sampling", option], None))
        # Any other policy, and its frozen copy `NAME@start`, is still evaluated with the task's default.
        for name in job.settings.models:
            policy = name.removesuffix(START_SUFFIX)
            if policy in policies and policy not in policies_given_it:
                changes = deep_merge(changes, nest_at_path(["models", name, "sampling", option], task_default))
    if not changes:
        return job
    return job.with_settings(changes)
