"""Which runs this user trusts, and which of a run's settings need that trust.

The user's home holds a digest of each run.json and config.yaml that they wrote, or said to trust. So a run keeps its
trust when it moves, and loses it when someone edits its settings.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from raylrl.config.given import value_at
from raylrl.config.kinds import Kind, Leaf, SourceTypes, leaves
from raylrl.config.overrides import Tree
from raylrl.config.secrets import is_undeclared_url, without_password
from raylrl.config.settings import Settings
from raylrl.console import printable
from raylrl.errors import UsageError
from raylrl.filesystem import SCHEMES, storage_errors
from raylrl.tasks.loading import task_names

RUNS_A_TASK, RUNS_A_FUNCTION = "is run, with any function that its own settings name", "is run"
# A plan sets most of these options of an engine. Any other may name a class or turn on a model's own code.
ONLY_SIZES = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "enforce_eager",
)
LIKE_A_FUNCTION = re.compile(r"(.+\.(py|pickle)|(?!model:)[\w.]+):\w+")


class Hazard(NamedTuple):
    """A setting that runs code, or that sends something to another machine."""

    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return printable(f"{self.key}={without_password(self.value)} {self.effect}")


def record_trust(files: Iterable[bytes]) -> None:
    """`files` are the contents of a run's run.json and config.yaml."""
    for content in files:
        record = _record_of(content)
        with storage_errors("write to", record.parent):
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.touch()


def is_trusted(files: Iterable[bytes]) -> bool:
    try:
        return all(_record_of(content).stat().st_uid == os.getuid() for content in files)
    except OSError:
        return False


def _record_of(content: bytes) -> Path:
    state = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"))  # noqa: PTH111 (no home)
    return state / "raylrl/trusted" / hashlib.sha256(content).hexdigest()


def refusal(place: str, found: Iterable[Hazard]) -> UsageError:
    listed = "".join(f"  {hazard}\n" for hazard in found)
    return UsageError(
        f"There is no record here that you made or trust the run in {place}. By its settings:\n{listed}"
        f"Nothing has run. If you trust it, say so once: raylrl trust {shlex.quote(place)}\n"
        "Or give each of these settings yourself."
    )


def hazards(tree: Tree, schema: type[BaseModel] = Settings, sources: SourceTypes | None = None) -> list[Hazard]:
    """Those that the settings' types show. `Settings.named_functions` may list further functions."""
    found = []
    for leaf in leaves(tree, schema, sources):
        if effect := _effect(leaf):
            found.append(Hazard(leaf.key, str(leaf.value), effect))
    if isinstance(tree.get("models"), dict):
        for name, model in tree["models"].items():
            found += _options_for_libraries(name, model)
    return found


def _options_for_libraries(name: str, model: Any) -> Iterator[Hazard]:
    """They are passed on unchecked, so each is taken whole, whatever it holds."""
    for table in (("engine_kwargs",), ("learner", "deepspeed")):
        options = value_at(model, table)
        if not isinstance(options, dict):
            continue
        for option, value in options.items():
            if value and option not in ONLY_SIZES:
                key = ".".join(["models", name, *table, str(option)])
                yield Hazard(key, str(value), "goes to a library that may run code by it")
    if value_at(model, ("engine_kwargs", "trust_remote_code")) and model.get("path"):
        yield Hazard(f"models.{name}.path", str(model["path"]), "has its own code run, by trust_remote_code")


def likely_hazards(tree: Tree) -> list[Hazard]:
    """For a list to show where the task may not be loaded, and so cannot say which of its settings are functions."""
    found = hazards(tree)
    for leaf in leaves(tree, Settings):
        if leaf.kind is None and isinstance(leaf.value, str):
            for part in map(str.strip, leaf.value.split(",")):
                if LIKE_A_FUNCTION.fullmatch(part):
                    found.append(Hazard(leaf.key, part, RUNS_A_FUNCTION))
    return found


def _effect(leaf: Leaf) -> str | None:
    name = leaf.path[-1]
    if not leaf.value:
        return None
    if leaf.kind is Kind.CODE and name == "task":
        return None if leaf.value in task_names() else RUNS_A_TASK
    if leaf.kind is Kind.CODE:
        return RUNS_A_FUNCTION
    if leaf.key == "sandbox.unconfined":
        return "lets the programs in its rows and replies reach your files"
    if name.endswith("api_key_env"):
        return "is the variable whose value is sent as a key"
    if leaf.kind in (Kind.PLACE, Kind.ADDRESS) or is_undeclared_url(leaf):
        return "is sent requests, with any key for it" if _names_a_server(str(leaf.value)) else None
    return None


def _names_a_server(address: str) -> bool:
    """A bucket's URL leads to its provider, unless its options name another host."""
    scheme, is_url, rest = address.partition("://")
    if not is_url:
        return False
    options = rest.partition("?")[2]
    return scheme not in (*SCHEMES, "hf") or not re.fullmatch(r"(region=[\w-]+)?", options)
