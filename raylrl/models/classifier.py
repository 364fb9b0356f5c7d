"""Loads and runs a reward model, which is a sequence classifier that gives each text one score.

Training a reward model and scoring with it both go through this file, so a text gets the same tokens in both.
"""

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

# A tokenizer with no limit states a length that is too large for the tokenizers library. This length is used instead.
UNLIMITED_LENGTH = 2**31


class RewardModelTokenizer:
    """Tokenises and pads a reward model's texts. A string such as "<|im_end|>" in a text stays ordinary text."""

    def __init__(self, folder: Path, max_length: int | None) -> None:
        """`folder` holds the model. `max_length` may lower the limits that its tokenizer and its config state."""
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        config = AutoConfig.from_pretrained(folder).get_text_config()
        limits = [max_length, self.tokenizer.model_max_length, context_length(config.to_dict()), UNLIMITED_LENGTH]
        self.max_length: int = min(limit for limit in limits if limit)
        self.pad_id = _choose_pad_id(config, self.tokenizer)

    def encode(self, texts: list[str], *, truncate: bool = True) -> list[list[int]]:
        """Returns each text's token ids. With `truncate`, a text that is too long loses its end.

        A text that has no tokens gets one padding token, so that the model has something to score.
        """
        if truncate:
            encoded = self.tokenizer(texts, split_special_tokens=True, truncation=True, max_length=self.max_length)
        else:
            encoded = self.tokenizer(texts, split_special_tokens=True, verbose=False)  # No warning on length.
        return [ids or [self.pad_id] for ids in encoded["input_ids"]]

    def check_texts_differ_within_context(self, groups: Sequence[Sequence[str]]) -> None:
        """Raises PromptTooLong if, in every group, the texts differ only beyond the model's context.

        A group is the texts whose scores are compared, such as the replies to one prompt.
        """
        if all(self._differ_only_beyond_context(texts) for texts in groups):
            raise PromptTooLong(
                f"the texts are too long: the reward model reads {self.max_length} tokens, and they differ only after "
                "those. Shorten what they begin with, or use a model with a longer context"
            )

    def _differ_only_beyond_context(self, texts: Sequence[str]) -> bool:
        if len(set(texts)) < 2:
            return False
        first_ids, *other_texts_ids = self.encode(list(texts))
        fills_context = len(first_ids) >= self.max_length
        return fills_context and all(ids == first_ids for ids in other_texts_ids)

    def padded(self, sequences: list[list[int]], device: torch.device) -> dict[str, Tensor]:
        """Returns the model's `input_ids` and `attention_mask`. Each is [sequences, longest], padded on the right."""
        unpadded = [torch.tensor(sequence) for sequence in sequences]
        ids = pad_sequence(unpadded, batch_first=True, padding_value=self.pad_id)
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def _choose_pad_id(config: Any, tokenizer: Any) -> int:
    """Returns the model's padding token, or else the tokenizer's, or else the EOS token, or else token 0."""
    for token_id in (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id):
        if token_id is not None:
            return int(token_id)
    return 0


def load_classifier(folder: Path, dtype: torch.dtype, pad_id: int) -> Any:
    """Returns the model in `folder` as a classifier with one output. A model that has no such head gets a new one."""
    try:
        model = load_model(folder, dtype, AutoModelForSequenceClassification, config_changes={"num_labels": 1})
    except ValueError as error:
        raise UsageError(f"{folder} cannot be made a reward model: {error!s:.200}") from None
    model.config.get_text_config().pad_token_id = pad_id  # The model finds each text's last token by this id.
    return model


def classifier_scores(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Returns the classifier's raw logit for each sequence, in fp32: [sequences]."""
    return model(**inputs).logits[:, 0].float()
