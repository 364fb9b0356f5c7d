"""Standard error, where all that is not a result goes."""

import sys


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
