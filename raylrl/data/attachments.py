"""Refuses a row that has pictures, sound or video. The model would be trained on its text without them."""

import json
import mimetypes
import re
from collections.abc import Container
from functools import lru_cache
from typing import Any

from raylrl.conversation.turns import ATTACHMENT_KEYS
from raylrl.records import Row

PLACEHOLDER = re.compile(r"<(image|video|audio)>")
MAX_NAME_CHARACTERS = 300  # A longer text is the file itself, in base64.


def check_is_only_text(row: Row, declared: Container[str]) -> None:
    """A task that lists such a column among its `declared` ones uses it in a way of its own."""
    for name in _columns_of_attachments(tuple(row)):
        if not row[name] or row[name] == "[]":
            continue
        texts = json.dumps({other: row[other] for other in row if other != name}, default=str)
        is_for_the_model = name.lower() in ATTACHMENT_KEYS and name not in declared and _is_attachment(row[name])
        if is_for_the_model or PLACEHOLDER.search(texts):
            raise ValueError(
                f"it has a column {name}, and a model can only be given text. If the model needs nothing from that "
                f"column, rename it with data.columns.NAME={name}"
            )


@lru_cache(256)
def _columns_of_attachments(names: tuple[str, ...]) -> list[str]:
    """Such as `images` and `image_path`."""
    return [name for name in names if name.lower().startswith((*ATTACHMENT_KEYS, "img"))]


def _is_attachment(value: Any) -> bool:
    """A short name that is neither a file's nor a URL is something else, such as a container's image."""
    if not isinstance(value, str):
        return isinstance(value, list | dict | bytes)
    kind, _ = mimetypes.guess_type(value)
    is_media_file = str(kind).startswith(("image", "video", "audio"))
    return is_media_file or value.startswith(("http://", "https://", "[", "{")) or len(value) > MAX_NAME_CHARACTERS
