"""Fixes a job's Hugging Face Hub models and data sets at commits, so that every node and resume gets the same files.

A *job* is a task with its settings. It is never changed in place, so each function here returns a new job.
An *alias* is an entry under `models` that uses another entry's weights.
"""

from contextlib import suppress

from raylrl.config.data import DATA_EVAL_KEY, DATA_TRAIN_KEY
from raylrl.data.readers import hub_repo_of
from raylrl.models.files import hub_commits
from raylrl.tasks.job import Job


def pin_dataset_revisions(job: Job) -> Job:
    """Returns the job with the present commit of each of its hub data sets in `data.revisions`.

    If that setting already names a branch, a tag or a commit for a data set, the commit is the one that it points to.
    """
    data_settings = job.settings.data
    commits = {}
    for source in data_settings.sources(DATA_TRAIN_KEY, DATA_EVAL_KEY).values():
        repo = hub_repo_of(source.path)
        if not repo:  # The rows are in a file or a bucket.
            continue
        from huggingface_hub import HfApi  # A job with only local rows is spared this slow import.

        # A failure is ignored here. When the rows are read later, either the datasets library has a cached copy, or the
        # user gets an error that says what is wrong.
        with suppress(Exception):
            revision = HfApi().resolve_revision(repo, repo_type="dataset", revision=data_settings.revisions.get(repo))
            commits[repo] = revision.resolved
    if not commits:
        return job
    return job.with_settings({"data": {"revisions": commits}})


def pin_model_revisions(job: Job) -> Job:
    """Returns the job with `models.NAME.revisions` set to the present commit of each hub repository that NAME loads."""
    changes = {}
    for name_or_alias in job.roles.required_models:  # These are the models that the run uses.
        name = job.settings.resolve_alias(name_or_alias)
        model = job.settings.models[name]
        if model.is_hosted and name not in changes:  # A hosted model is one that raylrl loads, and is not behind a URL.
            changes[name] = {"revisions": hub_commits(model)}
    return job.with_settings({"models": changes})
