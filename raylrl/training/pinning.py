"""Fixes a job's Hugging Face Hub models and data sets at commits, so that every node and resume gets the same files."""

from contextlib import suppress

from raylrl.config.data import EVAL, TRAIN
from raylrl.data.readers import hub_repo
from raylrl.models.files import hub_commits
from raylrl.tasks.job import Job


def pin_data(job: Job) -> Job:
    """Returns the job with the present commit of each of its hub data sets in `data.revisions`."""
    data = job.settings.data
    commits = {}
    for source in data.sources(TRAIN, EVAL).values():
        repo = hub_repo(source.path)
        if not repo:  # The rows are in a file or a bucket.
            continue
        from huggingface_hub import HfApi  # A job with only local rows is spared this slow import.

        # If this fails, reading the rows says what is wrong, or finds a copy in the datasets library's cache.
        with suppress(Exception):
            revision = HfApi().resolve_revision(repo, repo_type="dataset", revision=data.revisions.get(repo))
            commits[repo] = revision.resolved
    if not commits:
        return job
    return job.changed({"data": {"revisions": commits}})


def pin_models(job: Job) -> Job:
    """Returns the job with the present commit of each hub repository that a model loads in `models.NAME.revisions`."""
    changes = {}
    for called_name in job.roles.models:
        name = job.settings.target_of(called_name)  # An alias stands for the model that it names.
        model = job.settings.models[name]
        if model.is_hosted and name not in changes:
            changes[name] = {"revisions": hub_commits(model)}
    return job.changed({"models": changes})
