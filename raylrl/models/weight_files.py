"""A model's tensors as its files name them.

transformers renames some tensors as it loads them, and fuses a layer's experts into one. vLLM and every other reader of
an export expect the files' own names and shapes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from raylrl.errors import RunError
from raylrl.models.architecture import Architecture, is_within
from raylrl.models.files import weight_files
from raylrl.models.weights import empty_model, tied_names

LAYER = re.compile(r".*?\.\d+\.|.*")


class WeightFiles:
    def __init__(self, folder: Path) -> None:
        self._model = model = empty_model(folder, with_towers=True)
        self._files = {name: file for file in weight_files(folder) for name in load_state_dict(str(file), "meta")}
        self.names = set(self._files)
        self._tied, self._towers, in_model = tied_names(model), Architecture.of(model).towers, model.state_dict()
        self._in_model = set(in_model)
        transforms = get_model_conversion_mapping(model)
        renamings, converters = (
            [it for it in transforms if isinstance(it, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        self.loaded_as: dict[str, str] = {}
        """For each stored tensor that transformers loads, the model's tensor that it becomes, or becomes a part of."""
        self._stored_as = defaultdict[str, list[str]](list)  # For those that are only renamed.
        for stored in self._files:
            name, converter = rename_source_key(stored, renamings, converters, model.base_model_prefix, in_model)
            if name not in in_model and stored in in_model:
                name, converter = stored, None
            if name in in_model:
                self.loaded_as[stored] = name
                self._stored_as[name] += [] if converter else [stored]
        model._weight_conversions = [it for it in transforms if it.was_used()]  # As loading it would have recorded.

    def updated(
        self, tensors: Iterable[tuple[str, Tensor]], *, for_engine: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Every stored tensor, with `tensors` in place of theirs. Those are under transformers' names, in its order.

        An engine gets only the text model. It gets a tied head too, as its own copy of that would else stay stale.
        """
        replaced = set[str]()
        for _, of_layer in groupby(tensors, lambda named: LAYER.findall(named[0])[0]):
            # Only that call holds the layer, so an engine has freed one layer before it receives the next.
            yield from self._as_stored(dict(of_layer), replaced, for_engine)
        kept = [it for it in self._files if self.loaded_as.get(it) not in replaced]
        if for_engine:
            kept = [it for it in kept if it in self.loaded_as and not is_within(self.loaded_as[it], self._towers)]
        for file, names in groupby(kept, self._files.__getitem__):
            yield from _read(file, list(names))

    def _as_stored(
        self, layer: dict[str, Tensor], replaced: set[str], for_engine: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """One layer's tensors in the form of the files. It adds their names to `replaced`."""
        if unknown := layer.keys() - self._in_model:  # Left out, it would silently keep its untrained value.
            raise RunError(f"{self._model.name_or_path} has no tensor that {min(unknown)} could replace.")
        for alias, name in self._tied.items():
            if name in layer and (for_engine or self._stored_as[alias]):
                layer[alias] = layer[name]
        replaced.update(layer)
        for name, tensor in layer.items():
            for stored_name in self._stored_as[name]:
                yield stored_name, tensor
        if converted := {name: tensor for name, tensor in layer.items() if not self._stored_as[name]}:
            yield from revert_weight_conversion(self._model, converted).items()


def _read(file: Path, names: list[str]) -> Iterator[tuple[str, Tensor]]:
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            yield from ((it, opened.get_tensor(it)) for it in names)
    else:
        tensors = load_state_dict(str(file))
        yield from ((it, tensors[it]) for it in names)
