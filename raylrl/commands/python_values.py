"""Python's values as settings. Rows, functions and classes go into files, which the settings then name."""

import hashlib
import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from raylrl.config.overrides import merge, nested
from raylrl.data.arrow import with_unpadded_calls
from raylrl.errors import UsageError, first_line
from raylrl.filesystem import write_whole
from raylrl.models.files import cache_folder, private_folder
from raylrl.tasks.user_code import PICKLED

OF_ROWS = re.compile(r"data\.(train|eval)(\.[^.]+(\.path)?)?")


def as_settings(value: Any, key: str = "") -> Any:
    """A dictionary's keys may have dots, as on the command line."""
    if OF_ROWS.fullmatch(key) and isinstance(value, Mapping) and hasattr(value, "with_format"):
        raise UsageError(f"{key} is a data set of several splits ({', '.join(map(str, value))}). Give one of them.")
    if OF_ROWS.fullmatch(key) and (rows := _rows_in(value)) is not None:
        return _rows_file(rows, key)
    if isinstance(value, Mapping):
        # Below the top, a dot may be part of a name, as in a hub id.
        paths = ([str(name)] if key else str(name).split(".") for name in value)
        parts = (as_settings(it, f"{key}.{name}".lstrip(".")) for name, it in value.items())
        return merge(*map(nested, paths, parts))
    if isinstance(value, list | tuple):
        return [as_settings(it, f"{key}.{place}") for place, it in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return _pickle_file(value, key)
    if not isinstance(value := _plain(value), str | int | float | list | None):
        raise UsageError(f"{key} is a {type(value).__name__}. A model is named by its folder or its hub id.")
    return value


def _rows_in(value: Any) -> Iterable[Any] | None:
    """None for a path, and for a list or a table of sources."""
    if isinstance(value, str | os.PathLike | Mapping | None):
        return None
    if isinstance(value, list | tuple):
        return value if not value or isinstance(value[0], Mapping) else None
    if hasattr(value, "to_dicts"):  # polars
        return [with_unpadded_calls(row, row) for row in value.to_dicts()]
    if hasattr(value, "iloc"):  # pandas, whose several kinds of missing value all become None
        return list(map(_from_pandas, value.astype(object).where(value.notna(), None).to_dict("records")))
    if hasattr(value, "with_format"):  # datasets
        return (with_unpadded_calls(row, row) for row in value.with_format(None))
    return value if isinstance(value, Iterable) else None


def _from_pandas(row: dict[str, Any]) -> dict[str, Any]:
    """A list that has come from Arrow, as by `read_parquet`, is a NumPy array."""
    from_arrow = [name for name, cell in row.items() if getattr(cell, "ndim", 0)]
    return with_unpadded_calls(row | {name: _with_lists(row[name]) for name in from_arrow}, from_arrow)


def _with_lists(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, list):
        return [_with_lists(item) for item in value]
    return {key: _with_lists(inner) for key, inner in value.items()} if isinstance(value, dict) else value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _rows_file(rows: Iterable[Any], key: str) -> str:
    def encoded(value: Any) -> Any:
        if hasattr(value, "tolist") or hasattr(value, "isoformat"):
            return value.isoformat() if hasattr(value, "isoformat") else value.tolist()
        raise UsageError(f"{key} holds a {type(value).__name__}. A row can have text, numbers, lists and dictionaries.")

    lines = (json.dumps(dict(it) if isinstance(it, Mapping) else it, default=encoded) + "\n" for it in rows)
    name = next(it for it in reversed(key.split(".")) if it != "path")
    return _kept(f"{name}.jsonl", "".join(lines).encode())


def _pickle_file(value: Any, key: str) -> str:
    name = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    name = name if name.isidentifier() else re.sub(r"\W", "_", key)  # As for a lambda.
    own = _own_modules(value)
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return f"{_kept(f'objects{PICKLED}', cloudpickle.dumps({name: value}))}:{name}"
    except Exception as error:  # Each object that cannot be pickled says so in its own way.
        raise UsageError(f"{key} cannot be sent to other processes: {first_line(error)}.") from None
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _own_modules(value: Any) -> list[ModuleType]:
    """The user's own, beside the notebook or beside the object's file. Other nodes could not import them."""
    home = getattr(sys.modules.get(getattr(value, "__module__", "")), "__file__", None)
    folders = [Path.cwd(), *([Path(home).parent] if home else [])]
    installed = [Path(__file__).parents[1], *map(Path, map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))]
    found = []
    for name, module in sys.modules.copy().items():
        if (file := getattr(module, "__dict__", {}).get("__file__")) and name == module.__name__:
            is_near, is_installed = (any(map(Path(file).is_relative_to, it)) for it in (folders, installed))
            if is_near and not is_installed and file.endswith(".py") and "site-packages" not in file:
                found.append(module)
    return [it for it in found if it.__name__ not in cloudpickle.list_registry_pickle_by_value()]


def _kept(name: str, content: bytes) -> str:
    """Named by its content, so that a resume or a fork finds the very same."""
    private_folder("python")  # A pickled function holds the values that it refers to, perhaps a key.
    file = cache_folder(f"python/{hashlib.sha256(content).hexdigest()[:20]}") / name
    write_whole(file, content)
    return str(file)
