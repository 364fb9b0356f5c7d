"""Refuses a row that has pictures, sound or video. The model would be trained on its text without them."""

import json
import mimetypes
import re
from collections.abc import Container
from typing import Any

from raylrl.conversation.turns import ATTACHMENT_KEYS
from raylrl.records import Row

SPELLINGS = {spelling for key in ATTACHMENT_KEYS for spelling in (key, key.title(), key.upper())}
PLACEHOLDER = re.compile(r"<(image|video|audio)>")
MAX_NAME_CHARACTERS = 300  # A longer text is the file itself, in base64.


def check_is_only_text(row: Row, declared: Container[str]) -> None:
    """A task that lists such a column among its `declared` ones uses it in a way of its own."""
    if SPELLINGS.isdisjoint(row):
        return
    for name, value in row.items():
        if name not in SPELLINGS or not value or value == "[]":
            continue
        texts = json.dumps({other: row[other] for other in row if other != name}, default=str)
        if PLACEHOLDER.search(texts) or (name not in declared and _is_attachment(value)):
            raise ValueError(
                f"it has a column {name}, and a model can only be given text. If the model needs nothing from that "
                f"column, rename it with data.columns.NAME={name}"
            )


def _is_attachment(value: Any) -> bool:
    """A short name that is neither a file's nor a URL is something else, such as a container's image."""
    if not isinstance(value, str):
        return isinstance(value, list | dict | bytes)
    kind, _ = mimetypes.guess_type(value)
    is_media_file = str(kind).startswith(("image", "video", "audio"))
    return is_media_file or value.startswith(("http://", "https://", "[", "{")) or len(value) > MAX_NAME_CHARACTERS
