"""What a run must know when it is submitted as a Ray job: where its uploaded files are, and which secrets to pass on.

`ray job submit --working-dir` uploads a folder, and Ray unpacks a temporary copy of it on each node.
"""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

import psutil

from raylrl.config.settings import Settings
from raylrl.filesystem import is_url

RAY_UPLOADS_FOLDER = "runtime_resources"  # The folder, within Ray's temporary one, into which Ray unpacks uploads.
SAYS_FILE_IS_MISSING = re.compile(r"no such (file|model folder)|is no folder", re.IGNORECASE)
TEMPORARY_FILE_SYSTEMS = ("overlay", "tmpfs")
HUB_VARIABLES = ("HF_TOKEN",)
BUCKET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)


def missing_upload_hint(message: str) -> str:
    """Returns the advice to append to an error `message` about a missing file in a Ray job, and otherwise ""."""
    job_config = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")  # Ray sets it in the driver of a submitted job.
    if job_config is None or not SAYS_FILE_IS_MISSING.search(message):
        return ""
    if "working_dir" in job_config:
        return (
            " This job sees only what `--working-dir` uploaded, which leaves out all that .gitignore, .rayignore or "
            "`excludes` matches. Keep large files in a shared folder or a bucket."
        )
    return " This job runs on the cluster, and has none of your files. Submit it with `--working-dir .`"


def uploaded_folder() -> str | None:
    """Returns this node's copy of the job's working directory, which Ray puts on the import path, or None."""
    for folder in sys.path:
        if Path(folder).parent.name == "working_dir_files":  # Ray unpacks each working directory under this name.
            return folder
    return None


def leave_uploaded_folder() -> None:
    """Moves this process out of the job's working directory, if the job has one.

    If several nodes share Ray's temporary folder, each of them removes the job's directory and unpacks it anew.
    Imports can then fail in any process that was still in the removed directory.
    """
    if uploaded_folder():
        os.chdir(tempfile.gettempdir())


def chdir_if_exists(folder: str | None) -> None:
    """Makes `folder` the working directory, if it is given and exists on this node."""
    if folder:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(folder)


def why_path_is_temporary(path: Path) -> str | None:
    """Returns a clause on why files at `path` would be lost after the job, or None if they would last."""
    if RAY_UPLOADS_FOLDER in path.parts:
        return "it lies in the job's copy of its working directory, which Ray removes"
    is_kuberay_pod = "KUBERAY_GEN_RAY_START_CMD" in os.environ  # KubeRay sets this variable in each of its pods.
    if is_kuberay_pod:
        enclosing_mounts = [
            mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)
        ]
        innermost = max(enclosing_mounts, key=lambda mount: len(mount.mountpoint), default=None)
        if innermost and innermost.fstype in TEMPORARY_FILE_SYSTEMS:
            return "it lies in the pod's own file system, which ends with the pod"
    return None


def actor_credentials(settings: Settings) -> dict[str, str]:
    """Returns the driver's environment variables that an actor needs to read or write models.

    The variables for buckets are included only if the run's output or a model is in a bucket.
    Pass the result to the actor as an argument, and not in its runtime environment, which Ray's dashboard shows.
    """
    # Without the setting `output`, the run's folder is made under $RAYLRL_STORAGE.
    locations = [settings.output or os.environ.get("RAYLRL_STORAGE")]
    for model in settings.models.values():
        locations += [model.path, model.adapter]
    names = list(HUB_VARIABLES)
    if any(location and is_url(location) for location in locations):
        names += BUCKET_VARIABLES
    return {name: os.environ[name] for name in names if os.environ.get(name)}
