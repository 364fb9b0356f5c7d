"""Models with the shapes of published ones. Their weights are holes in sparse files, and take no room on disk."""

import json
import math
import struct
from collections import defaultdict
from pathlib import Path

import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from raylrl.commands.selftest.tiny import BOS, EOS
from tests.sizing.shapes import CONFIGS
from tests.support.learn2ask_tokenizer import task_tokenizer

BF16_BYTES = 2
FILE_BYTES = 4 * 2**30  # A file is mapped whole, which Linux refuses for one that is larger than its memory.
INDEX = "model.safetensors.index.json"
# transformers' defaults for these are Gemma 2 2B, gpt-oss-120b and Qwen3.5-9B. gpt-oss-20b has 32 experts.
SHAPES = CONFIGS | {
    "gemma-2": {"model_type": "gemma2"},
    "gpt-oss": {"model_type": "gpt_oss", "num_local_experts": 32},
    "qwen3.5": {"model_type": "qwen3_5_text"},
}


class Models:
    """Writes each model under `root` when it is first asked for."""

    def __init__(self, root):
        self._root = Path(root)

    def whole(self, name):
        return self.changed(name)

    def two_layers(self, name, **changes):
        return self.changed(name, num_hidden_layers=2, **changes)

    def changed(self, name, **changes):
        folder = self._root / "-".join([name.replace("/", "-"), *map(str, changes.values())])
        with FileLock(f"{folder}.lock"):  # Two test processes share the folder.
            if not (folder / INDEX).exists():
                write_model(folder, SHAPES[name] | changes)
        return folder


def write_model(folder, fields):
    config = AutoConfig.for_model(**fields, dtype="bfloat16", bos_token_id=BOS, eos_token_id=EOS)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    task_tokenizer().save_pretrained(folder)

    tensors = model.state_dict()
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    shapes = {name: list(tensor.shape) for name, tensor in revert_weight_conversion(model, tensors).items()}
    shapes_by_file = defaultdict(dict)
    file_of_tensor = {}
    written_bytes = 0
    for name, shape in shapes.items():
        file = f"model-{written_bytes // FILE_BYTES:05}.safetensors"
        shapes_by_file[file][name], file_of_tensor[name] = shape, file
        written_bytes += BF16_BYTES * math.prod(shape)
    for file, own_shapes in shapes_by_file.items():
        write_zeros(folder / file, own_shapes)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": written_bytes}, "weight_map": file_of_tensor}))


def write_zeros(file, shapes):
    """A safetensors file is the length of its header, the header in JSON, and then each tensor's bytes."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + BF16_BYTES * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        stream.truncate(stream.tell() + end)
