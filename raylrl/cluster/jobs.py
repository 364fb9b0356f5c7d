"""What a job's processes need from its driver: the uploaded working directory, and credentials."""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

import psutil

from raylrl.config.settings import Settings
from raylrl.filesystem import is_url

UPLOADED = "runtime_resources"
MISSING = re.compile(r"no such (file|model folder)|is no folder", re.IGNORECASE)
FOR_THE_HUB = ("HF_TOKEN",)
FOR_STORAGE = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
FINDS_STORAGE = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")


def missing_upload_hint(message: str) -> str:
    if not MISSING.search(message) or "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        return ""
    if "working_dir" in os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"]:
        return (
            " This job sees only what `--working-dir` uploaded, which leaves out all that .gitignore, .rayignore or "
            "`excludes` matches. Keep large files in a shared folder or a bucket."
        )
    return " This job runs on the cluster, and has none of your files. Submit it with `--working-dir .`"


def uploaded_folder() -> str | None:
    """The job's working directory on this node, if it has one."""
    return next((it for it in sys.path if Path(it).parent.name == "working_dir_files"), None)


def leave_uploaded_folder() -> None:
    """Nodes that share Ray's temporary folder each unpack it anew, and imports can fail in a removed one."""
    if uploaded_folder():
        os.chdir(tempfile.gettempdir())


def enter(folder: str | None) -> None:
    if folder:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(folder)


def why_it_would_vanish(path: Path) -> str | None:
    if UPLOADED in path.parts:
        return "it lies in the job's copy of its working directory, which Ray removes"
    if "KUBERAY_GEN_RAY_START_CMD" in os.environ:
        mounts = (it for it in psutil.disk_partitions(all=True) if path.is_relative_to(it.mountpoint))
        mount = max(mounts, key=lambda it: len(it.mountpoint), default=None)
        if mount and mount.fstype in ("overlay", "tmpfs"):
            return "it lies in the pod's own file system, which ends with the pod"
    return None


def model_credentials(settings: Settings) -> dict[str, str]:
    """The credentials for actors that read or write models. They go as arguments: the dashboard shows runtime envs."""
    places = [settings.output or os.environ.get("RAYLRL_STORAGE")]
    places += [it for model in settings.models.values() for it in (model.path, model.adapter)]
    names = (*FOR_THE_HUB, *(FOR_STORAGE + FINDS_STORAGE if any(is_url(it or "") for it in places) else ()))
    return {name: os.environ[name] for name in names if os.environ.get(name)}
