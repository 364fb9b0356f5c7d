"""`raylrl export RUN_DIR step=N`: standard models from a checkpoint, with no cluster."""

import math
from collections.abc import Sequence

from raylrl.checkpoints.manifest import Manifest, name_of
from raylrl.checkpoints.shelf import Shelf
from raylrl.config.models import ModelSettings
from raylrl.config.overrides import split_words
from raylrl.console import put_results, say
from raylrl.errors import DamagedCheckpoint, UsageError, did_you_mean
from raylrl.report.folder import WARMED_UP
from raylrl.storage import absolute, store_at, within

OPTIONS = ("step", "output")
SHAPES_AN_EXPORT = {
    "path",
    "adapter",
    "revisions",
    "special_tokens",
    "dtype",
    "lora",
    "chat_template",
    "chat_template_kwargs",
}


def main(words: Sequence[str]) -> None:
    """Prints each model's folder."""
    if not words or words[0].partition("=")[0] in OPTIONS:
        raise UsageError("Name a run: raylrl export RUN_DIR step=N, where N may be best or last.")
    run, options = absolute(words[0]), split_words(words[1:])
    if unknown := next((it for it in options if it not in OPTIONS), None):
        raise UsageError(f"export takes no {unknown}. {did_you_mean(unknown, OPTIONS)}")
    shelf = Shelf(run)
    name = _chosen(shelf, options.get("step", "last"))
    output = absolute(options["output"]) if options.get("output") else within(run, "exports", name)
    try:
        manifest = shelf.open(name)
        policies = manifest.policies
        if taken := next((it for it in policies if options.get("output") and store_at(output).sizes(it)), None):
            raise UsageError(f"{within(output, taken)} already exists. Choose another output.")
        say(f"Exporting checkpoint {name}.")
        for policy in policies:
            _export(run, manifest, policy, within(output, policy))
            put_results([within(output, policy)])
    except DamagedCheckpoint as error:
        raise UsageError(f"Checkpoint {name} is damaged: {error}. Choose another step.") from None


def _chosen(shelf: Shelf, step: str) -> str:
    if not (names := shelf.names()):
        raise UsageError(f"{shelf.place} holds no checkpoint.")
    if step == "last" and (last := shelf.latest()):
        return last.state.name
    if step == "best":
        if not (best := shelf.best()):
            raise UsageError(f"No checkpoint in {shelf.place} was evaluated, so none is the best.")
        return best[0]
    if (name := name_of("step", int(step)) if step.isdecimal() else step) not in names:
        kept = [str(int(it.removeprefix("step-"))) if it.startswith("step-") else it for it in names]
        raise UsageError(f"There is no checkpoint for step={step}. Choose from: {', '.join(kept)}, best, last.")
    return name


def _export(run: str, manifest: Manifest, name: str, destination: str) -> None:
    import torch

    from raylrl.checkpoints.parts import Slice, fill
    from raylrl.models.export import export_dtype, write_model

    state, saved, stored = manifest.state, manifest.models[name], manifest.settings["models"][name]
    settings = ModelSettings.model_validate({key: stored[key] for key in SHAPES_AN_EXPORT & stored.keys()})
    start = settings.model_dump(include={"path", "adapter"})
    if name in state.staged:
        start = {"path": within(run, WARMED_UP, name), "adapter": None}
        if settings.lora.rank and manifest.settings["warmup"]["separate"]:
            settings = settings.model_copy(update=start)
    dtype = export_dtype(settings, getattr(torch, saved.dtype))
    flat = {key: torch.empty(math.prod(shape), dtype=dtype) for key, shape in saved.shapes.items()}
    store = store_at(Shelf(run).folder_of(state.name, name))
    fill(store, saved.parts, "weights", [Slice(key, 0, it) for key, it in flat.items()])
    weights = {key: it.view(saved.shapes[key]) for key, it in flat.items()}
    split = state.split
    if "split" not in state.model_fields_set:  # 0.1.0 recorded none, and held rows out by its seed.
        split = {"fraction": manifest.settings["data"]["eval_fraction"], "seed": manifest.settings["seed"]}
    step = state.step if state.stage == "step" else 0
    write_model(weights, name, settings, destination, start=start, step=step, split=split)
