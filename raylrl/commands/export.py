"""`raylrl export RUN_DIR step=N`: saves each policy in a run's checkpoint as a Hugging Face model or adapter.

A checkpoint holds only the trained weights, split among the files of the learner's workers. This command joins them,
and takes everything else from the policy's *base*, the model that its training began with. It needs no cluster. The
*warm-up* is supervised fine-tuning before RL. *Words* are the command line's arguments.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from raylrl.config.models import ModelSettings
from raylrl.config.overrides import split_key_value_words
from raylrl.config.secrets import check_nothing_is_masked
from raylrl.config.settings import Settings
from raylrl.config.traits import Trait, fields_with_trait
from raylrl.console import print_results, say
from raylrl.errors import DamagedCheckpoint, UsageError, did_you_mean
from raylrl.filesystem import Store, absolute_place, join_path
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import MAIN_STAGE, Checkpoint
from raylrl.store.folder import WARMUP_EXPORT_FOLDER
from raylrl.store.inputs import check_model_is_unchanged
from raylrl.store.saved_run import SavedRun
from raylrl.store.trust import find_hazards, untrusted_run_error

OPTIONS = ("step", "output")
SETTINGS_OF_AN_EXPORT = set(fields_with_trait(Trait.NEEDED_FOR_EXPORT, ModelSettings))
"""The names of the model settings that affect what is exported."""


def main(words: Sequence[str]) -> None:
    """Exports the checkpoint that `words` name, and prints the folder of each policy's model."""
    run_folder, options = _parse_words(words)
    checkpoints = CheckpointStore(run_folder)
    checkpoint_name = checkpoints.resolve_name(options.get("step", "last"))
    user_chose_output = bool(options.get("output"))
    default_output = join_path(run_folder, "exports", checkpoint_name)
    output = absolute_place(options["output"]) if user_chose_output else default_output

    try:
        checkpoint = checkpoints.open(checkpoint_name)
        _check_policy_names(checkpoint.policies)
        if user_chose_output:  # In the run's own `exports` folder, an earlier export is simply replaced.
            _check_nothing_is_overwritten(output, checkpoint.policies)
        for policy_name in checkpoint.policies:
            _check_policy(run_folder, checkpoint, policy_name)

        say(f"Exporting checkpoint {checkpoint_name}.")
        for policy_name in checkpoint.policies:
            destination = join_path(output, policy_name)
            _export_policy(run_folder, checkpoint, policy_name, destination)
            print_results([destination])
    except DamagedCheckpoint as error:
        raise UsageError(f"Checkpoint {checkpoint_name} is damaged: {error}. Choose another step.") from None


def _parse_words(words: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Returns the run's folder, which the first word names, and the `key=value` options after it."""
    if not words or words[0].split("=")[0] in OPTIONS:
        raise UsageError("Name a run: raylrl export RUN_DIR step=N, where N may be best or last.")
    run_folder = absolute_place(words[0])
    options = split_key_value_words(words[1:])
    for key in options:
        if key not in OPTIONS:
            raise UsageError(f"export takes no {key}. {did_you_mean(key, OPTIONS)}")
    return run_folder, options


def _check_policy_names(policy_names: Iterable[str]) -> None:
    """Raises for a name that is empty or is a path. Each becomes a folder's name, and replaces any folder there."""
    for name in policy_names:
        if not name or name != Path(name).name or name.startswith("."):
            raise DamagedCheckpoint(f'"{name}" cannot be the name of a policy')


def _check_nothing_is_overwritten(output: str, policy_names: Iterable[str]) -> None:
    for policy_name in policy_names:
        existing_files = Store(output).file_sizes(policy_name)
        if existing_files:
            raise UsageError(f"{join_path(output, policy_name)} already exists. Choose another output.")


def _check_policy(run_folder: str, checkpoint: Checkpoint, policy_name: str) -> None:
    """Raises unless the policy's settings are safe to use, and its base is as it was in training.

    Someone else may have written the checkpoint.
    """
    model_settings = _model_settings(checkpoint, policy_name)
    settings_tree = {"models": {policy_name: model_settings.model_dump()}}
    check_nothing_is_masked(settings_tree, Settings)  # A run stores "***" in place of each secret.
    hazardous_settings = find_hazards(settings_tree)  # These would run code, or send something to another machine.
    # Trust is recorded in this user's home folder, for runs that they made or named in `raylrl trust`.
    if hazardous_settings and not SavedRun.open(run_folder).stored_command().is_trusted_by_this_user:
        raise untrusted_run_error(run_folder, hazardous_settings)
    # `checkpoint.inputs` has a digest of each model as it was in training.
    check_model_is_unchanged(policy_name, model_settings, checkpoint.inputs)


def _model_settings(checkpoint: Checkpoint, policy_name: str) -> ModelSettings:
    """Returns the policy's stored settings that affect its export, with the default for every other setting."""
    stored_settings = checkpoint.settings["models"][policy_name]
    relevant_settings = {key: value for key, value in stored_settings.items() if key in SETTINGS_OF_AN_EXPORT}
    return ModelSettings.model_validate(relevant_settings)


def _export_policy(run_folder: str, checkpoint: Checkpoint, policy_name: str, destination: str) -> None:
    """Reads the policy's weights from the checkpoint, and writes its model to `destination`."""
    # torch takes seconds to import, so it is imported only once every check has passed.
    import torch

    from raylrl.models.export import export_dtype, write_export
    from raylrl.store.shards import Slice, load_into_slices

    state = checkpoint.state
    saved_model = checkpoint.models[policy_name]
    model_settings = _model_settings(checkpoint, policy_name)

    # The export records the model with which RL began. After a supervised warm-up, that is the warm-up's export.
    start_model = model_settings.model_dump(include={"path", "adapter"})
    was_exported_after_warmup = policy_name in state.staged  # These policies have an export of the warm-up.
    if was_exported_after_warmup:
        start_model = {"path": join_path(run_folder, WARMUP_EXPORT_FOLDER, policy_name), "adapter": None}
        if model_settings.lora.rank and checkpoint.settings["warmup"]["separate"]:
            # RL trained a new adapter on top of the warmed-up model, so that model is the base.
            model_settings = model_settings.model_copy(update=start_model)

    # Each worker's file holds slices of the flattened tensors. So flat tensors are filled in place, and then reshaped.
    dtype = export_dtype(model_settings, getattr(torch, saved_model.dtype))
    flat_weights = {name: torch.empty(math.prod(shape), dtype=dtype) for name, shape in saved_model.shapes.items()}
    policy_files = Store(CheckpointStore(run_folder).model_folder(state.name, policy_name))
    load_into_slices(
        policy_files,
        shards=saved_model.parts,
        kind="weights",  # The files also hold the optimiser's moments, which an export leaves out.
        targets=[Slice(name, start=0, values=tensor) for name, tensor in flat_weights.items()],
    )
    # `pop` leaves only one reference to each tensor, so that `write_export` can free its memory.
    weights = {name: flat_weights.pop(name).view(shape) for name, shape in saved_model.shapes.items()}

    write_export(
        weights,
        policy_name,
        model_settings,
        destination,
        start=start_model,
        step=state.step if state.stage == MAIN_STAGE else 0,  # The steps of a warm-up are not counted.
        split=state.split,  # This records which rows were trained on, so that a later evaluation can avoid them.
        system_prompt=state.system_prompts.get(policy_name),
    )
