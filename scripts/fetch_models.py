"""Downloads the models of every built-in task's `cpu` profile. Once they are cached, this needs no network."""

import sys

from raylrl.commands.arguments import load_job
from raylrl.errors import UsageError
from raylrl.models.files import fetch_model_folder
from raylrl.tasks.loading import BUILT_IN_TASKS


def fetch_cpu_models() -> None:
    for task_name in BUILT_IN_TASKS:
        job = load_job([f"task={task_name}", "profile=cpu"], count_gpus=lambda: 0)
        for model in job.settings.models.values():
            if model.is_hosted:  # A model behind a URL has no files to download.
                fetch_model_folder(model.path, model.revisions)


if __name__ == "__main__":
    try:
        fetch_cpu_models()
    except UsageError as error:
        sys.exit(str(error))
