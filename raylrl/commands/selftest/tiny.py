"""Tiny random models and batches, and the plain transformers computation that optimised code is compared with.

The self-test, the test suite and the benchmarks all use these, as they need no download. An `Example` is one sequence
to train on: the ids of a prompt and its reply, with the reply's advantage.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from raylrl.records import Example

SPECIAL_TOKENS = ["<|begin|>", "<|end|>", "<|turn|>"]  # These get the first ids, in this order.
BOS = 0
EOS = 1
FIRST_ORDINARY_ID = len(SPECIAL_TOKENS)
MAX_TOKENIZER_SIZE = 320
EMBEDDING_ROWS = 384  # This is more than the tokenizer has tokens, as in many real models.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
CORPUS = "the patient has a cough and a fever . is it dry or wet ? user assistant system question with that"


def tiny_tokenizer(corpus: str = CORPUS) -> Any:
    """Returns a byte-level BPE tokenizer with a few merges from `corpus`. It adds BOS itself, and pads with EOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=MAX_TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=TEMPLATE,
        bos_token="<|begin|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
    )


def tiny_model(kind: str = "llama", **changes: Any) -> Any:
    """Returns a random model whose transformers `model_type` is `kind`. `changes` override settings in its config."""
    default_settings = {
        "vocab_size": EMBEDDING_ROWS,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 8192,
        "initializer_range": 0.1,  # Weights are large enough for a token's context to matter.
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **(default_settings | changes))
    return AutoModelForCausalLM.from_config(config).eval()


def save(model: Any, folder: Path, corpus: str = CORPUS) -> Path:
    """Saves the model with a tiny tokenizer, and returns `folder`."""
    model.save_pretrained(folder)
    tiny_tokenizer(corpus).save_pretrained(folder)
    return folder


def naive_logprobs(model: Any, example: Example) -> Tensor:
    """Returns the log-prob of each token after the example's prompt, under its temperature and `min_tokens`."""
    ids = torch.tensor(example.ids).long()
    reply_ids = ids[example.prompt_length :]
    all_logits = model(ids[None]).logits[0]
    # The logits at one position are for the token at the next.
    reply_logits = all_logits[example.prompt_length - 1 : -1].float() / example.temperature
    # The sampler may not end a reply within its first `min_tokens` tokens, so EOS has no probability there.
    is_banned = torch.zeros_like(reply_logits, dtype=torch.bool)
    is_banned[: example.min_tokens, EOS] = True
    logprobs = reply_logits.masked_fill(is_banned, -torch.inf).log_softmax(-1)
    return logprobs.gather(1, reply_ids[:, None])[:, 0]


def random_groups(sizes: Sequence[int] = (3, 2, 4), seed: int = 0, **fields: Any) -> list[Example]:
    """Returns examples of random tokens with random advantages, as one list, with a group for each size.

    All groups share a system prompt, and each has a question of its own. The replies vary in length and end in EOS.
    `fields` are further arguments for each `Example`.
    """
    rng = np.random.default_rng(seed)

    def random_ids(length: Any) -> np.ndarray:
        return rng.integers(FIRST_ORDINARY_ID, EMBEDDING_ROWS, length)

    system_prompt = random_ids(length=6)
    examples = []
    for group_size in sizes:
        question = random_ids(length=rng.integers(1, 12))
        prompt = np.concatenate([system_prompt, question])
        for _ in range(group_size):
            reply = np.append(random_ids(length=rng.integers(2, 9)), EOS)
            ids = np.concatenate([prompt, reply])
            examples.append(Example(ids, prompt_length=len(prompt), advantage=float(rng.normal()), **fields))
    return examples
