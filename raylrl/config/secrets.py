"""Keeps credentials out of what is printed and stored."""

import re
from typing import Any

MASK = "***"
SECRET_KEY = re.compile(r"(api[_-]?key|secret|password|authorization|(^|[_-])token)$", re.IGNORECASE)
OF_A_TOKENIZER = re.compile(r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|think)_token$", re.IGNORECASE)
URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")
URL_QUERY = re.compile(r"\b\w+://[^\s?]*\?\S+")
# A key goes by many names there, so only values that are known to be none are shown.
QUERY_VALUE = re.compile(r"(?<=[?&])(?!(?:api-version|region|endpoint_override|scheme)=)([^=&]+)=[^&'\"]*")


def without_password(text: str) -> str:
    """Of each URL in it, before the host or in the query."""
    return URL_QUERY.sub(lambda url: QUERY_VALUE.sub(rf"\1={MASK}", url[0]), URL_PASSWORD.sub(f"{MASK}@", text))


def word_without_secrets(word: str) -> str:
    """For a `key=value` word, whose value may be a table or a list that holds a secret."""
    key, _, value = word.partition("=")
    inner = re.findall(r"([\w-]+)['\"]?\s*:", value if value.startswith(("{", "[")) else "")
    return f"{key}={MASK}" if any(map(_is_secret, [key.rpartition(".")[2], *inner])) else without_password(word)


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: MASK if _is_secret(str(key)) else without_secrets(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_secrets, value))
    return without_password(value) if isinstance(value, str) else value


def _is_secret(key: str) -> bool:
    return bool(SECRET_KEY.search(key)) and not OF_A_TOKENIZER.search(key)
