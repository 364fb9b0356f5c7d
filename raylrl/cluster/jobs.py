"""What differs under `ray job submit`: the working directory is a copy, which goes away with the job."""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

import psutil

UPLOADED = "runtime_resources"
MISSING = re.compile(r"no such (file|model folder)|is no folder", re.IGNORECASE)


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
