"""What differs under `ray job submit`: the working directory is a copy, which goes away with the job."""

import os
import re
from pathlib import Path

import psutil

UPLOADED = "runtime_resources"
MISSING = re.compile(r"no such (file|model folder)|is no folder", re.IGNORECASE)


def missing_upload_hint(message: str) -> str:
    if not MISSING.search(message) or "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        return ""
    if UPLOADED in Path.cwd().parts:
        return (
            " This job sees only what `--working-dir` uploaded, which leaves out all that .gitignore, .rayignore or "
            "`excludes` matches. Keep large files in a shared folder or a bucket."
        )
    return " This job runs on the cluster, and has none of your files. Submit it with `--working-dir .`"


def why_it_would_vanish(path: Path) -> str | None:
    if UPLOADED in path.parts:
        return "it lies in the job's copy of its working directory, which Ray removes"
    if "KUBERAY_GEN_RAY_START_CMD" in os.environ:
        mounts = (it for it in psutil.disk_partitions(all=True) if path.is_relative_to(it.mountpoint))
        mount = max(mounts, key=lambda it: len(it.mountpoint), default=None)
        if mount and mount.fstype in ("overlay", "tmpfs"):
            return "it lies in the pod's own file system, which ends with the pod"
    return None
