"""`key=value` words and YAML files, as nested dictionaries whose keys are checked against the settings' types."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from omegaconf import OmegaConf
from pydantic import BaseModel, SecretStr

from raylrl.config.data import DataSettings, named_sources
from raylrl.config.kinds import is_section
from raylrl.errors import UsageError, did_you_mean, first_line

Tree = dict[str, Any]
HIDDEN_DOLLAR = "\ufdd3"  # A Unicode non-character.
_SOURCES = object()  # At and below data.train, a word is text unless it is in brackets. Their tasks check the keys.


def split_words(words: Sequence[str]) -> dict[str, str]:
    """Dotted keys and their unparsed values. The last of a repeated key wins."""
    for word in words:
        if "=" not in word.lstrip("="):
            raise UsageError(f'"{word}" is not a setting. Write key=value, with no space around the "=".')
    return dict(word.removeprefix("--").split("=", 1) for word in words)


def parse_words(words: dict[str, str], schema: type[BaseModel]) -> Tree:
    tree: Tree = {}
    for key, text in words.items():
        value = _parse_value(key, text, _type_at(key.split("."), schema))
        tree = merge(tree, with_named_sources(nested(key.split("."), value)))
    return tree


def nested(path: Sequence[str], value: Any) -> Tree:
    """The tree that holds only `value`, at `path`."""
    return {path[0]: nested(path[1:], value) if path[1:] else value}


def with_named_sources(tree: Tree) -> Tree:
    """With each named source as a table, so that a later layer can change one of its keys. A list is replaced whole."""
    if not isinstance(data := tree.get("data"), dict):
        return tree
    return tree | {
        "data": data | {key: named_sources(data[key]) for key in ("train", "eval") if isinstance(data.get(key), dict)}
    }


def read_yaml(path: str | Path) -> Tree:
    try:
        tree = deepcopy(_parsed_yaml(Path(path).expanduser().read_text("utf-8-sig")))
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except Exception as error:  # YAML and OmegaConf share no base class.
        raise UsageError(f"{path} is not a valid YAML file: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise UsageError(f"{path} must hold settings as `key: value` lines, not a list.")
    return with_named_sources({str(key): value for key, value in tree.items()})


@lru_cache
def _parsed_yaml(text: str) -> Any:
    """A job reads the same few files for each of its profiles and sources, and parsing them is most of its cost."""
    return _parsed_by(OmegaConf.create, text)


def _parsed_by(parse: Callable[[str], Any], text: str) -> Any:
    """OmegaConf takes "${" for the start of a reference, and refuses much LaTeX. So it does not get to see that."""

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(it) for key, it in value.items()}
        if isinstance(value, list):
            return list(map(restored, value))
        return value.replace(HIDDEN_DOLLAR, "$") if isinstance(value, str) else value

    return restored(OmegaConf.to_container(parse(text.replace("${", f"{HIDDEN_DOLLAR}{{"))))


def check_keys(tree: Tree, schema: type[BaseModel]) -> None:
    for path in _leaf_paths(tree):
        _type_at(path, schema)


def merge(*layers: Tree) -> Tree:
    """Later layers win, key by key."""
    merged: Tree = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict):
                below = merged.get(key)
                value = merge(below if isinstance(below, dict) else {}, value)
            merged[key] = value
    return merged


def _leaf_paths(tree: Tree) -> Iterator[list[str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from ([str(key), *rest] for rest in _leaf_paths(value))
        else:
            yield [str(key)]


def _type_at(path: list[str], schema: type[BaseModel]) -> Any:
    current: Any = schema
    for depth, part in enumerate(path):
        if current in (Any, dict[str, Any] | None) or current is _SOURCES:
            break
        if get_origin(current) is dict:
            current = get_args(current)[1]
        elif is_section(current) and part in current.model_fields:
            is_sources = current is DataSettings and part in ("train", "eval")
            current = _SOURCES if is_sources else current.model_fields[part].annotation
        else:
            known = _all_keys(schema, model=path[1] if path[0] == "models" and depth > 1 else "policy")
            raise UsageError(f"Unknown setting {'.'.join(path)}. {_suggestion(path, depth, known)}")
    return current


def _suggestion(path: list[str], depth: int, known: list[str]) -> str:
    """Offers the same name in another section if there is just one, and else the nearest beside it."""
    section = "".join(f"{part}." for part in path[:depth])
    moved = [key for key in known if key.split(".")[-1] == path[-1]]
    moved = [key for key in moved if key.startswith(section)] or moved
    if len(moved) == 1:
        return f"Did you mean {moved[0]}?"
    beside = [key for key in known if key.startswith(section) and key.count(".") < len(path)]
    return did_you_mean(".".join(path), beside or known)


def _all_keys(schema: type[BaseModel], model: str, prefix: str = "") -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        inner: Any = field.annotation
        keys.append(prefix + name)
        if get_origin(inner) is dict and is_section(get_args(inner)[1]):
            keys += _all_keys(get_args(inner)[1], model, f"{prefix}{name}.{model}.")
        elif is_section(inner):
            keys += _all_keys(inner, model, f"{prefix}{name}.")
    return keys


def _is_text(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return all(isinstance(choice, str) for choice in arguments)
    if origin is Annotated:
        return _is_text(arguments[0])
    return annotation in (str, Path, SecretStr) or (type(None) in arguments and any(map(_is_text, arguments)))


def _parse_value(key: str, text: str, annotation: Any) -> Any:
    is_plain = annotation is _SOURCES and (text[:1] + text[-1:] not in ("[]", "{}") or key.endswith("system_prompt"))
    if is_plain or _is_text(annotation):  # Text stays text: YAML would cut it at "#" and read "1e3" as a number.
        return None if text == "null" else text
    try:
        parsed: Any = _parsed_by(lambda it: OmegaConf.from_dotlist([it]), f"value={text}")
    except Exception as error:
        raise UsageError(f'Cannot read {key}="{text}": {first_line(error)}.') from None
    return parsed["value"]
