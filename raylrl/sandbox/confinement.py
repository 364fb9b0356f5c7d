"""What a program may do: Landlock decides which files, and a seccomp allow-list which system calls.

Neither needs a privilege or a namespace, so both work in a container. They need Linux 5.13 and libseccomp.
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

from raylrl.sandbox.gate import GATED

ALLOWED = """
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
# Landlock does not govern these, and copying a file expects them to succeed. So they do, to no effect.
IGNORED = ("chmod", "fchmod", "fchmodat", "utimensat", "umask")
HARMLESS_FCNTLS = (*range(8), 1030)  # Descriptors, flags and locks. F_SETOWN would let a file send signals.
NEW_NAMESPACE_OR_PARENT = 0x7E028000
SYSTEM_FILES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/etc/localtime", "/dev/urandom")
CAPABILITY_VERSION = 0x20080522


class Confinement:
    """Built once, in the parent. Raises if this machine cannot confine."""

    def __init__(self) -> None:
        import py_landlock
        from matplotlib.font_manager import fontManager

        py_landlock.get_abi_version()
        libraries = [it for it in sys.path if Path(it).name in ("site-packages", "dist-packages")]
        interpreter = [sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib", f"{sys.prefix}/lib"]
        fonts = {str(Path(font.fname).parent) for font in fontManager.ttflist}
        readable = *libraries, *interpreter, *fonts, *zoneinfo.TZPATH, *SYSTEM_FILES
        self._readable = [Path(it) for it in readable if Path(it).exists()]
        self._filter = _system_call_filter()

    def apply(self, folder: Path) -> int:
        """Confines this process for good. Returns the descriptor on which its gated calls wait for an answer."""
        from py_landlock import AccessFs, Landlock

        rules = Landlock(strict=False)  # An older kernel lacks some rights, and the filter covers for them.
        rules.allow_read(*(it for it in self._readable if it.is_dir()))
        rules.add_path_rule(*(it for it in self._readable if not it.is_dir()), access=AccessFs.READ_FILE)
        rules.add_path_rule(os.devnull, access=AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
        rules.allow_read_write(folder).add_path_rule(folder, access=AccessFs.REFER).apply()
        _drop_capabilities()
        listener = os.dup(0)  # The lowest free descriptor, which loading the filter then takes.
        os.close(listener)
        self._filter.load()
        return listener


def _system_call_filter() -> Any:
    import pyseccomp
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, NOTIFY, Arg

    calls = pyseccomp.SyscallFilter(ERRNO(errno.EPERM))

    def rule(action: int, name: str, *conditions: Any) -> None:
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:  # Not every processor has every call.
            calls.add_rule(action, name, *conditions)

    for name in ALLOWED:
        rule(ALLOW, name)
    for name in IGNORED:
        rule(ERRNO(0), name)
    rule(ERRNO(errno.ENOTSUP), "listxattr")  # Likewise: to this answer, a copy goes on without the attributes.
    for name, flags in (("open", 1), ("openat", 2)):
        # Before Linux 6.2, Landlock lets O_TRUNC empty a file that is opened only to be read.
        for mask, value in ((os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)):
            rule(ALLOW, name, Arg(flags, MASKED_EQ, mask, value))
    rule(ALLOW, "mmap", Arg(3, MASKED_EQ, mmap.MAP_SHARED, 0))  # Shared memory and its files would escape the limits.
    for command in HARMLESS_FCNTLS:
        rule(ALLOW, "fcntl", Arg(1, EQ, command))
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD):
        rule(ALLOW, "ioctl", Arg(1, EQ, request))
    rule(ALLOW, "prlimit64", Arg(0, EQ, 0))  # Its own limits. Ours are hard ones, which need a capability to raise.
    # asyncio needs a pair. A datagram socket could still send to any address.
    rule(ALLOW, "socketpair", Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM))

    rule(ERRNO(errno.ENOSYS), "clone3")  # Its flags are out of a filter's sight. The C library falls back to clone.
    conditions = {
        "clone": [Arg(0, MASKED_EQ, NEW_NAMESPACE_OR_PARENT, 0)],
        "mkdir": [Arg(1, MASKED_EQ, 0o700, 0o700)],  # No folder that the supervisor cannot look into.
        "mkdirat": [Arg(2, MASKED_EQ, 0o700, 0o700)],
    }
    for name in GATED:
        rule(NOTIFY, name, *conditions.get(name, []))
    return calls


def _drop_capabilities() -> None:
    header, none = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, none):
        raise OSError(ctypes.get_errno(), "capset failed")
