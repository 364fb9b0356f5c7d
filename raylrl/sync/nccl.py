"""NCCL as a weight broadcast needs it: failures that leave the process alive, and a record of its links."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

# Ray Train has torch's watchdog end the process on any NCCL error. With these, the waiting thread gets an exception.
FAILURES_RAISE = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
LINK = re.compile(r" via (NET/[A-Za-z ]*[A-Za-z]|P2P|SHM)")


def connected_group(store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    assert device.index is not None, "torch would connect a second time, for the device that the tensors name"
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with patch.dict(os.environ, FAILURES_RAISE):  # Each group reads them as it is made, so no other is affected.
        group = dist.ProcessGroupNCCL(store, rank, size, options)
    group.eager_connect_single_device(device)
    return group


def keep_log(folder: Path) -> None:
    """Before this process first uses NCCL, which tells of its links only in its log. A user's own choice stands."""
    if "NCCL_DEBUG_FILE" not in os.environ and os.environ.get("NCCL_DEBUG", "").upper() in ("", "VERSION"):
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(folder / f"nccl-{os.getpid()}.log"))


def read_log() -> str:
    file = Path(os.environ.get("NCCL_DEBUG_FILE", ""))
    return file.read_text(errors="replace") if file.is_file() else ""


def links_in(log: str) -> list[str]:
    """Their kinds, such as P2P, NET/IB or NET/Socket."""
    return sorted(set(LINK.findall(log)))
