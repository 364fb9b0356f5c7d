"""A reward model, as its learner and its scorer both see it: a text in, one number out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from raylrl.errors import PromptTooLong, UsageError
from raylrl.models.context import context_length
from raylrl.models.weights import load_model

NO_LIMIT = 2**31  # A tokenizer with no limit states one that is too large for its own library.


class Tokens:
    """A special token's spelling in a text stays text."""

    def __init__(self, folder: Path, max_length: int | None) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        config = AutoConfig.from_pretrained(folder).get_text_config()
        limits = max_length, self.tokenizer.model_max_length, context_length(config.to_dict()), NO_LIMIT
        self.max_length: int = min(limit for limit in limits if limit)
        pads = getattr(config, "pad_token_id", None), self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        self.pad_id: int = next((pad for pad in pads if pad is not None), 0)

    def encode(self, texts: list[str], *, cut: bool = True) -> list[list[int]]:
        """With `cut`, a text that is too long loses its end."""
        limit = {"truncation": True, "max_length": self.max_length} if cut else {"verbose": False}
        encoded = self.tokenizer(texts, split_special_tokens=True, **limit)
        return [ids or [self.pad_id] for ids in encoded["input_ids"]]

    def check_told_apart(self, groups: Sequence[Sequence[str]]) -> None:
        """Refuses rival texts if, in every group, all that differs between them lies beyond the context."""
        for texts in groups:
            if len(set(texts)) < 2:
                return
            first, *others = self.encode(list(texts))
            if len(first) < self.max_length or any(ids != first for ids in others):
                return
        raise PromptTooLong(
            f"the texts are too long: the reward model reads {self.max_length} tokens, and they differ only after "
            "those. Shorten what they begin with, or use a model with a longer context"
        )

    def padded(self, sequences: list[list[int]], device: torch.device) -> dict[str, Tensor]:
        """Each is [sequences, longest]."""
        ids = pad_sequence([torch.tensor(it) for it in sequences], batch_first=True, padding_value=self.pad_id)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(it)] for it in sequences])
        return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def load_classifier(folder: Path, dtype: torch.dtype, pad_id: int) -> Any:
    """A model that has no head with one output gets a new one."""
    try:
        model = load_model(folder, dtype, AutoModelForSequenceClassification, {"num_labels": 1})
    except ValueError as error:
        raise UsageError(f"{folder} cannot be made a reward model: {str(error)[:200]}") from None
    model.config.get_text_config().pad_token_id = pad_id  # The model finds each text's last token by it.
    return model


def scores_of(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The raw logits, [sequences]."""
    return model(**inputs).logits[:, 0].float()
