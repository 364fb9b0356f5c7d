"""Reads what each process has held on each card, and what it has asked of the cards. `library/ledger.c` writes it."""

import ctypes
import os
from collections import defaultdict
from pathlib import Path

GB = 2**30
MAX_CARDS, MAX_PROCESSES = 8, 512
COUNTERS = ("kernels", "graph_launches", "collective_bytes", "copied_to_host_bytes", "ipc_bytes")
ByCard = ctypes.c_long * MAX_CARDS


class Account(ctypes.Structure):
    """One process's. What it holds includes the allowance for its CUDA context."""

    _fields_ = [
        ("pid", ctypes.c_long),
        ("role", ctypes.c_char * 64),
        ("held_bytes", ByCard),
        ("peak_bytes", ByCard),
        *[(name, ctypes.c_long) for name in COUNTERS],
    ]


class Ledger(ctypes.Structure):
    _fields_ = [("account_count", ctypes.c_long), ("peak_bytes", ByCard), ("all_accounts", Account * MAX_PROCESSES)]

    @staticmethod
    def create(file):
        Path(file).write_bytes(bytes(ctypes.sizeof(Ledger)))

    @staticmethod
    def read(file):
        return Ledger.from_buffer_copy(Path(file).read_bytes())

    def accounts(self, role=None):
        in_use = self.all_accounts[: self.account_count]
        return [account for account in in_use if role in (None, account.role.decode())]

    def total(self, counter, role=None):
        return sum(getattr(account, counter) for account in self.accounts(role))

    def peak_gb_by_card(self, role):
        """On each card that the role has used, the sum of its processes' peaks."""
        peaks = defaultdict(float)
        for account in self.accounts(role):
            for card, peak in enumerate(account.peak_bytes):
                if peak:
                    peaks[card] += peak / GB
        return dict(peaks)

    def fullest_card_gb(self):
        """The most that all processes together have held on any one card at one moment."""
        return max(self.peak_bytes) / GB


def own_account():
    """For a process on the stand-in that has used a card: a copy of its account as it is now."""
    accounts = Ledger.read(os.environ["STAND_IN_LEDGER"]).accounts()
    return next(account for account in accounts if account.pid == os.getpid())
