"""Makes one folder of weights out of a base model, an adapter and any added tokens, quantised or not as asked."""

import re
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError, first_line
from raylrl.liveness import locked
from raylrl.models.digests import check_adapter_has_its_base, folder_digest
from raylrl.models.files import (
    EXPORT_MARKER,
    base_and_adapter,
    cache_folder,
    copy_side_files,
    load_tokenizer,
    stored_quantization,
)
from raylrl.models.logits import plain_logprobs
from raylrl.models.quantized_files import DEQUANTIZERS, save_int4
from raylrl.models.weights import load_model
from raylrl.records import digest

EMBEDDING = re.compile(r"\.(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")
PROBE_TEXT = "A short text, on which two models that are the same give the same probabilities."
MAX_GAP_FP32, MAX_GAP_HALF = 1e-3, 0.2


def model_folder(model: ModelSettings) -> Path:
    """A folder of full weights. A model that must be dequantised or merged is so once on each node."""
    base, adapter = base_and_adapter(model)
    check_adapter_has_its_base(model)
    if model.quantization and (method := stored_quantization(model)):
        base = _made_once(model, "dequantized", [base], partial(DEQUANTIZERS[method], model, base))
    if not needs_merge(model):
        return base
    dtype = "float32" if model.dtype == "float32" else "auto"
    return _made_once(
        model, dtype, [base, adapter], lambda folder: save_merged(base, adapter, load_tokenizer(model), folder, dtype)
    )


def needs_merge(model: ModelSettings) -> bool:
    """Whether it has an adapter, or more tokens than its embeddings have rows."""
    base, adapter = base_and_adapter(model, weights=False)
    if adapter or not model.special_tokens:
        return adapter is not None
    config = AutoConfig.from_pretrained(base, trust_remote_code=False)
    return bool(len(load_tokenizer(model)) > config.get_text_config().vocab_size)


def int4_folder(model: ModelSettings) -> Path:
    """`model_folder` in 4 bits, for vLLM."""
    whole = model_folder(model)
    return _made_once(model, "int4", [whole], partial(save_int4, model, whole))


def _made_once(model: ModelSettings, recipe: object, sources: list[Path | None], save: Callable[[Path], None]) -> Path:
    """The folder that `save` makes. It is kept under a name for the recipe and for what the sources hold."""
    contents = [folder_digest(folder) for folder in sources if folder]
    root = Path(model.merge_folder).expanduser() if model.merge_folder else cache_folder("merged")
    root.mkdir(parents=True, exist_ok=True)
    made = root / digest([recipe, model.special_tokens, contents])[:16]
    with locked(made.with_suffix(".lock")):
        if not made.exists():
            # Any role may get here first. If that is the learner, its new adapters must start as they otherwise would.
            with tempfile.TemporaryDirectory(dir=root) as scratch, torch.random.fork_rng(devices=[]):
                (unfinished := Path(scratch, "model")).mkdir()
                save(unfinished)
                unfinished.rename(made)
    return made


@torch.no_grad()
def save_merged(base: Path, adapter: Path | None, tokenizer: Any, destination: Path, dtype: str) -> None:
    """Raises unless the saved model then computes what peft computes with the adapter unmerged."""
    from peft import PeftModel, load_peft_weights

    saved = load_peft_weights(str(adapter), device="cpu") if adapter else {}
    # An adapter for a vision model may have been trained on its text model alone, whose tensors have other names.
    is_of_text_model = saved and not any("language_model." in it for it in saved)
    model = load_model(base, dtype, AutoModelForCausalLM if is_of_text_model else None)
    # An adapter that added tokens holds whole embeddings, of the size that they had in its training.
    rows = max((len(it) for name, it in saved.items() if EMBEDDING.search(name)), default=0)
    _resize(model, rows or max(len(tokenizer), len(model.get_input_embeddings().weight)))
    ids = tokenizer(PROBE_TEXT, return_tensors="pt")["input_ids"][0]
    if adapter:
        try:
            with warnings.catch_warnings():
                if (adapter / EXPORT_MARKER).exists():  # Ours may hold each tensor under its text model's name too.
                    warnings.filterwarnings("ignore", "Found unexpected adapter keys")
                adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
            expected, model = plain_logprobs(adapted, ids), _merged(adapted)
        except (RuntimeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"{adapter} cannot be merged into {base}: {first_line(error)} Check that this is its base, and that "
                "the model's special_tokens has any token that it was trained with."
            ) from None
        del adapted
    _resize(model, max(len(tokenizer), len(model.get_input_embeddings().weight)))
    model.save_pretrained(destination)
    tokenizer.save_pretrained(destination)
    copy_side_files(base, destination)
    limit = MAX_GAP_FP32 if model.dtype == torch.float32 else MAX_GAP_HALF
    del model
    if adapter:
        gap = (plain_logprobs(load_model(destination, dtype), ids) - expected).abs().mean()
        if not gap <= limit:
            raise UsageError(
                f"Once merged into {base}, {adapter} gives log-probs that are {gap:.3g} from peft's on average. "
                "This kind of adapter cannot be merged. Give a whole model as the path."
            )


def _resize(model: Any, rows: int) -> None:
    """New rows get the mean of the old, so that every node makes the same, and no new token is likely."""
    known = len(model.get_input_embeddings().weight)
    if rows != known:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[known:] = layer.weight[:known].mean(0)


def _merged(adapted: Any) -> Any:
    """A layer at a time in fp32. An update from RL is far below bf16's spacing, so plain rounding would erase it."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    model, generator = adapted.get_base_model(), torch.Generator().manual_seed(0)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if any(type(it).__module__.startswith("peft") for it in ends):  # A change to one must not reach the other.
        head = getattr(ends[1], "base_layer", ends[1])
        if "weight" in head._parameters:
            head.weight = torch.nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = False
    for layer in [it for it in model.modules() if isinstance(it, BaseTunerLayer)]:
        if layer.get_base_layer().weight.dtype == torch.bfloat16:
            layer.float().merge()
            for tensor in layer.get_base_layer().parameters():
                tensor.data = _rounded_without_bias(tensor.data, generator)
    return adapted.merge_and_unload()


def _rounded_without_bias(values: Tensor, generator: torch.Generator) -> Tensor:
    """From fp32 to one of the two nearest bf16 values, which is the upper half of its bits, and right on average."""
    noise = torch.randint(2**16, values.shape, generator=generator, dtype=torch.int32)
    return ((values.view(torch.int32) + noise) & -(2**16)).view(torch.float32).bfloat16()
