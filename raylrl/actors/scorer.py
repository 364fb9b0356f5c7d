"""Hosts a text encoder."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from raylrl.config.settings import Settings
from raylrl.models.files import fetch

WINDOWS_PER_PASS = 32


class EncoderScorer:
    def __init__(self, name: str, settings: Settings) -> None:
        self._settings = settings.models[name]
        self._thread = ThreadPoolExecutor(max_workers=1)

    async def start(self) -> None:
        folder = fetch(str(self._settings.path))
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = AutoModel.from_pretrained(folder, dtype=torch.float32)
        self._model.to("cuda" if self._settings.gpus else "cpu")
        self._window = min(self._tokenizer.model_max_length, self._model.config.max_position_embeddings)

    async def similarity(self, texts: list[str], references: list[str]) -> list[list[float]]:
        """The cosine between each text and each reference."""
        vectors = await asyncio.get_running_loop().run_in_executor(self._thread, self._embed, texts + references)
        return (vectors[: len(texts)] @ vectors[len(texts) :].T).tolist()

    @torch.inference_mode()
    def _embed(self, texts: list[str]) -> Tensor:
        """Mean-pooled unit vectors, [texts, width]. A long text is read in several windows, never cut."""
        windows = self._tokenizer(
            texts,
            max_length=self._window,
            truncation=True,
            return_overflowing_tokens=True,
            padding=True,
            return_tensors="pt",
        ).to(self._model.device)
        sums = torch.zeros(len(texts), self._model.config.hidden_size, device=self._model.device)
        columns = (windows[key] for key in ("input_ids", "attention_mask", "overflow_to_sample_mapping"))
        for ids, mask, owners in zip(*(column.split(WINDOWS_PER_PASS) for column in columns), strict=True):
            hidden = self._model(input_ids=ids, attention_mask=mask).last_hidden_state
            sums.index_add_(0, owners, (hidden * mask[..., None]).sum(1))
        return torch.nn.functional.normalize(sums, dim=-1)
