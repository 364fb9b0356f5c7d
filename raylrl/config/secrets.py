"""Keeps credentials out of what is printed and stored. A setting's declaration says whether it can hold one."""

import re
from typing import Any

from pydantic import BaseModel

from raylrl.config.kinds import Kind, Leaf, SourceTypes, leaves, rewritten
from raylrl.config.overrides import Tree, parse_words, split_words
from raylrl.config.settings import Settings
from raylrl.errors import UsageError

MASK = "***"
MASKS = (MASK, "*" * 10)  # The second is how pydantic writes a SecretStr.
SECRET_NAME = re.compile(r"(api[_-]?keys?|secret|password|authorization|(^|[_-])token)$", re.IGNORECASE)
# These mean a credential in a request, though not among a task's own settings.
SECRET_IN_A_BODY = ("key", "connection_string")
SECRET_IN_A_QUERY = re.compile(r"(key|token|secret|password|auth\w*|credential|sig|signature|^code)$", re.IGNORECASE)
OF_A_TOKENIZER = re.compile(r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|think)_token$", re.IGNORECASE)
WHOLE_URL = re.compile(r"[\w+]+://\S+")
URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")
URL_QUERY = re.compile(r"\b\w+://[^\s?]*\?\S+")
# A key goes by many names there, so only values that are known to be none are shown.
QUERY_VALUE = re.compile(r"(?<=[?&])(?!(?:api-version|region|endpoint_override|scheme)=)([^=&]+)=[^&'\"]*")
MASKED_URL = re.compile(r"://(\*\*\*@|\S*[?&][^=&\s]+=\*\*\*)")


def without_password(text: str) -> str:
    """Masks what may be a credential in each URL of `text`, before the host or in the query."""
    return URL_QUERY.sub(lambda url: QUERY_VALUE.sub(rf"\1={MASK}", url[0]), URL_PASSWORD.sub(f"{MASK}@", text))


def without_secrets(tree: Tree, schema: type[BaseModel] = Settings, sources: SourceTypes | None = None) -> Tree:
    return dict(rewritten(tree, schema, _masked, sources))


def word_without_secrets(word: str, schema: type[BaseModel] = Settings, sources: SourceTypes | None = None) -> str:
    """For a `key=value` word, whose value may be a table or a list that holds a secret."""
    try:
        tree = parse_words(split_words([word]), schema)
    except UsageError:  # It is no setting, as with config=FILE.
        return word
    if without_secrets(tree, schema, sources) == tree:
        return word
    return f"{word.partition('=')[0]}={MASK}"


def check_nothing_is_masked(tree: Tree, schema: type[BaseModel], sources: SourceTypes | None = None) -> None:
    """Raises if a mask stands where a secret was, as that would be sent in the secret's place."""
    for leaf in leaves(tree, schema, sources):
        if _is_masked(leaf):
            raise UsageError(f"{leaf.key} holds a secret, which the run did not store. Give it again.")


def holds_a_mask(value: Any) -> bool:
    """Whether it looks masked. Earlier releases masked any text that looked like a secret, whatever its setting."""
    return isinstance(value, str) and (value == MASK or bool(MASKED_URL.search(value)))


def _is_masked(leaf: Leaf) -> bool:
    if _is_secret(leaf):
        return leaf.value in MASKS
    return (_is_declared_url(leaf) or is_undeclared_url(leaf)) and holds_a_mask(leaf.value)


def _masked(leaf: Leaf) -> Any:
    if _is_secret(leaf):
        return MASK
    if _is_declared_url(leaf) and isinstance(leaf.value, str):
        return without_password(leaf.value)
    if is_undeclared_url(leaf):
        return QUERY_VALUE.sub(_masked_if_secret, URL_PASSWORD.sub(f"{MASK}@", leaf.value))
    return leaf.value


def _masked_if_secret(parameter: re.Match[str]) -> str:
    return f"{parameter[1]}={MASK}" if SECRET_IN_A_QUERY.search(parameter[1]) else parameter[0]


def _is_secret(leaf: Leaf) -> bool:
    """A value that can be any text is one if it stands under a name such as `api_key`, unless it has another kind."""
    if leaf.value is None or leaf.value == "":
        return False
    if leaf.kind is not None:
        return leaf.kind is Kind.SECRET
    if str not in leaf.types and Any not in leaf.types:
        return False
    # The third name is one that the user gave a source, and the second one that they gave a model.
    given_names = {"data": 3, "models": 2}.get(leaf.path[0], 0)
    for name in leaf.path[given_names:]:
        if SECRET_NAME.search(name) and not OF_A_TOKENIZER.search(name):
            return True
    return "extra_body" in leaf.path and leaf.path[-1] in SECRET_IN_A_BODY


def _is_declared_url(leaf: Leaf) -> bool:
    return leaf.kind in (Kind.PLACE, Kind.ADDRESS)


def is_undeclared_url(leaf: Leaf) -> bool:
    """Whether its type does not tell, as with a plain `str` or `Any`, and all of its value is one URL."""
    return leaf.kind is None and isinstance(leaf.value, str) and bool(WHOLE_URL.fullmatch(leaf.value))
