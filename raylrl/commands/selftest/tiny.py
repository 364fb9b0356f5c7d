"""Tiny random models and batches, and the plain transformers computation that the fast paths are compared with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from raylrl.records import Example

BOS, EOS, VOCABULARY = 0, 1, 384
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
CORPUS = "the patient has a cough and a fever . is it dry or wet ? user assistant system question with that"


def tiny_tokenizer(corpus: str = CORPUS) -> Any:
    """Byte-level, with a few merges. It adds BOS itself, and pads with EOS."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials, alphabet = ["<|begin|>", "<|end|>", "<|turn|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([corpus], trainer)
    core.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", BOS)])
    tokens = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "pad_token": "<|end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **tokens)


def tiny_model(kind: str = "llama", **changes: Any) -> Any:
    """Its embedding has spare rows beyond the tokenizer's. Weights are large enough for context to matter."""
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 8192,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | changes)).eval()


def save(model: Any, folder: Path, corpus: str = CORPUS) -> Path:
    model.save_pretrained(folder)
    tiny_tokenizer(corpus).save_pretrained(folder)
    return folder


def naive_logprobs(model: Any, example: Example) -> Tensor:
    ids = torch.tensor(example.ids).long()
    logits = model(ids[None]).logits[0, example.prompt_length - 1 : -1].float() / example.temperature
    banned = torch.zeros_like(logits, dtype=torch.bool)
    banned[: example.min_tokens, EOS] = True
    logprobs = logits.masked_fill(banned, -torch.inf).log_softmax(-1)
    return logprobs.gather(1, ids[example.prompt_length :, None])[:, 0]


def random_groups(sizes: Sequence[int] = (3, 2, 4), seed: int = 0, **fields: Any) -> list[Example]:
    """Groups with one system prompt, prompts of their own, and uneven replies that end in EOS."""
    rng = np.random.default_rng(seed)
    system, examples = rng.integers(3, VOCABULARY, 6), []
    for size in sizes:
        prompt = np.concatenate([system, rng.integers(3, VOCABULARY, rng.integers(1, 12))])
        for _ in range(size):
            reply = np.append(rng.integers(3, VOCABULARY, rng.integers(2, 9)), EOS)
            examples.append(Example(np.concatenate([prompt, reply]), len(prompt), float(rng.normal()), **fields))
    return examples
