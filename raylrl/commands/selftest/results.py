"""Runs the self-test's checks, and prints and records the result of each."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from raylrl.console import print_results
from raylrl.errors import RunError, UsageError

Roles = TypeVar("Roles")
"""The running processes that a group of checks shares, such as a model's trainer and its inference engines."""

CheckStatus = Literal["passed", "failed", "not run"]
Outcome = tuple[CheckStatus, str]
"""A check's status, and a sentence on what it measured or why it did not run."""

Check = Callable[[Roles], Awaitable[Outcome | str]] | str
"""A check is an async function that takes the `Roles`. A check that cannot run here is a text that says why.

The function returns an outcome, or just a sentence if it has passed. It raises an error if it has failed in a way that
may leave the roles unfit for the next check.
"""


def pass_or_fail(has_passed: bool, detail: str) -> Outcome:
    status: CheckStatus = "passed" if has_passed else "failed"
    return status, detail


@dataclass(frozen=True)
class Result:
    """One row of the self-test's report."""

    check: str
    status: CheckStatus
    detail: str
    seconds: float
    """The time since the previous row. It includes the time to start any processes for this check."""


@dataclass
class Results:
    """The rows of the report so far."""

    rows: list[Result] = field(default_factory=list)
    _last_row_time: float = field(default_factory=time.monotonic)

    def add(self, check: str, status: CheckStatus, detail: str) -> None:
        """Records and prints the row for the check with this name."""
        seconds = round(time.monotonic() - self._last_row_time, 1)
        self.rows.append(Result(check, status, detail, seconds))
        self._last_row_time = time.monotonic()
        print_results([f"{status:<9}{check:<30}{detail.strip()}"])

    def run_check(self, name: str, check: Callable[[], Outcome]) -> bool:
        """Runs a check that needs no roles, and adds its row. Returns whether the check passed."""
        try:
            status, detail = check()
        except Exception as error:
            status = "failed"
            detail = _describe_error(error)
        self.add(name, status, detail)
        return status == "passed"

    async def run_checks_with(
        self, roles: AbstractAsyncContextManager[Roles], checks: Mapping[str, Check[Roles]]
    ) -> None:
        """Starts `roles`, runs the checks on them in order, and adds a row for each check.

        A check that raises an error fails, and those after it are not run. If the roles do not start, the first check
        fails with that cause. The roles are not started at all if no check can run here.
        """
        unfinished_checks = {name: check for name, check in checks.items() if not isinstance(check, str)}
        try:
            if unfinished_checks:
                async with roles as started_roles:
                    for name, check in list(unfinished_checks.items()):
                        result = await check(started_roles)
                        if isinstance(result, str):
                            self.add(name, "passed", result)
                        else:
                            self.add(name, *result)
                        del unfinished_checks[name]
        except Exception as error:
            if unfinished_checks:
                failed_name, *later_names = unfinished_checks
                self.add(failed_name, "failed", _describe_error(error))
                for name in later_names:
                    self.add(name, "not run", f"its roles ended when {failed_name} failed")
            else:  # Every check has run, so the error came as the roles were being stopped.
                last_name = list(checks)[-1]
                self.add(f"stopping after {last_name}", "failed", _describe_error(error))

        for name, reason in checks.items():
            if isinstance(reason, str):
                self.add(name, "not run", reason)


def _describe_error(error: Exception) -> str:
    """Returns the message of one of raylrl's errors, and the type too for any other error."""
    if isinstance(error, RunError | UsageError):
        return str(error)
    return repr(error)
