"""The system calls that a program makes only with its supervisor's leave, by seccomp's user notification.

Processes are limited here because RLIMIT_NPROC counts all of a user's processes, and none of root's.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct

from raylrl.records import Status
from raylrl.sandbox.monitor import ResourceMonitor

STARTS, SIGNALS, FOLDERS = ("clone", "fork", "vfork"), ("kill", "tgkill"), ("mkdir", "mkdirat")
GATED = (*STARTS, *SIGNALS, *FOLDERS)

# From linux/seccomp.h.
RECEIVE, SEND, CONTINUE = 0xC0502100, 0xC0182101, 1
NOTIFICATION = struct.Struct("QIIiIQ6Q")
RESPONSE = struct.Struct("QqiI")


class Gate:
    def __init__(self, listener: int, group: int, usage: ResourceMonitor) -> None:
        import pyseccomp

        self.listener, self._group, self._usage = listener, group, usage
        self._names = {pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name): name for name in GATED}
        self.has_let_one_start = False

    def answer(self) -> Status | None:
        """Answers one waiting call, or else returns the limit that it would overrun."""
        buffer = bytearray(NOTIFICATION.size)
        with contextlib.suppress(FileNotFoundError):  # The caller has died, or a signal has interrupted it.
            fcntl.ioctl(self.listener, RECEIVE, buffer)
            call, _, _, number, _, _, first_argument, *_ = NOTIFICATION.unpack(buffer)
            name = self._names[number]
            self.has_let_one_start |= name in STARTS
            if name in STARTS and not self._usage.has_room_for_a_process():
                return "processes"
            if name in FOLDERS and not self._usage.has_room_for_a_folder():
                return "file_size"
            is_refused = name in SIGNALS and not self._is_own(ctypes.c_int(first_argument).value)
            verdict = (-errno.EPERM, 0) if is_refused else (0, CONTINUE)
            fcntl.ioctl(self.listener, SEND, RESPONSE.pack(call, 0, *verdict))
        return None

    def _is_own(self, pid: int) -> bool:
        """A program cannot leave its process group, and nothing else is in it."""
        with contextlib.suppress(OSError):
            return pid in (0, -self._group) or (pid > 0 and os.getpgid(pid) == self._group)
        return False
