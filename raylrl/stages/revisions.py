"""Pins a run's hub models and data sets to commits, so that every node and every resume gets the same files."""

from contextlib import suppress

from raylrl.data.readers import hub_repo
from raylrl.job import Job
from raylrl.models.files import hub_commits


def pin_data(job: Job) -> Job:
    data, commits = job.settings.data, {}
    for repo in filter(None, map(hub_repo, filter(None, [data.train, data.eval]))):
        from huggingface_hub import HfApi

        with suppress(Exception):  # Its reader says what is wrong, or finds a copy in the datasets library's cache.
            commits[repo] = (
                HfApi().resolve_revision(repo, repo_type="dataset", revision=data.revisions.get(repo)).resolved
            )
    return job.changed({"data": {"revisions": commits}}) if commits else job


def pin_models(job: Job) -> Job:
    used = map(job.settings.target_of, [*job.task.policies, *job.task.frozen_models()])
    models = {name: job.settings.models[name] for name in used}
    return job.changed(
        {"models": {name: {"revisions": hub_commits(it)} for name, it in models.items() if it.is_hosted}}
    )
