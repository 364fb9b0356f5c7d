"""A reward model, as its learner and its scorer both see it: a text in, one number out."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from raylrl.errors import UsageError
from raylrl.models.weights import load_model


class Tokens:
    """A text that is too long is cut at its end. A special token's spelling stays text."""

    def __init__(self, folder: Path, max_length: int | None) -> None:
        self.tokenizer, config = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
        limits = max_length, self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)
        self.max_length: int = min(limit for limit in limits if limit)
        pads = getattr(config, "pad_token_id", None), self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        self.pad_id: int = next((it for it in pads if it is not None), 0)

    def encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length, split_special_tokens=True)
        return [ids or [self.pad_id] for ids in encoded["input_ids"]]

    def padded(self, sequences: list[list[int]], device: torch.device) -> dict[str, Tensor]:
        """Each is [sequences, longest]."""
        ids = pad_sequence([torch.tensor(it) for it in sequences], batch_first=True, padding_value=self.pad_id)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(it)] for it in sequences])
        return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def load_classifier(folder: Path, dtype: torch.dtype, pad_id: int) -> Any:
    """A model that has no head with one output gets a new one."""
    head = {"num_labels": 1, "pad_token_id": pad_id}
    try:
        return load_model(folder, dtype, AutoModelForSequenceClassification, head)
    except ValueError as error:
        raise UsageError(f"{folder} cannot be made a reward model: {str(error)[:200]}") from None


def scores_of(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The raw logits, [sequences]."""
    return model(**inputs).logits[:, 0].float()
