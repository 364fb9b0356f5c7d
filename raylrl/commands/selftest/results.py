"""What each check came to."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from raylrl.console import print_results
from raylrl.errors import RunError, UsageError

T = TypeVar("T")
CheckStatus = Literal["passed", "failed", "not run"]
Outcome = tuple[CheckStatus, str]
Check = Callable[[T], Awaitable[Outcome | str]] | str
"""A function of its roles, or else the reason why it cannot run here.

The function returns what it found if it passes, or any other outcome that leaves the roles fit for the next check.
"""


def outcome(has_passed: bool, found: str) -> Outcome:
    return "passed" if has_passed else "failed", found


@dataclass(frozen=True)
class Result:
    check: str
    status: CheckStatus
    detail: str
    seconds: float


@dataclass
class Results:
    rows: list[Result] = field(default_factory=list)
    _since: float = field(default_factory=time.monotonic)

    def add(self, check: str, status: CheckStatus, detail: str) -> None:
        self.rows.append(Result(check, status, detail, round(time.monotonic() - self._since, 1)))
        self._since = time.monotonic()
        print_results([f"{status:<9}{check:<30}{detail.strip()}"])

    def attempt(self, name: str, check: Callable[[], Outcome]) -> bool:
        """Runs a check that needs no roles. Returns whether it passed."""
        try:
            self.add(name, *check())
        except Exception as error:
            self.add(name, "failed", _cause(error))
        return self.rows[-1].status == "passed"

    async def add_all(self, roles: AbstractAsyncContextManager[T], checks: Mapping[str, Check[T]]) -> None:
        """The checks share `roles`. If those do not start, the first check fails with that cause."""
        waiting = {name: it for name, it in checks.items() if not isinstance(it, str)}
        try:
            if waiting:
                async with roles as started:
                    for name, check in list(waiting.items()):
                        found = await check(started)
                        outcome: Outcome = ("passed", found) if isinstance(found, str) else found
                        self.add(name, *outcome)
                        del waiting[name]
        except Exception as error:
            failed, *later = waiting or [f"stopping after {list(checks)[-1]}"]
            self.add(failed, "failed", _cause(error))
            for name in later:
                self.add(name, "not run", f"its roles ended when {failed} failed")
        for name, reason in checks.items():
            if isinstance(reason, str):
                self.add(name, "not run", reason)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, RunError | UsageError) else repr(error)
