"""Reads the settings that a user gives, as `key=value` *words* on the command line or in a YAML file.

Both become a *tree*: a nested dictionary, in which `loss.clip=0.3` is `{"loss": {"clip": 0.3}}`, and the *path* of that
value is `["loss", "clip"]`. Keys are checked here against the *schema*, the class that declares the settings. Values
are checked later, once all the layers of defaults have been merged under them. A *section* is a group of settings, such
as `loss`. A *source* is a file or a data set of rows, and may have a name, as in `data.train.math`.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from omegaconf import OmegaConf
from pydantic import BaseModel, SecretStr

from raylrl.config.data import DataSettings, expand_source_shorthand
from raylrl.config.kinds import is_section
from raylrl.errors import UsageError, did_you_mean, first_line

SettingsTree = dict[str, Any]
HIDDEN_DOLLAR = "\ufdd3"  # This Unicode non-character stands in for "$" while OmegaConf parses a text.
SOURCE_FIELDS = ("train", "eval")  # The fields of `data` that hold one source of rows, or several named ones.
# This stands in for the type of everything at and below data.train and data.eval. The keys that a named source may have
# depend on its task, so they are checked later.
_TYPE_OF_SOURCES = object()


def split_key_value_words(words: Sequence[str]) -> dict[str, str]:
    """Returns the unparsed value of each `key=value` or `--key=value` word, by key. A repeated key's last word wins."""
    texts_by_key = {}
    for word in words:
        has_a_key = "=" in word.lstrip("=")  # This is false for "steps" and for "=3".
        if not has_a_key:
            raise UsageError(f'"{word}" is not a setting. Write key=value, with no space around the "=".')
        key, text = word.removeprefix("--").split("=", 1)
        texts_by_key[key] = text
    return texts_by_key


def parse_setting_words(words: dict[str, str], schema: type[BaseModel]) -> SettingsTree:
    """Returns the tree for `words`, which maps dotted keys to unparsed values. Raises for a key that `schema` lacks."""
    tree: SettingsTree = {}
    for key, text in words.items():
        path = key.split(".")
        value = _parse_value(key, text, _type_at(path, schema))
        tree = deep_merge(tree, with_named_sources(nest_at_path(path, value)))
    return tree


def nest_at_path(path: Sequence[str], value: Any) -> SettingsTree:
    """Returns the tree that holds only `value`, at `path`."""
    name, *inner_path = path
    if not inner_path:
        return {name: value}
    return {name: nest_at_path(inner_path, value)}


def deep_merge(*layers: SettingsTree) -> SettingsTree:
    """Returns the trees merged into a new one. Dictionaries are merged key by key, and otherwise later values win."""
    merged: SettingsTree = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict):
                below = merged.get(key)
                value = deep_merge(below if isinstance(below, dict) else {}, value)
            merged[key] = value
    return merged


def leaf_paths(tree: SettingsTree) -> Iterator[tuple[str, ...]]:
    """Yields the path of each value in `tree`. An empty dictionary counts as a value."""
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            for inner_path in leaf_paths(value):
                yield (str(name), *inner_path)
        else:
            yield (str(name),)


def with_named_sources(tree: SettingsTree) -> SettingsTree:
    """Returns `tree` with each `data.train.NAME: FILE` written out as `data.train.NAME.path: FILE`, and likewise eval.

    A later layer can then change one key of that source and keep its path. A list of files stays a list, which a later
    layer replaces whole.
    """
    if not isinstance(tree.get("data"), dict):
        return tree
    data = dict(tree["data"])
    for name in SOURCE_FIELDS:
        if isinstance(data.get(name), dict):
            data[name] = expand_source_shorthand(data[name])
    return tree | {"data": data}


def read_settings_yaml(path: str | Path) -> SettingsTree:
    """Returns the tree in a YAML file of settings. Its keys are not checked."""
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
        tree = deepcopy(_parsed_yaml(text))  # The caller may change it, and the cached one must stay as it is.
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except Exception as error:  # The errors of YAML and of OmegaConf share no base class.
        reason = " ".join(str(error).split())
        raise UsageError(f"{path} is not a valid YAML file: {reason}") from None
    if not isinstance(tree, dict):
        raise UsageError(f"{path} must hold settings as `key: value` lines, not a list.")
    return with_named_sources({str(key): value for key, value in tree.items()})


@lru_cache
def _parsed_yaml(text: str) -> Any:
    """Parses a file's text. This is cached, as a command reads the same few files for each profile and each source."""
    return _parsed_without_references(OmegaConf.create, text)


def _parsed_without_references(parse: Callable[[str], Any], text: str) -> Any:
    """Returns what `parse`, a function of OmegaConf, makes of `text`, as plain dictionaries and lists.

    OmegaConf takes "${" for the start of a reference to another value, and so refuses much LaTeX. The dollar is
    therefore hidden from it.
    """
    config = parse(text.replace("${", HIDDEN_DOLLAR + "{"))
    return _with_dollars_restored(OmegaConf.to_container(config))


def _with_dollars_restored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_dollars_restored(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_dollars_restored(item) for item in value]
    if isinstance(value, str):
        return value.replace(HIDDEN_DOLLAR, "$")
    return value


def check_keys_are_known(tree: SettingsTree, schema: type[BaseModel]) -> None:
    """Raises for the first key in `tree` that `schema` does not have."""
    for path in leaf_paths(tree):
        _type_at(path, schema)


def _type_at(path: Sequence[str], schema: type[BaseModel]) -> Any:
    """Returns the declared type of the setting at `path`. Raises, with a suggestion, if there is no such setting."""
    annotation: Any = schema
    for depth, name in enumerate(path):
        is_free_form = annotation in (Any, dict[str, Any] | None)  # The second is the type of an optional dictionary.
        if is_free_form or annotation is _TYPE_OF_SOURCES:
            break
        if get_origin(annotation) is dict:
            _, annotation = get_args(annotation)
        elif annotation is DataSettings and name in SOURCE_FIELDS:
            annotation = _TYPE_OF_SOURCES
        elif is_section(annotation) and name in annotation.model_fields:
            annotation = annotation.model_fields[name].annotation
        else:
            raise UsageError(f"Unknown setting {'.'.join(path)}. {_suggestion(path, depth, schema)}")
    return annotation


def _suggestion(path: Sequence[str], depth: int, schema: type[BaseModel]) -> str:
    """Returns a sentence that offers a key in place of `path`, of which only the first `depth` names are known.

    If just one setting ends in the same name, that is offered: `models.policy.sampling.max_tokens` for
    `models.policy.max_tokens`. Otherwise the key with the nearest spelling in the same section is offered.
    """
    is_within_a_model = path[0] == "models" and depth > 1
    known_keys = _all_keys(schema, model_name=path[1] if is_within_a_model else "policy")
    section_prefix = "".join(f"{name}." for name in path[:depth])

    namesakes = [key for key in known_keys if key.split(".")[-1] == path[-1]]
    namesakes_in_section = [key for key in namesakes if key.startswith(section_prefix)]
    candidates = namesakes_in_section or namesakes
    if len(candidates) == 1:
        return f"Did you mean {candidates[0]}?"

    neighbours = [key for key in known_keys if key.startswith(section_prefix) and key.count(".") < len(path)]
    return did_you_mean(".".join(path), neighbours or known_keys)


def _all_keys(schema: type[BaseModel], model_name: str, prefix: str = "") -> list[str]:
    """Returns the dotted key of each section and setting in `schema`. Under `models`, it lists `model_name`."""
    keys = []
    for name, field in schema.model_fields.items():
        annotation: Any = field.annotation
        key = prefix + name
        keys.append(key)
        if is_section(annotation):
            keys += _all_keys(annotation, model_name, f"{key}.")
        elif get_origin(annotation) is dict:
            _, entry_type = get_args(annotation)
            if is_section(entry_type):
                keys += _all_keys(entry_type, model_name, f"{key}.{model_name}.")
    return keys


def _parse_value(key: str, text: str, annotation: Any) -> Any:
    """Returns the value of the word `key=text`, for a setting whose declared type is `annotation`."""
    if annotation is _TYPE_OF_SOURCES:
        is_list_or_dictionary = text[:1] + text[-1:] in ("[]", "{}")  # This looks at the first and last characters.
        # A source's system prompt is text even if it begins and ends with brackets.
        stays_text = not is_list_or_dictionary or key.endswith("system_prompt")
    else:
        stays_text = _is_text(annotation)
    if stays_text:  # YAML would cut text at "#", and would read "1e3" as a number.
        return None if text == "null" else text

    try:  # OmegaConf parses whole words, so the text gets the placeholder key "value".
        tree = _parsed_without_references(lambda word: OmegaConf.from_dotlist([word]), f"value={text}")
    except Exception as error:
        raise UsageError(f'Cannot read {key}="{text}": {first_line(error)}.') from None
    return tree["value"]


def _is_text(annotation: Any) -> bool:
    """Returns whether a setting of this type holds text, or either text or None."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        return all(isinstance(choice, str) for choice in arguments)
    if origin is Annotated:
        return _is_text(arguments[0])
    if annotation in (str, Path, SecretStr):
        return True
    is_optional = type(None) in arguments
    return is_optional and any(_is_text(alternative) for alternative in arguments)
