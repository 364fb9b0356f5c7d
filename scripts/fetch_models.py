"""Downloads the models of every built-in task's `cpu` profile. Once they are cached, it needs no network."""

import sys

from raylrl.commands.arguments import load_job
from raylrl.errors import UsageError
from raylrl.models.files import fetch
from raylrl.tasks.loading import BUILT_IN

try:
    for task in BUILT_IN:
        for model in load_job([f"task={task}", "profile=cpu"], count_gpus=lambda: 0).settings.models.values():
            if model.is_hosted:
                fetch(model.path, model.revisions)
except UsageError as error:
    sys.exit(str(error))
