"""`raylrl export RUN_DIR step=N`: standard models from a checkpoint, with no cluster."""

import math
from collections.abc import Sequence
from pathlib import Path

from raylrl.config.models import ModelSettings
from raylrl.config.overrides import split_words
from raylrl.config.secrets import check_nothing_is_masked
from raylrl.config.settings import Settings
from raylrl.config.traits import Trait, names_with
from raylrl.console import print_results, say
from raylrl.errors import DamagedCheckpoint, UsageError, did_you_mean
from raylrl.filesystem import Store, absolute, join_path
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import MAIN_STAGE, Checkpoint
from raylrl.store.folder import WARMED_UP
from raylrl.store.inputs import check_model_is_unchanged
from raylrl.store.saved_run import SavedRun
from raylrl.store.trust import hazards, refusal

OPTIONS = ("step", "output")
SHAPES_AN_EXPORT = set(names_with(Trait.SHAPES_EXPORTS, ModelSettings))


def main(words: Sequence[str]) -> None:
    """Prints each model's folder."""
    if not words or words[0].partition("=")[0] in OPTIONS:
        raise UsageError("Name a run: raylrl export RUN_DIR step=N, where N may be best or last.")
    run, options = absolute(words[0]), split_words(words[1:])
    if unknown := next((it for it in options if it not in OPTIONS), None):
        raise UsageError(f"export takes no {unknown}. {did_you_mean(unknown, OPTIONS)}")
    checkpoints = CheckpointStore(run)
    name = checkpoints.name_for(options.get("step", "last"))
    output = absolute(options["output"]) if options.get("output") else join_path(run, "exports", name)
    try:
        checkpoint = checkpoints.open(name)
        policies = checkpoint.policies
        if taken := next((it for it in policies if options.get("output") and Store(output).sizes(it)), None):
            raise UsageError(f"{join_path(output, taken)} already exists. Choose another output.")
        for policy in policies:
            _check(run, checkpoint, policy)
        say(f"Exporting checkpoint {name}.")
        for policy in policies:
            _export(run, checkpoint, policy, join_path(output, policy))
            print_results([join_path(output, policy)])
    except DamagedCheckpoint as error:
        raise UsageError(f"Checkpoint {name} is damaged: {error}. Choose another step.") from None


def _settings_of(checkpoint: Checkpoint, name: str) -> ModelSettings:
    stored = checkpoint.settings["models"][name]
    return ModelSettings.model_validate({key: stored[key] for key in SHAPES_AN_EXPORT & stored.keys()})


def _check(run: str, checkpoint: Checkpoint, name: str) -> None:
    """Raises unless the policy's base is as it was in training, and the checkpoint leads nowhere that it should not."""
    if name != Path(name).name or name.startswith("."):  # It becomes a folder's name, in place of an earlier folder.
        raise DamagedCheckpoint(f'"{name}" cannot be the name of a policy')
    settings = _settings_of(checkpoint, name)
    tree = {"models": {name: settings.model_dump()}}
    check_nothing_is_masked(tree, Settings)
    if (found := hazards(tree)) and not SavedRun.open(run).command().is_trusted:
        raise refusal(run, found)
    check_model_is_unchanged(name, settings, checkpoint.inputs)


def _export(run: str, checkpoint: Checkpoint, name: str, destination: str) -> None:
    import torch

    from raylrl.models.export import export_dtype, write_model
    from raylrl.store.shards import Slice, fill

    state, saved, settings = checkpoint.state, checkpoint.models[name], _settings_of(checkpoint, name)
    start = settings.model_dump(include={"path", "adapter"})
    if name in state.staged:
        start = {"path": join_path(run, WARMED_UP, name), "adapter": None}
        if settings.lora.rank and checkpoint.settings["warmup"]["separate"]:
            settings = settings.model_copy(update=start)
    dtype = export_dtype(settings, getattr(torch, saved.dtype))
    flat = {key: torch.empty(math.prod(shape), dtype=dtype) for key, shape in saved.shapes.items()}
    store = Store(CheckpointStore(run).folder_of(state.name, name))
    fill(store, saved.parts, "weights", [Slice(key, 0, it) for key, it in flat.items()])
    weights = {key: flat.pop(key).view(shape) for key, shape in saved.shapes.items()}
    step = state.step if state.stage == MAIN_STAGE else 0
    write_model(
        weights,
        name,
        settings,
        destination,
        start=start,
        step=step,
        split=state.split,
        system_prompt=state.system_prompts.get(name),
    )
