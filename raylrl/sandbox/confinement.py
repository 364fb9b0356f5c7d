"""What a program may do: Landlock decides which files it can reach, and a seccomp allow-list which system calls.

A "program" is Python code that a model wrote. Its "supervisor" is the unconfined process that forked it and watches it.

Landlock and seccomp are features of the Linux kernel. Neither needs a privilege or a namespace, so both work in a
container. They need Linux 5.13 and libseccomp.

A few system calls are "gated": each waits until the program's supervisor allows or refuses it (see `gate.py`).
"""

import ctypes
import errno
import mmap
import os
import socket
import sys
import sysconfig
import termios
import zoneinfo
from pathlib import Path
from typing import Any

from raylrl.sandbox.gate import GATED_CALLS

ALLOWED_CALLS = """
    read readv pread64 preadv write writev pwrite64 pwritev lseek close close_range dup dup2 dup3 pipe pipe2 flock
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents64 getcwd
    chdir fchdir rename renameat renameat2 unlink unlinkat rmdir ftruncate fsync fdatasync fadvise64 sendfile
    brk munmap mremap mprotect msync madvise mincore membarrier
    futex set_robust_list set_tid_address rseq sched_yield sched_getaffinity getcpu wait4 waitid exit exit_group
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack restart_syscall
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times alarm setitimer getitimer pause
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    sendmsg recvmsg sendto recvfrom shutdown getsockname getsockopt
    getpid getppid gettid getpgrp getuid geteuid getgid getegid getrandom getrusage getrlimit setrlimit sysinfo uname
""".split()  # noqa: SIM905
# Landlock does not govern these calls, so they cannot be allowed. But code that copies a file expects them to succeed.
# So they report success and do nothing.
IGNORED_CALLS = ("chmod", "fchmod", "fchmodat", "utimensat", "umask")

# Commands 0 to 7 of fcntl duplicate a descriptor, and read or set its flags and locks. The next, F_SETOWN, would let a
# file send signals.
F_DUPFD_CLOEXEC = 1030
HARMLESS_FCNTLS = (*range(8), F_DUPFD_CLOEXEC)
# These ask whether a descriptor is a terminal, set its close-on-exec and blocking modes, and count its unread bytes.
HARMLESS_IOCTLS = (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD)
CLONE_NEW_NAMESPACE_OR_PARENT = 0x7E028000  # The CLONE_NEW* flags that clone takes, and CLONE_PARENT.
SOCKET_TYPE_MASK = 0xF  # The bits of a socket's type, without flags such as SOCK_CLOEXEC.
OWNER_HAS_ALL_RIGHTS = 0o700
CAPABILITY_VERSION = 0x20080522  # _LINUX_CAPABILITY_VERSION_3, from linux/capability.h.

SYSTEM_FILES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/etc/localtime", "/dev/urandom")


class Confinement:
    """The rules for all programs. They are built once, before any fork, and applied in each program's process."""

    def __init__(self) -> None:
        """Raises if this machine cannot confine a program."""
        import py_landlock

        py_landlock.get_abi_version()  # This raises if the kernel has no Landlock.
        self._readable_paths = _readable_paths()
        self._call_filter = _system_call_filter()

    def confine_this_process(self, folder: Path) -> int:
        """Confines this process for good, so that it can write only in `folder`.

        Returns seccomp's listener: the descriptor on which the process's gated calls wait for an answer.
        """
        from py_landlock import AccessFs, Landlock

        readable_folders = [path for path in self._readable_paths if path.is_dir()]
        readable_files = [path for path in self._readable_paths if not path.is_dir()]
        rules = Landlock(strict=False)  # An older kernel lacks some rights. The seccomp filter makes up for them.
        rules.allow_read(*readable_folders)
        rules.add_path_rule(*readable_files, access=AccessFs.READ_FILE)
        rules.add_path_rule(os.devnull, access=AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
        rules.allow_read_write(folder)
        rules.add_path_rule(folder, access=AccessFs.REFER)  # The right to move a file between its subfolders.
        rules.apply()
        _drop_capabilities()

        # Loading the filter opens the listener on the lowest free descriptor. Opening and closing any other
        # descriptor beforehand shows which number that will be.
        listener = os.dup(0)
        os.close(listener)
        self._call_filter.load()
        return listener


def _readable_paths() -> list[Path]:
    """Returns the files and folders that every program may read: libraries, fonts and time zones."""
    from matplotlib.font_manager import fontManager

    package_folders = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    interpreter_folders = [sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib", f"{sys.prefix}/lib"]
    font_folders = {str(Path(font.fname).parent) for font in fontManager.ttflist}
    candidates = [*package_folders, *interpreter_folders, *font_folders, *zoneinfo.TZPATH, *SYSTEM_FILES]
    return [Path(candidate) for candidate in candidates if Path(candidate).exists()]


def _system_call_filter() -> Any:
    """Returns the seccomp filter, not yet loaded. A call that matches none of its rules fails with EPERM.

    `Arg(n, EQ, value)` requires that the call's argument n, counted from 0, equals the value.
    `Arg(n, MASKED_EQ, mask, value)` requires that `argument & mask == value`.
    """
    import pyseccomp
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, NOTIFY, Arg

    call_filter = pyseccomp.SyscallFilter(ERRNO(errno.EPERM))

    def add_rule(action: int, call: str, *conditions: Any) -> None:
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call) >= 0:  # Not every processor has every call.
            call_filter.add_rule(action, call, *conditions)

    for call in ALLOWED_CALLS:
        add_rule(ALLOW, call)
    for call in IGNORED_CALLS:
        add_rule(ERRNO(0), call)  # With errno 0, the call is skipped and returns success.
    # Told that extended attributes are not supported, code that copies a file goes on without them.
    add_rule(ERRNO(errno.ENOTSUP), "listxattr")

    # Before Linux 6.2, Landlock lets O_TRUNC empty a file that is opened only to be read. So a file may be opened
    # without O_TRUNC, or else for writing, which Landlock checks.
    for call, flags_index in (("open", 1), ("openat", 2)):
        add_rule(ALLOW, call, Arg(flags_index, MASKED_EQ, os.O_TRUNC, 0))
        add_rule(ALLOW, call, Arg(flags_index, MASKED_EQ, os.O_ACCMODE, os.O_WRONLY))
        add_rule(ALLOW, call, Arg(flags_index, MASKED_EQ, os.O_ACCMODE, os.O_RDWR))

    is_private_mapping = Arg(3, MASKED_EQ, mmap.MAP_SHARED, 0)  # Shared memory and its files would escape the limits.
    add_rule(ALLOW, "mmap", is_private_mapping)
    for command in HARMLESS_FCNTLS:
        add_rule(ALLOW, "fcntl", Arg(1, EQ, command))
    for request in HARMLESS_IOCTLS:
        add_rule(ALLOW, "ioctl", Arg(1, EQ, request))
    # A program may change its own limits. Those that the sandbox sets are hard, and need a capability to raise.
    is_own_process = Arg(0, EQ, 0)  # The first argument is a pid, and pid 0 means the caller.
    add_rule(ALLOW, "prlimit64", is_own_process)
    # asyncio needs a pair of sockets. They must be streams, as a datagram socket could still send to any address.
    is_local = Arg(0, EQ, socket.AF_UNIX)
    is_stream = Arg(1, MASKED_EQ, SOCKET_TYPE_MASK, socket.SOCK_STREAM)
    add_rule(ALLOW, "socketpair", is_local, is_stream)
    # A filter cannot see clone3's flags. Told that the call does not exist, the C library falls back to clone.
    add_rule(ERRNO(errno.ENOSYS), "clone3")

    # A gated call that does not meet its conditions here is refused without asking the supervisor.
    gate_conditions = {
        # A new process may not enter a new namespace, nor become its parent's sibling.
        "clone": [Arg(0, MASKED_EQ, CLONE_NEW_NAMESPACE_OR_PARENT, 0)],
        # A program may make no folder that its supervisor cannot look into.
        "mkdir": [Arg(1, MASKED_EQ, OWNER_HAS_ALL_RIGHTS, OWNER_HAS_ALL_RIGHTS)],
        "mkdirat": [Arg(2, MASKED_EQ, OWNER_HAS_ALL_RIGHTS, OWNER_HAS_ALL_RIGHTS)],
    }
    for call in GATED_CALLS:
        add_rule(NOTIFY, call, *gate_conditions.get(call, []))
    return call_filter


def _drop_capabilities() -> None:
    """Gives up all of this process's capabilities, which matters where raylrl runs as root."""
    this_process = 0
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, this_process)
    no_capabilities = (ctypes.c_uint32 * 6)()  # The effective, permitted and inheritable sets take two words each.
    c_library = ctypes.CDLL(None, use_errno=True)
    if c_library.capset(header, no_capabilities) != 0:
        raise OSError(ctypes.get_errno(), "capset failed")
