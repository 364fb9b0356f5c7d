"""When a replica had a call in flight."""

import time


class Activity:
    def __init__(self) -> None:
        self.calls = 0
        self._since = 0.0
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> None:
        self._since = self._since if self.calls else time.time()
        self.calls += 1

    def __exit__(self, *exception: object) -> None:
        self.calls -= 1
        if not self.calls:
            self._spans.append((self._since, time.time()))

    def take(self) -> list[tuple[float, float]]:
        """The starts and ends since it was last asked. A span that goes on is cut here."""
        spans, self._spans, now = self._spans, [], time.time()
        if self.calls:
            spans.append((self._since, now))
            self._since = now
        return spans
