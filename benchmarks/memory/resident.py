"""Reads this process's resident memory, and its peak, from Linux's /proc."""

from pathlib import Path

RESET_PEAK = "5"  # The code that /proc/self/clear_refs takes for this. See `man 5 proc`.


def resident_kb():
    """Returns the present resident size."""
    return _status_kb("VmRSS")


def peak_resident_kb():
    """Returns the highest resident size since the process began, or since the last `forget_peak`."""
    return _status_kb("VmHWM")


def forget_peak():
    Path("/proc/self/clear_refs").write_text(RESET_PEAK)


def _status_kb(field):
    """Returns the number from the field's line in the process's status, such as "VmRSS:     1234 kB"."""
    for line in Path("/proc/self/status").read_text().splitlines():
        name, _, value = line.partition(":")
        if name == field:
            return int(value.removesuffix("kB"))
    raise KeyError(field)
