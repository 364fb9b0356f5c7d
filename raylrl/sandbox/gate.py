"""The system calls that a confined program makes only if its supervisor allows them.

The program is code that a model wrote. The supervisor is the unconfined process that forked it and watches it.

The kernel's seccomp filter suspends each such "gated" call, and notifies the supervisor through a descriptor, the
"listener". The number of processes is limited in this way because RLIMIT_NPROC would not do: it counts all of a user's
processes, and does not apply to root.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct

from raylrl.records import ExecutionStatus
from raylrl.sandbox.monitor import ResourceMonitor

# The filter refuses the other calls that start a process or send a signal, such as clone3 and tkill, by itself.
PROCESS_CALLS = ("clone", "fork", "vfork")  # A new thread comes from clone too.
SIGNAL_CALLS = ("kill", "tgkill")
FOLDER_CALLS = ("mkdir", "mkdirat")
GATED_CALLS = (*PROCESS_CALLS, *SIGNAL_CALLS, *FOLDER_CALLS)

# These come from linux/seccomp.h.
SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
# struct seccomp_notif: id, pid, flags, the call's number, architecture, instruction pointer, and six arguments.
NOTIFICATION = struct.Struct("QIIiIQ6Q")
# struct seccomp_notif_resp: id, return value, negative errno, flags.
RESPONSE = struct.Struct("QqiI")


class Gate:
    """Answers one program's gated calls, in its supervisor's process."""

    def __init__(self, listener: int, process_group: int, monitor: ResourceMonitor) -> None:
        import pyseccomp

        self.listener = listener
        self._process_group = process_group
        self._monitor = monitor
        self._calls_by_number = {pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call): call for call in GATED_CALLS}
        self.has_seen_process_start = False
        """Whether the program has asked to start a process or a thread. Until then, it is a single process."""

    def answer_one_call(self) -> ExecutionStatus | None:
        """Allows or refuses one waiting call, and returns None.

        If the call would overrun a limit, returns the status with which the program is to be ended, "processes" or
        "file_size", and leaves the call waiting.
        """
        notification = bytearray(NOTIFICATION.size)
        # Either ioctl fails with ENOENT if the calling process has died, or a signal has interrupted its call.
        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(self.listener, SECCOMP_IOCTL_NOTIF_RECV, notification)
            notification_id, _, _, call_number, _, _, first_argument, *_ = NOTIFICATION.unpack(notification)
            call = self._calls_by_number[call_number]
            if call in PROCESS_CALLS:
                self.has_seen_process_start = True
                if not self._monitor.has_room_for_a_process():
                    return "processes"
            if call in FOLDER_CALLS and not self._monitor.has_room_for_a_folder():
                return "file_size"

            # A signal call's first argument is a pid. seccomp reports it unsigned, and `c_int` restores its sign.
            if call in SIGNAL_CALLS and not self._may_signal(pid=ctypes.c_int(first_argument).value):
                response = _pack_response(notification_id, error_number=errno.EPERM)
            else:
                response = _pack_response(notification_id, flags=SECCOMP_USER_NOTIF_FLAG_CONTINUE)
            fcntl.ioctl(self.listener, SECCOMP_IOCTL_NOTIF_SEND, response)
        return None

    def _may_signal(self, pid: int) -> bool:
        """Returns whether a signal to `pid` would reach only the program's own processes.

        A program cannot leave its process group, and nothing else is in that group. For `kill`, the pid 0 means
        the caller's own group, and the pid -N means the group N.
        """
        if pid in (0, -self._process_group):
            return True
        if pid < 0:
            return False
        try:
            return os.getpgid(pid) == self._process_group
        except OSError:
            return False


def _pack_response(notification_id: int, *, error_number: int = 0, flags: int = 0) -> bytes:
    """Returns the answer to a gated call. The call fails with `error_number`, or goes ahead if `flags` say so."""
    unused_return_value = 0
    return RESPONSE.pack(notification_id, unused_return_value, -error_number, flags)
