"""What a command takes from a run that exists: the one that it resumes, forks or scores again."""

from pathlib import Path
from typing import Any

from raylrl.config.kinds import leaves
from raylrl.config.models import MODEL_OPTIONS_OF_0_1_0, START
from raylrl.config.overrides import Tree
from raylrl.config.resolve import SOURCES, overlay
from raylrl.config.secrets import MASK, holds_a_mask
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.store.folder import MASKED_BY_TYPE, SETTINGS, stored_settings
from raylrl.store.saved_run import SavedRun, run_and_step
from raylrl.store.stored_command import StoredCommand

READ_OPTIONS_OF_0_1_0 = {
    "typed_cells": True,
    "skip_totals": False,
    "revisions": {},
}  # A run of 0.1.0 read its rows so, and stored none of these.

NOT_INHERITED = ("output", "start_from", "replies")
NAMES_A_RUN = {"run": ("output", "start_from"), "check": ("output", "start_from"), "score": ("replies",)}


def earlier_run(given: Tree, command: str) -> StoredCommand | None:
    """`given` has the user's top-level settings."""
    for key in NAMES_A_RUN.get(command, ()):
        if not isinstance(given.get(key), str) or not given[key]:
            continue
        place = given[key] if key == "output" else run_and_step(given[key])[0]
        if key == "start_from" or stored_settings(place):
            return SavedRun.open(place).command()
    return None


def inherited_settings(run: StoredCommand, given: Tree, command: str) -> Tree:
    """What was set for the earlier run. A resume that names a task inherits nothing, as it repeats a whole command."""
    if command != "score" and given.get("task") and not given.get("start_from"):
        return {}
    asked = {key: value for key, value in run.asked().items() if key not in NOT_INHERITED}
    if given.get("start_from"):
        asked.get("wandb", {}).pop("name", None)
    if "asked" not in run.description and given.get("algo", asked["algo"]) != asked["algo"]:
        # 0.1.0 stored the old algorithm's defaults as if they had been set, and those would undo the new one's.
        asked = {key: value for key, value in asked.items() if key not in ("advantage", "loss", "kl", "overlong")}
        asked["batch"] = {key: asked["batch"][key] for key in ("prompts", "group_size")}
    return asked


def over_inherited(inherited: Tree, asked: Tree) -> Tree:
    """Other training rows leave the evaluation's as they were, so that the two runs can be compared."""
    whole, earlier_eval = overlay(inherited, asked), inherited.get("data", {}).get("eval")
    if earlier_eval and "eval" not in asked.get("data", {}):
        whole["data"]["eval"] = earlier_eval
    return whole


def is_same_task(one: str, other: str) -> bool:
    """A task's file may have moved."""
    return Path(one).name == Path(other).name


def run_of_config(file: str) -> StoredCommand | None:
    """The run whose config.yaml `file` is, if any."""
    path = Path(file).expanduser()
    if path.name == SETTINGS and stored_settings(str(path.parent)):
        return SavedRun.open(path.parent).command()
    return None


def check_no_text_was_masked(run: StoredCommand, asked: Tree, typed: Tree) -> None:
    """An earlier release masked any text that looked like a secret, a prompt's too. `typed` are the user's words."""
    if run.description.get(MASKED_BY_TYPE):
        return
    own = leaves(typed, Settings)
    for leaf in leaves(asked, Settings):
        if holds_a_mask(leaf.value) and leaf not in own:
            raise UsageError(f"{leaf.key} was stored with {MASK} in place of some of its text. Give it again.")


def kept_defaults(defaults: Tree, run: StoredCommand) -> Tree:
    """A recipe's `defaults` as `run` had them. Recipes are tuned anew from release to release, and a run must go on."""

    def kept(layer: Tree, stored: Tree, asked: Any) -> Tree:
        asked, found = asked if isinstance(asked, dict) else {}, {}
        for key, value in (it for it in layer.items() if it[0] in stored):
            if isinstance(value, dict) and isinstance(stored[key], dict):
                found[key] = kept(value, stored[key], asked.get(key))
            else:  # A file of the recipe's may have moved, and what the user had set was no default.
                is_file = isinstance(value, str) and Path(value).is_absolute()
                found[key] = value if is_file or key in asked else stored[key]
        return found

    stored, asked = run.settings, run.description.get("asked")
    cases = {case: kept(layer, stored, asked) for case, layer in defaults.get("when", {}).items()}
    length = {key: defaults[key] for key in ("steps", "epochs") if key in defaults}  # A resume may extend a run.
    return kept(defaults, stored, asked) | length | {"when": cases}


def kept_settings(stored: Tree, settings: Settings, user: Tree) -> Tree:
    """A resumed run keeps how its rows were read, which tensors it trains, and its hub commits.

    It also keeps its models and contexts under a GPU profile, as those follow what fits a card, release by release.
    """
    data = READ_OPTIONS_OF_0_1_0 | stored.get("data", {})
    models = {}
    for name, before in stored.get("models", {}).items():
        is_named = any(map(user.get("models", {}).get(name, {}).get, SOURCES))
        was_hosted = before.get("path") and not (before.get("url") or before.get("alias"))
        if was_hosted and name in settings.models and settings.models[name].is_hosted:
            models[name] = {"revisions": before.get("revisions", {})}
            models[name] |= {key: before.get(key, it) for key, it in MODEL_OPTIONS_OF_0_1_0.items()}
            if settings.profile != "cpu" and not name.endswith(START):  # A policy's start follows that policy.
                keys = ("max_model_len",) if is_named else ("max_model_len", "path")
                models[name] |= {key: before.get(key) for key in keys}
    return {"data": {key: data[key] for key in READ_OPTIONS_OF_0_1_0}, "models": models}
