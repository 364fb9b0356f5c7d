"""Turns the keywords of `raylrl.train` and `raylrl.evaluate` into settings that can be written as JSON.

The command runs in another process. So rows, functions and classes are written to files, which the settings then name.
"""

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

from raylrl.config.overrides import SettingsTree, deep_merge, nest_at_path
from raylrl.data.arrow import with_unpadded_calls
from raylrl.errors import UsageError, first_line
from raylrl.filesystem import write_atomically
from raylrl.models.files import cache_folder, private_cache_folder
from raylrl.tasks.user_code import PICKLE_SUFFIX

# The keys whose value may be rows: data.train, data.train.NAME and data.train.NAME.path, and the same for data.eval.
KEY_OF_ROWS = re.compile(r"data\.(train|eval)(\.[^.]+(\.path)?)?")
DIGEST_CHARACTERS = 20


def to_json_settings(value: Any, key: str = "") -> Any:
    """Returns `value`, which was given for the setting `key`, as plain JSON values. The top level has the key ""."""
    if KEY_OF_ROWS.fullmatch(key):
        if isinstance(value, Mapping) and _is_hugging_face_data(value):
            splits = ", ".join(str(split) for split in value)
            raise UsageError(f"{key} is a data set of several splits ({splits}). Give one of them.")
        rows = _rows_in(value)
        if rows is not None:
            return _write_rows(rows, key)
    if isinstance(value, Mapping):
        return _mapping_as_settings(value, key)
    if isinstance(value, list | tuple):
        return [to_json_settings(item, f"{key}.{index}") for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return _write_pickle(value, key)

    plain_value = _without_numpy(value)
    if not isinstance(plain_value, str | int | float | list | None):
        raise UsageError(f"{key} is a {type(plain_value).__name__}. A model is named by its folder or its hub id.")
    return plain_value


def _mapping_as_settings(mapping: Mapping[Any, Any], key: str) -> SettingsTree:
    """Returns a nested dictionary. At the top level, a name may have dots in it, as on the command line."""
    is_top_level = not key
    tree: SettingsTree = {}
    for name, value in mapping.items():
        # Below the top level, a dot may be part of a name, as in a hub id.
        path = str(name).split(".") if is_top_level else [str(name)]
        inner_key = f"{key}.{name}".lstrip(".")
        tree = deep_merge(tree, nest_at_path(path, to_json_settings(value, inner_key)))
    return tree


def _is_hugging_face_data(value: Any) -> bool:
    """Returns whether `value` is a `Dataset` or a `DatasetDict`, without importing their library."""
    return hasattr(value, "with_format")


def _rows_in(value: Any) -> Iterable[Any] | None:
    """Returns the rows of a data frame, a data set or an iterable, or None if `value` only names files of rows.

    Arrow gives all the values in a column one schema, so each tool call is padded with the other calls' arguments, as
    nulls. `with_unpadded_calls` removes those nulls from the columns that it is given.
    """
    if isinstance(value, str | os.PathLike | Mapping | None):
        return None
    if isinstance(value, list | tuple):
        is_list_of_files = bool(value) and not isinstance(value[0], Mapping)
        return None if is_list_of_files else value
    if hasattr(value, "to_dicts"):  # It is a polars data frame.
        return [with_unpadded_calls(row, row.keys()) for row in value.to_dicts()]
    if hasattr(value, "iloc"):  # It is a pandas data frame.
        frame = value.astype(object).where(value.notna(), None)  # Its several kinds of missing value all become None.
        return [_from_pandas(row) for row in frame.to_dict("records")]
    if _is_hugging_face_data(value):
        return (with_unpadded_calls(row, row.keys()) for row in value.with_format(None))  # None gives plain values.
    if isinstance(value, Iterable):
        return value
    return None


def _from_pandas(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a row with lists in place of NumPy arrays, which is how pandas holds a list that came from Arrow."""
    array_columns = [name for name, cell in row.items() if getattr(cell, "ndim", 0) > 0]
    converted_cells = {name: _with_lists(row[name]) for name in array_columns}
    return with_unpadded_calls(row | converted_cells, array_columns)


def _with_lists(value: Any) -> Any:
    """Returns `value` with a list in place of each NumPy array in it, at any depth."""
    value = _without_numpy(value)
    if isinstance(value, list):
        return [_with_lists(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_lists(inner) for key, inner in value.items()}
    return value


def _without_numpy(value: Any) -> Any:
    """Returns a NumPy array or scalar as Python's list or number, and any other value as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _write_rows(rows: Iterable[Any], key: str) -> str:
    """Writes the rows to a JSON Lines file, and returns its path."""

    def as_json(value: Any) -> Any:
        if hasattr(value, "isoformat"):  # It is a date or a time.
            return value.isoformat()
        if hasattr(value, "tolist"):
            return value.tolist()
        raise UsageError(f"{key} holds a {type(value).__name__}. A row can have text, numbers, lists and dictionaries.")

    lines = []
    for row in rows:
        plain_row = dict(row) if isinstance(row, Mapping) else row
        lines.append(json.dumps(plain_row, default=as_json) + "\n")
    # The rows of data.train go into train.jsonl, and those of data.train.math.path into math.jsonl.
    names_in_key = [name for name in key.split(".") if name != "path"]
    return _write_to_cache(f"{names_in_key[-1]}.jsonl", "".join(lines).encode())


def _write_pickle(value: Any, key: str) -> str:
    """Pickles a function or a class into a file, and returns the `FILE:NAME` by which a setting refers to it."""
    unwrapped = getattr(value, "func", value)  # A functools.partial goes by the name of its function.
    name = getattr(unwrapped, "__name__", type(value).__name__)
    if not name.isidentifier():  # A lambda's name is "<lambda>", so it is named after its setting.
        name = re.sub(r"\W", "_", key)

    # Other nodes could not import the user's own modules, so their code goes into the pickle.
    user_modules = _user_modules(value)
    for module in user_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        file = _write_to_cache(f"objects{PICKLE_SUFFIX}", cloudpickle.dumps({name: value}))
    except Exception as error:  # Each object that cannot be pickled says so in its own way.
        raise UsageError(f"{key} cannot be sent to other processes: {first_line(error)}.") from None
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)
    return f"{file}:{name}"


def _user_modules(value: Any) -> list[ModuleType]:
    """Returns the imported modules that are not installed, and lie in the working directory or beside `value`'s file.

    A module that someone has already told cloudpickle to pickle by value is left out, so that it stays registered.
    """
    user_folders = [Path.cwd()]
    defining_module = sys.modules.get(getattr(value, "__module__", ""))
    defining_file = getattr(defining_module, "__file__", None)
    if defining_file:
        user_folders.append(Path(defining_file).parent)
    raylrl_folder = Path(__file__).parents[1]
    library_folders = [raylrl_folder]
    library_folders += [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    registered_names = cloudpickle.list_registry_pickle_by_value()

    user_modules = []
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")  # Asking a lazy module for an attribute would load it.
        is_under_another_name = bool(file) and name != module.__name__
        if not file or is_under_another_name or name in registered_names:
            continue
        is_nearby = any(Path(file).is_relative_to(folder) for folder in user_folders)
        is_installed = "site-packages" in file or any(Path(file).is_relative_to(folder) for folder in library_folders)
        if is_nearby and not is_installed and file.endswith(".py"):
            user_modules.append(module)
    return user_modules


def _write_to_cache(name: str, content: bytes) -> str:
    """Writes a file, and returns its path. Its folder is named by its content, so that a resume finds the same path."""
    # This makes the cache's "python" folder readable only by this user, as a pickled function may hold an API key.
    private_cache_folder("python")
    digest = hashlib.sha256(content).hexdigest()[:DIGEST_CHARACTERS]
    file = cache_folder(f"python/{digest}") / name
    write_atomically(file, content)
    return str(file)
