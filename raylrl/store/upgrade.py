"""Converts what release 0.1.0 stored to the present format, in memory, as it is opened. No file is rewritten.

Two builds called themselves 0.1.0, and both wrote format 1. Later builds only added fields to that format, so each
function here recognises an old record by a field that the record lacks, and returns a newer record unchanged.

    checkpoint.json   `upgraded_checkpoint`, as `Checkpoint.parse` reads it
    config.yaml       `upgraded_settings`, as `StoredCommand` reads it
    run.json          `upgraded_run_json`, as `StoredCommand` reads it
    raylrl.json       `split_of_export`, as `raylrl.rows` reads an export (a trained model that raylrl has saved)

A *split* is the rule by which a run holds rows out for evaluation: a dictionary with the `fraction` to hold out and a
`seed`, which is normally None after the first build. Later releases add `trained`, which records the rows that were
trained on.

Release 0.1.0 also recorded only the rule by which it held rows out, and not which rows it trained on. Finding those
needs the rows themselves, and is the work of `raylrl.rows.upgrade`.

Two things that release 0.1.0 did not store cannot be computed afterwards: a digest of each part of a model, and the
identity of each sampled row. The code that reads those does without them where they are missing.
"""

import copy
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

JsonObject = dict[str, Any]

READ_OPTIONS_OF_0_1_0: JsonObject = {"typed_cells": True, "skip_totals": False, "revisions": {}}
"""The `data.*` settings that release 0.1.0 lacked, with the values that read rows as that release did."""
MODEL_OPTIONS_OF_0_1_0: JsonObject = {"train_routers": True}
"""The `models.NAME.*` settings that release 0.1.0 lacked, with the values that train a model as that release did."""

MASKED_BY_TYPE_KEY = "masked_by_type"
"""The key in run.json that says that only secrets were masked. Release 0.1.0 masked any text that looked like one."""
ASKED_INCLUDES_DEFAULTS_KEY = "asked_includes_defaults"
"""The key in an upgraded run.json that says that `asked` has every setting, and not only those that the user set."""


def upgraded_checkpoint(checkpoint: JsonObject) -> JsonObject:
    """Returns the content of a checkpoint.json with its settings upgraded, and with a `split` in its state."""
    settings = checkpoint["settings"]
    state = checkpoint["state"]
    if "split" not in state:
        state = state | {"split": _split_by_seed(settings)}
    return checkpoint | {"state": state, "settings": upgraded_settings(settings, only_models=checkpoint["policies"])}


def upgraded_settings(settings: JsonObject, *, only_models: Collection[str] | None = None) -> JsonObject:
    """Returns a run's settings with the options that release 0.1.0 lacked, each set to what that release did.

    The model options are added to each model whose weights the run loaded, or to those among `only_models`. A section
    that is not a table, as in a damaged file, is left for the check of the settings to report.
    """
    upgraded = dict(settings)
    data = upgraded.get("data", {})
    if isinstance(data, dict):
        upgraded["data"] = _with_missing(data, READ_OPTIONS_OF_0_1_0)
    models = upgraded.get("models")
    if isinstance(models, dict):
        upgraded["models"] = dict(models)
        for name, model in models.items():
            is_wanted = only_models is None or name in only_models
            if is_wanted and was_hosted(model):
                upgraded["models"][name] = _with_missing(model, MODEL_OPTIONS_OF_0_1_0)
    return upgraded


def was_hosted(model: object) -> bool:
    """Returns whether a model's stored settings name weights that the run loaded, and not a server or another model."""
    if not isinstance(model, dict):
        return False
    return bool(model.get("path")) and not model.get("url") and not model.get("alias")


def upgraded_run_json(description: JsonObject, read_settings: Callable[[], JsonObject]) -> JsonObject:
    """Returns the content of a run.json, with the entries that release 0.1.0 lacked filled in.

    Among those are `asked`, the settings that the user gave, and `directory`, the run's working directory.

    `read_settings` returns the content of the run's config.yaml, which stands in for the user's own settings if the run
    did not record those. Likewise, the present working directory stands in for the run's.
    """
    upgraded = dict(description)
    upgraded[ASKED_INCLUDES_DEFAULTS_KEY] = "asked" not in description
    if "asked" not in description:
        upgraded["asked"] = read_settings()
    upgraded.setdefault(MASKED_BY_TYPE_KEY, False)
    if not upgraded.get("directory"):
        upgraded["directory"] = str(Path.cwd())
    return upgraded


def split_of_export(export_record: JsonObject, run_settings: JsonObject, assumed: JsonObject) -> JsonObject | None:
    """Returns the rule by which the run that made an export held rows out, or None if it held out none.

    `export_record` is the content of the export's raylrl.json. The first build of 0.1.0 recorded no rule there, and the
    second could record a rule with a seed but without `trained`. In both cases the rule is taken from `run_settings`,
    the settings of the run in whose folder the export lies. Those are empty if the export has been moved, and an export
    that has no rule at all then gets the `assumed` one.
    """
    split: JsonObject | None = export_record.get("split")
    is_seeded_without_rows = split and split["seed"] is not None and "trained" not in split
    if "split" in export_record and not is_seeded_without_rows:
        return split
    if run_settings:
        return _split_by_seed(run_settings)
    return split or assumed


def split_for_fork(split: JsonObject | None, parent_settings: JsonObject) -> JsonObject:
    """Returns the rule that a fork inherits, given the `split` in its parent's checkpoint.

    A fork is a run that starts from the checkpoint of another run, its parent. A parent that recorded no `trained` rows
    used its own seed to draw the `eval.max_rows` rows that it evaluated. The fork's rule keeps that seed as
    `sample_seed`, so that the fork evaluates the same rows.
    """
    if not split:
        split = {"fraction": 0.0, "seed": None}
    if "trained" in split:
        return split
    return {"sample_seed": parent_settings["seed"]} | split


def _split_by_seed(settings: JsonObject) -> JsonObject | None:
    """Returns the rule by which the first build of 0.1.0 held rows out under these settings, if it held any."""
    if settings["data"]["eval"] or not settings["eval"]["every"]:
        return None
    return {"fraction": settings["data"]["eval_fraction"], "seed": settings["seed"]}


def _with_missing(section: JsonObject, options: JsonObject) -> JsonObject:
    """Returns a copy of a section of settings, with each of the options that it lacks."""
    completed = dict(section)
    for name, value in options.items():
        completed.setdefault(name, copy.copy(value))
    return completed
