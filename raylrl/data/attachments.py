"""Refuses a row that has pictures, sound or video, as the model would be trained on the row's text without them."""

import json
import mimetypes
import re
from collections.abc import Container
from functools import lru_cache
from typing import Any

from raylrl.conversation.turns import ATTACHMENT_KEYS
from raylrl.records import Row

PLACEHOLDER = re.compile(r"<(image|video|audio)>")
"""The mark with which a prompt shows where an attachment belongs."""
MEDIA_TYPES = ("image", "video", "audio")
MAX_NAME_CHARACTERS = 300
"""A cell that is longer than this is taken to hold a media file itself, in base64, and not a file's name."""


def check_is_only_text(row: Row, declared: Container[str]) -> None:
    """Raises ValueError if the row has an attachment that is meant for the model.

    A column with exactly an attachment's name, such as `images`, is refused if it holds or names a media file. That
    rule spares the `declared` columns, which the task lists as its own. If the rest of the row has any placeholder,
    every filled column whose name even begins like an attachment's is refused.
    """
    for name in _columns_named_like_attachments(tuple(row)):
        value = row[name]
        if not value or value == "[]":  # A table's cell may hold an empty list as text.
            continue
        other_columns = {other_name: row[other_name] for other_name in row if other_name != name}
        has_placeholder = PLACEHOLDER.search(json.dumps(other_columns, default=str))
        is_for_the_model = name.lower() in ATTACHMENT_KEYS and name not in declared and _is_attachment(value)
        if is_for_the_model or has_placeholder:
            raise ValueError(
                f"it has a column {name}, and a model can only be given text. If the model needs nothing from that "
                f"column, rename it with data.columns.NAME={name}"
            )


@lru_cache(maxsize=256)
def _columns_named_like_attachments(names: tuple[str, ...]) -> list[str]:
    """Returns those of the names that begin like an attachment's, such as `images` and `image_path`."""
    prefixes = (*ATTACHMENT_KEYS, "img")
    return [name for name in names if name.lower().startswith(prefixes)]


def _is_attachment(value: Any) -> bool:
    """Returns whether a cell holds or names a media file.

    Other short text does not count. For example, a column `image` may name a Docker image.
    """
    if not isinstance(value, str):
        return isinstance(value, list | dict | bytes)
    mime_type, _encoding = mimetypes.guess_type(value)
    names_media_file = mime_type is not None and mime_type.startswith(MEDIA_TYPES)
    is_url_or_json = value.startswith(("http://", "https://", "[", "{"))
    return names_media_file or is_url_or_json or len(value) > MAX_NAME_CHARACTERS
