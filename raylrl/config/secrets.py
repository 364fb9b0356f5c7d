"""Keeps credentials out of what is printed and stored."""

import re
from typing import Any

SECRET_KEY = re.compile(r"(api[_-]?key|secret|password|authorization|(^|_)token)$", re.IGNORECASE)
URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")


def without_password(url: str) -> str:
    return URL_PASSWORD.sub("***@", url)


def word_without_secrets(word: str) -> str:
    """For a `key=value` word, whose value may be a table that holds a secret."""
    key, _, value = word.partition("=")
    names = [key.rpartition(".")[2], *re.findall(r"([\w-]+)['\"]?\s*:", value if value.startswith("{") else "")]
    return f"{key}=***" if any(map(SECRET_KEY.search, names)) else without_password(word)


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: "***" if SECRET_KEY.search(str(key)) else without_secrets(it) for key, it in value.items()}
    return without_password(value) if isinstance(value, str) else value
