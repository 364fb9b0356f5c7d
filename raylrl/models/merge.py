"""Prepares the folder of weights that learners and engines load, converting a model's own files if necessary.

A model may be stored quantised, may have an adapter to merge in, or may have added tokens that need new rows in its
embeddings. Each node converts such a model once, and keeps the result in its cache or in the model's `merge_folder`.
"""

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
from raylrl.liveness import file_lock
from raylrl.models.digests import check_adapter_has_its_base, folder_digest
from raylrl.models.files import (
    EXPORT_METADATA_FILE,
    cache_folder,
    copy_generation_and_processor_configs,
    fetch_base_and_adapter,
    load_tokenizer,
    stored_quantization,
)
from raylrl.models.logits import plain_logprobs
from raylrl.models.quantized_files import DEQUANTIZERS, save_int4
from raylrl.models.weights import load_model
from raylrl.records import digest

# This matches the name of a whole input or output embedding among an adapter's tensors.
EMBEDDING_NAME = re.compile(r"\.(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")
PROBE_TEXT = "A short text, on which two models that are the same give the same probabilities."
# On that text, a merged model's log-probs may differ from the unmerged model's by this much on average.
MAX_LOGPROB_GAP_IN_FP32 = 1e-3
MAX_LOGPROB_GAP_IN_16_BITS = 0.2
FOLDER_NAME_LENGTH = 16
BITS_DROPPED_BY_BF16 = 16  # A bf16 value is the upper half of an fp32 value's bits.


def merged_model_folder(model: ModelSettings) -> Path:
    """Returns a folder with the model's full weights, dequantised and merged if they need to be."""
    base, adapter = fetch_base_and_adapter(model)
    check_adapter_has_its_base(model)  # This raises if the adapter was trained over another base.
    # If `quantization` is unset, quantised files are used as they are. Both "none" and "int4" begin from full weights.
    stored_method = stored_quantization(model) if model.quantization else None
    if stored_method:
        save_dequantized = partial(DEQUANTIZERS[stored_method], model, base)
        base = _convert_once(model, "dequantized", [base], save_dequantized)
    if not needs_merge(model):
        return base

    dtype = "float32" if model.dtype == "float32" else "auto"  # "auto" keeps the dtype of the files.

    def save(destination: Path) -> None:
        save_merged(base, adapter, load_tokenizer(model), destination, dtype)

    sources = [base, adapter] if adapter else [base]
    return _convert_once(model, conversion=dtype, sources=sources, save=save)


def needs_merge(model: ModelSettings) -> bool:
    """Returns whether the model has an adapter, or has more tokens than its embeddings have rows."""
    base, adapter = fetch_base_and_adapter(model, download_weights=False)
    if adapter:
        return True
    if not model.special_tokens:
        return False
    config = AutoConfig.from_pretrained(base, trust_remote_code=False)
    return bool(len(load_tokenizer(model)) > config.get_text_config().vocab_size)


def int4_folder(model: ModelSettings) -> Path:
    """Returns a folder with the weights of `merged_model_folder`, quantised to the 4 bits that vLLM reads."""
    full_weights = merged_model_folder(model)
    return _convert_once(model, "int4", [full_weights], partial(save_int4, model, full_weights))


def _convert_once(model: ModelSettings, conversion: str, sources: list[Path], save: Callable[[Path], None]) -> Path:
    """Returns the folder that `save` fills, and calls `save` only if no earlier call has made that folder.

    The folder is named for the `conversion`, the added tokens, and the contents of the `sources`. `conversion` is any
    label that tells results of the same sources apart, such as "int4", or the dtype of a merge.
    """
    source_digests = [folder_digest(source) for source in sources]
    root = Path(model.merge_folder).expanduser() if model.merge_folder else cache_folder("merged")
    root.mkdir(parents=True, exist_ok=True)
    folder = root / digest([conversion, model.special_tokens, source_digests])[:FOLDER_NAME_LENGTH]
    with file_lock(folder.with_suffix(".lock")):
        if not folder.exists():
            # Any process may get here first. If the learner does, the conversion must not advance its random number
            # generator, or the initial values of its new adapters would depend on which process came first.
            with tempfile.TemporaryDirectory(dir=root) as scratch, torch.random.fork_rng(devices=[]):
                unfinished_folder = Path(scratch, "model")
                unfinished_folder.mkdir()
                save(unfinished_folder)
                unfinished_folder.rename(folder)
    return folder


@torch.no_grad()
def save_merged(base: Path, adapter: Path | None, tokenizer: Any, destination: Path, dtype: str) -> None:
    """Saves `base` with any adapter merged in, and with an embedding row for each of the tokenizer's tokens.

    Raises UsageError unless the saved model then computes what peft computes with the adapter unmerged.
    """
    model = _load_base_for_adapter(base, adapter, tokenizer, dtype)
    probe_ids = tokenizer(PROBE_TEXT, return_tensors="pt")["input_ids"][0]
    if adapter:
        try:
            adapted_model = _attach_adapter(model, adapter)
            expected_logprobs = plain_logprobs(adapted_model, probe_ids)
            model = _merge_adapter(adapted_model)
        except (RuntimeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"{adapter} cannot be merged into {base}: {first_line(error)} Check that this is its base, and that "
                "the model's special_tokens has any token that it was trained with."
            ) from None
        del adapted_model

    _resize_embeddings(model, max(len(tokenizer), _embedding_rows(model)))
    model.save_pretrained(destination)
    tokenizer.save_pretrained(destination)
    copy_generation_and_processor_configs(base, destination)
    if not adapter:
        return

    max_gap = MAX_LOGPROB_GAP_IN_FP32 if model.dtype == torch.float32 else MAX_LOGPROB_GAP_IN_16_BITS
    del model  # Its memory is freed before the saved copy is loaded.
    saved_logprobs = plain_logprobs(load_model(destination, dtype), probe_ids)
    gap = (saved_logprobs - expected_logprobs).abs().mean()
    if gap.isnan() or gap > max_gap:
        raise UsageError(
            f"Once merged into {base}, {adapter} gives log-probs that are {gap:.3g} from peft's on average. "
            "This kind of adapter cannot be merged. Give a whole model as the path."
        )


def _load_base_for_adapter(base: Path, adapter: Path | None, tokenizer: Any, dtype: str) -> Any:
    """Returns the base model, of the class and with the size of embeddings that the adapter was trained on."""
    from peft import load_peft_weights

    adapter_tensors = load_peft_weights(str(adapter), device="cpu") if adapter else {}
    # An adapter for a vision model may have been trained on its text model alone, whose tensors have other names.
    is_for_text_model = bool(adapter_tensors) and not any("language_model." in name for name in adapter_tensors)
    model = load_model(base, dtype, model_class=AutoModelForCausalLM if is_for_text_model else None)

    # An adapter that added tokens holds whole embeddings, of the size that they had in its training.
    embedding_sizes = [len(tensor) for name, tensor in adapter_tensors.items() if EMBEDDING_NAME.search(name)]
    if embedding_sizes:
        _resize_embeddings(model, max(embedding_sizes))
    else:
        _resize_embeddings(model, max(len(tokenizer), _embedding_rows(model)))
    return model


def _attach_adapter(model: Any, adapter: Path) -> Any:
    from peft import PeftModel

    with warnings.catch_warnings():
        # raylrl may export a vision model's adapter with each tensor twice: under its name in the whole model, and
        # under its name in the text model alone. peft would warn of the copy that it does not use.
        if (adapter / EXPORT_METADATA_FILE).exists():
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")
        return PeftModel.from_pretrained(model, adapter, torch_device="cpu")


def _embedding_rows(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def _resize_embeddings(model: Any, rows: int) -> None:
    """Gives the input and output embeddings this many rows.

    New rows get the mean of the old ones, so that every node makes the same model, and no new token is likely.
    """
    old_rows = _embedding_rows(model)
    if rows == old_rows:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    for embedding in (model.get_input_embeddings(), model.get_output_embeddings()):
        embedding.weight[old_rows:] = embedding.weight[:old_rows].mean(0)


def _merge_adapter(adapted_model: Any) -> Any:
    """Returns the base of a peft model, with the adapter merged into its weights.

    An update from RL is far below the spacing of bf16 values, so ordinary rounding would erase it. Each bf16 layer is
    therefore merged in fp32, one layer at a time, and then rounded stochastically.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    model = adapted_model.get_base_model()
    _untie_adapted_embeddings(model)
    generator = torch.Generator().manual_seed(0)
    adapted_layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for layer in adapted_layers:
        if layer.get_base_layer().weight.dtype == torch.bfloat16:
            layer.float().merge()
            for parameter in layer.get_base_layer().parameters():
                parameter.data = _round_stochastically(parameter.data, generator)
    # This merges the layers that are not bf16. peft would warn of each layer that is merged already.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        return adapted_model.merge_and_unload()


def _untie_adapted_embeddings(model: Any) -> None:
    """Unties the head from the input embedding if peft adapts either, so that merging does not change both."""
    output_embedding = model.get_output_embeddings()
    embeddings = (model.get_input_embeddings(), output_embedding)
    if not any(type(embedding).__module__.startswith("peft") for embedding in embeddings):
        return
    head = getattr(output_embedding, "base_layer", output_embedding)
    # A peft wrapper may forward `weight` to a module inside it, and then owns no such parameter.
    if "weight" in head._parameters:
        head.weight = torch.nn.Parameter(head.weight.clone())
    model.config.tie_word_embeddings = False


def _round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """Rounds each fp32 value to one of the two nearest bf16 values, at random, so that it is right on average."""
    noise = torch.randint(2**BITS_DROPPED_BY_BF16, values.shape, generator=generator, dtype=torch.int32)
    upper_bits_mask = -(2**BITS_DROPPED_BY_BF16)  # This is 0xFFFF0000, as a signed integer.
    # The noise carries into the upper bits with a probability in proportion to the lower bits, which are then cut.
    rounded_bits = (values.view(torch.int32) + noise) & upper_bits_mask
    return rounded_bits.view(torch.float32).bfloat16()
