"""Hosts a text encoder, or a reward model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from raylrl.actors.cpu import release_freed_memory, thread_count
from raylrl.actors.model_thread import ModelThread
from raylrl.actors.sleep import Sleeping
from raylrl.config.settings import Settings
from raylrl.conversation.types import Message
from raylrl.errors import PromptTooLong, UsageError
from raylrl.messages import uses_tools
from raylrl.models.chat import Chat
from raylrl.models.classifier import Tokens, load_classifier, scores_of
from raylrl.models.files import fetch, is_reward_model
from raylrl.models.gpu_allocator import prepare_allocator
from raylrl.models.offload import Offload, copy_mapped_weights, tensors_of
from raylrl.models.template import spelled_out
from raylrl.models.weights import compute_dtype
from raylrl.records import BertScore

T = TypeVar("T")
TEXTS_PER_PASS = 32


class ScorerService(Sleeping):
    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__()
        self._name, self._settings = name, settings.models[name]
        self._device = torch.device("cuda" if self._settings.gpus else "cpu")
        self._threads = thread_count(settings, name, self._settings.min_replicas)

    async def start(self) -> None:
        folder, dtype = fetch(str(self._settings.path), self._settings.revisions), self._settings.dtype
        prepare_allocator(self._device, self._settings.max_gpu_memory_gb)
        self._tokens = Tokens(folder, self._settings.max_model_len)
        # Scores that differ in the third digit still rank replies, so only an explicit dtype lowers the precision.
        precision = torch.float32 if dtype == "auto" else compute_dtype(dtype, self._device.type)
        self._classifier = None
        if is_reward_model(self._settings):
            self._classifier = load_classifier(folder, precision, self._tokens.pad_id).to(self._device)
            self._encoder = self._classifier.base_model
        else:
            self._encoder = AutoModel.from_pretrained(folder, dtype=precision).to(self._device)
        self._thread, self._offload = ModelThread(self._encoder, self._threads), Offload(self._device)

    async def health(self) -> None:
        await self._thread.respond()

    async def similarity(self, texts: list[str], references: list[str]) -> list[list[float]]:
        """The cosine between each text and each reference."""
        vectors = await self._run(self._embed, texts + references)
        return (vectors[: len(texts)] @ vectors[len(texts) :].T).tolist()

    async def score(self, texts: list[str | list[Message]]) -> list[float]:
        if self._classifier is None:
            raise UsageError(f"models.{self._name}.path is no reward model: it needs a classifier with one output")
        return await self._run(self._scores, texts)

    async def bertscore(self, texts: list[str], references: list[str], layer: int) -> list[BertScore]:
        depth = self._encoder.config.get_text_config().num_hidden_layers
        if not 0 <= layer <= depth:
            raise UsageError(f"BERTScore asks for layer {layer}, and models.{self._name}.path has {depth}")
        tokens = await self._run(self._token_vectors, list(dict.fromkeys(texts + references)), layer)
        return [_greedy_match(*tokens[text], *tokens[other]) for text, other in zip(texts, references, strict=True)]

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        await self._until_awake()
        return await self._thread.run(work, *arguments)

    async def _release(self) -> None:
        """Its one thread first answers the calls that it has."""
        await self._thread.run(self._move_out)

    def _move_out(self) -> None:
        copy_mapped_weights(model := self._classifier or self._encoder)
        self._offload.move_out(tensors_of(model))
        release_freed_memory()

    async def _restore_weights(self) -> None:
        await self._thread.run(self._offload.move_back)

    async def _resume(self) -> None:
        """It has no cache."""

    def _passes(self, sequences: list[list[int]]) -> list[dict[str, Tensor]]:
        starts = range(0, len(sequences), TEXTS_PER_PASS)
        return [self._tokens.padded(sequences[start : start + TEXTS_PER_PASS], self._device) for start in starts]

    def _scores(self, texts: list[str | list[Message]]) -> list[float]:
        self._tokens.check_told_apart([[text for text in texts if isinstance(text, str)]])
        sequences = []
        for text in texts:
            if isinstance(text, str):
                sequences += self._tokens.encode([text])
            else:
                sequences.append(self._conversation(text))
        scores = [scores_of(self._classifier, inputs) for inputs in self._passes(sequences)]
        return torch.cat(scores).tolist()

    def _conversation(self, messages: list[Message]) -> list[int]:
        """A conversation is never cut, as the reply that is to be scored comes last."""
        template = self._settings.chat_template or self._tokens.tokenizer.chat_template
        if template and template != "none":
            ids = self._chat.encode_conversation(messages)
        else:  # The model was trained on plain text.
            turns = spelled_out(messages) if uses_tools(messages) else messages
            text = "\n\n".join(turn["content"] for turn in turns)
            (ids,) = self._tokens.encode([text], cut=False)
        if len(ids) > self._tokens.max_length:
            raise PromptTooLong(
                f"the conversation is too long: its {len(ids)} tokens exceed the context of "
                f"{self._tokens.max_length} (models.{self._name}.max_model_len)"
            )
        return ids

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._name, self._settings)

    def _embed(self, texts: list[str]) -> Tensor:
        """Mean-pooled unit vectors, [texts, width]. A long text is read in several windows, never cut."""
        windows = self._tokens.tokenizer(
            texts, max_length=self._tokens.max_length, truncation=True, return_overflowing_tokens=True
        )
        pooled = [
            (self._encoder(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]).sum(1)
            for inputs in self._passes(windows["input_ids"])
        ]
        owners = torch.tensor(windows["overflow_to_sample_mapping"], device=self._device)
        sums = pooled[0].new_zeros(len(texts), pooled[0].shape[1]).index_add_(0, owners, torch.cat(pooled))
        return normalize(sums, dim=-1)

    def _token_vectors(self, texts: list[str], layer: int) -> dict[str, tuple[Tensor, Tensor]]:
        """For each text, unit vectors of [tokens, width], and which of the tokens are not CLS or SEP."""
        tokenizer, sequences = self._tokens.tokenizer, self._tokens.encode([text.strip() for text in texts])
        passes = (self._encoder(**it, output_hidden_states=True).hidden_states[layer] for it in self._passes(sequences))
        vectors = (row for hidden in passes for row in normalize(hidden.float(), dim=-1).cpu())
        markers = tokenizer.cls_token_id, tokenizer.sep_token_id, self._tokens.pad_id
        return {
            text: (row[: len(ids)], torch.tensor([it not in markers for it in ids]))
            for text, ids, row in zip(texts, sequences, vectors, strict=True)
        }


def _greedy_match(text: Tensor, text_words: Tensor, reference: Tensor, reference_words: Tensor) -> BertScore:
    """A marker can be another token's best match, but is not itself averaged over."""
    if not text_words.any() or not reference_words.any():
        return BertScore(0.0, 0.0, 0.0)
    cosines = text @ reference.T
    precision, recall = cosines.amax(1)[text_words].mean().item(), cosines.amax(0)[reference_words].mean().item()
    return BertScore(precision, recall, 2 * precision * recall / (precision + recall) if precision + recall else 0.0)
