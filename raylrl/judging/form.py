"""A verdict's form, as the engines and the client of a remote judge see it."""

from typing import Any, Protocol


class Form(Protocol):
    def pattern(self, max_tokens: int) -> str:
        """A regular expression. Every text that matches it is a verdict, and fits in `max_tokens`."""

    def schema(self) -> dict[str, Any] | None:
        """A JSON schema, if the verdict is JSON."""

    def fault(self, answer: str) -> str | None:
        """Why `answer` is no verdict, or None."""
