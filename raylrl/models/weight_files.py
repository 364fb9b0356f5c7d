"""Translates a transformers model's tensors back to the names and shapes that they have in the model's files.

transformers renames some tensors as it loads them, and *converts* others, as when it fuses a layer's experts into one
tensor. vLLM and every other reader of an export expect the files' own names and shapes. Here a *stored name* is a name
in the files, and a *model name* is a name in the loaded model.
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
from raylrl.models.architecture import Architecture, is_within_modules
from raylrl.models.files import weight_files
from raylrl.models.weights import meta_device_model, tied_tensor_aliases

# This matches a name up to its first number, such as "model.layers.3." in "model.layers.3.mlp.up_proj.weight".
LAYER_PREFIX = re.compile(r".*?\.\d+\.")


class WeightFiles:
    """The files of weights in one model's folder. The constructor reads only the tensors' names."""

    def __init__(self, folder: Path) -> None:
        self._model = meta_device_model(folder, keep_vision_and_audio=True)
        self._file_by_stored_name: dict[str, Path] = {}
        for file in weight_files(folder):
            for stored_name in load_state_dict(str(file), "meta"):  # The meta device reads no values.
                self._file_by_stored_name[stored_name] = file
        self.stored_names = set(self._file_by_stored_name)
        """The stored names."""

        self._first_name_by_tied_name = tied_tensor_aliases(self._model)
        """For a model with a tied head, this is {"lm_head.weight": "model.embed_tokens.weight"}."""
        self._vision_and_audio_modules = Architecture.of(self._model).vision_and_audio_modules
        model_tensors = self._model.state_dict()
        self._model_names = set(model_tensors)

        self.model_name_by_stored_name: dict[str, str] = {}
        """For each stored tensor that transformers loads, the name of the model's tensor that it becomes, or joins."""
        self._stored_names_by_model_name = defaultdict[str, list[str]](list)
        """The stored names of each model tensor. The list is empty if the tensor is converted, or is not stored."""
        self._match_names(model_tensors)

    def _match_names(self, model_tensors: dict[str, Tensor]) -> None:
        """Maps stored names to model names and back, by the rules with which transformers loads the files."""
        transforms = get_model_conversion_mapping(self._model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        prefix = self._model.base_model_prefix
        for stored_name in self._file_by_stored_name:
            # `converter_pattern` is None if the tensor is only renamed.
            model_name, converter_pattern = rename_source_key(stored_name, renamings, converters, prefix, model_tensors)
            if model_name not in model_tensors and stored_name in model_tensors:  # No rule should have applied.
                model_name = stored_name
                converter_pattern = None
            if model_name in model_tensors:
                self.model_name_by_stored_name[stored_name] = model_name
                if not converter_pattern:
                    self._stored_names_by_model_name[model_name].append(stored_name)
        # `from_pretrained` would have recorded the transforms here, which is where `revert_weight_conversion` looks.
        self._model._weight_conversions = [transform for transform in transforms if transform.was_used()]

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and the value of every tensor in the files."""
        return self._read(self._file_by_stored_name)

    def stored_tensors_updated_with(
        self, tensors: Iterable[tuple[str, Tensor]], *, for_engine: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and value of each tensor as the files would hold it, with new values taken from `tensors`.

        `tensors` have model names, and are in the model's order. `for_engine` is for a weight sync to vLLM, and
        leaves out the vision and audio modules. It also yields a head that is tied to the embedding even if the
        files lack it, because the engine's own copy of the head would otherwise stay stale.
        """
        replaced_names: set[str] = set()
        for _, layer_tensors in groupby(tensors, key=_layer_of):
            # No variable here holds the layer, so an engine has freed one layer before it receives the next.
            yield from self._layer_as_stored(dict(layer_tensors), replaced_names, for_engine)

        remaining_names = []
        for stored_name in self._file_by_stored_name:
            model_name = self.model_name_by_stored_name.get(stored_name)
            if model_name in replaced_names:
                continue
            if for_engine and (model_name is None or is_within_modules(model_name, self._vision_and_audio_modules)):
                continue
            remaining_names.append(stored_name)
        yield from self._read(remaining_names)

    def _layer_as_stored(
        self, layer: dict[str, Tensor], replaced_names: set[str], for_engine: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields one layer's tensors in the form of the files, and adds their model names to `replaced_names`."""
        unknown_names = layer.keys() - self._model_names
        if unknown_names:  # Skipping such a tensor would silently leave an untrained weight in its place.
            raise RunError(f"{self._model.name_or_path} has no tensor that {min(unknown_names)} could replace.")
        for tied_name, first_name in self._first_name_by_tied_name.items():
            if first_name in layer and (for_engine or self._stored_names_by_model_name[tied_name]):
                layer[tied_name] = layer[first_name]
        replaced_names.update(layer)

        tensors_to_convert = {}
        for model_name, tensor in layer.items():
            if not self._stored_names_by_model_name[model_name]:
                tensors_to_convert[model_name] = tensor
            for stored_name in self._stored_names_by_model_name[model_name]:
                yield stored_name, tensor
        if tensors_to_convert:
            yield from revert_weight_conversion(self._model, tensors_to_convert).items()

    def _read(self, stored_names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the named tensors from the files, and opens a file once for each run of names that it holds."""
        for file, names_in_file in groupby(stored_names, key=lambda name: self._file_by_stored_name[name]):
            yield from _read_from_file(file, names_in_file)


def _layer_of(name_and_tensor: tuple[str, Tensor]) -> str:
    """Returns the prefix that all tensors of this tensor's layer share. A tensor outside the layers stands alone."""
    name, _ = name_and_tensor
    match = LAYER_PREFIX.match(name)
    return match.group() if match else name


def _read_from_file(file: Path, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as open_file:
            for name in names:
                yield name, open_file.get_tensor(name)
    else:
        tensors = load_state_dict(str(file))
        for name in names:
            yield name, tensors[name]
