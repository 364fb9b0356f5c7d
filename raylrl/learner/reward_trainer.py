"""Trains a reward model: a classifier with one output, which learns to score a chosen text above a rejected one."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn

from raylrl.algos.losses import preference_loss
from raylrl.config.models import ModelSettings
from raylrl.learner.snapshot import gather_weights_on_rank_0
from raylrl.learner.trainer import grad_norm_metrics
from raylrl.learner.zero import ZeroModel
from raylrl.models.classifier import RewardModelTokenizer, classifier_scores, load_classifier
from raylrl.models.export import atomic_export_folder
from raylrl.models.files import fetch_model_folder

Pair = tuple[str, str]
"""A chosen text, and the rejected text that it was preferred to."""


class _ScoringModule(nn.Module):
    """The classifier as a module that takes padded sequences, and returns a score for each: [sequences]."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return classifier_scores(self.model, inputs)


class RewardTrainer(ZeroModel):
    """A reward model and its optimizer. Every rank (a learner's process) gets all pairs, and computes its own share.

    The base class sets up DeepSpeed, and loads the model by `_load_pretrained`, `_choose_trained` and `_build_module`.
    """

    def __init__(self, settings: ModelSettings, device: torch.device) -> None:
        # This downloads the model if it is on the hub.
        folder = fetch_model_folder(str(settings.path), settings.revisions)
        self._text_encoder = RewardModelTokenizer(folder, settings.max_model_len)
        super().__init__(folder, settings, device)

    def _load_pretrained(self, folder: Path, dtype: torch.dtype) -> Any:
        return load_classifier(folder, dtype, self._text_encoder.pad_id)

    def _choose_trained(self, model: Any) -> None:
        """Freezes nothing. Even an MoE's routers are trained, as no sampling engine has to route tokens alike."""

    def _build_module(self, model: Any) -> nn.Module:
        return _ScoringModule(model)

    def step(self, pairs: list[Pair], lr: float) -> dict[str, float]:
        """Makes one update on the pairs, and returns its metrics.

        The loss and accuracy are from before the update, so in the first epoch they are measured on unseen pairs.
        """
        # The check raises if, in every pair, the two texts differ only beyond the model's context. It is skipped for a
        # batch of one pair, because a single such pair is no reason to stop a run.
        if len(pairs) > 1:
            self._text_encoder.check_texts_differ_within_context(pairs)
        encoded_pairs = [self._text_encoder.encode(list(pair)) for pair in pairs]
        rank = dist.get_rank()
        rank_count = dist.get_world_size()
        pairs_per_round = self._pairs_per_micro_batch(encoded_pairs) * rank_count

        # In each round, every rank computes one micro-batch.
        loss_and_accuracy = torch.zeros(2, device=self.device)
        for start in range(0, len(encoded_pairs), pairs_per_round):
            own_pairs = encoded_pairs[start + rank : start + pairs_per_round : rank_count]
            pair_weight = 1 / len(pairs)
            if not own_pairs:  # This rank has to keep in step, so it computes the first pair with a weight of zero.
                own_pairs = encoded_pairs[:1]
                pair_weight = 0.0
            chosen_scores, rejected_scores = self._scores(own_pairs)
            loss = preference_loss(chosen_scores, rejected_scores).sum() * pair_weight
            self.accumulate_gradient(loss)
            accuracy = (chosen_scores > rejected_scores).sum() * pair_weight
            loss_and_accuracy += torch.stack([loss.detach(), accuracy])

        dist.all_reduce(loss_and_accuracy)
        mean_loss, mean_accuracy = loss_and_accuracy.tolist()
        grad_norm = self.optimizer_step(lr)
        return {"loss": mean_loss, "accuracy": mean_accuracy, **grad_norm_metrics([grad_norm])}

    def _pairs_per_micro_batch(self, encoded_pairs: list[list[list[int]]]) -> int:
        """Returns how many pairs fit in a micro-batch if all texts are padded to the longest. That is at least 1."""
        longest_text = max(max(len(chosen), len(rejected)) for chosen, rejected in encoded_pairs)
        return max(self._settings.learner.micro_batch_tokens // (2 * longest_text), 1)

    def _scores(self, encoded_pairs: list[list[list[int]]]) -> tuple[Tensor, Tensor]:
        """Returns the scores of the chosen texts and those of the rejected texts. Each is [pairs]."""
        sequences = []
        for chosen, rejected in encoded_pairs:
            sequences += [chosen, rejected]
        scores = self.forward(self._text_encoder.padded(sequences, self.device))
        chosen_scores, rejected_scores = scores.view(-1, 2).unbind(1)
        return chosen_scores, rejected_scores

    def export(self, destination: str | Path) -> None:
        """Writes the model, in fp32, as a Hugging Face folder. Every rank must call this, and rank 0 writes."""
        weights = gather_weights_on_rank_0(self, torch.float32)
        if dist.get_rank() != 0:
            return
        model = self.module.model
        with atomic_export_folder(destination) as folder:  # The destination appears only once every file is written.
            saved_names = model.state_dict().keys()  # This leaves out the buffers that are not persistent.
            buffers = {name: buffer.cpu() for name, buffer in model.named_buffers() if name in saved_names}
            save_torch_state_dict(weights | buffers, folder)
            model.config.architectures = [type(model).__name__]
            model.config.dtype = torch.float32
            model.config.get_text_config().dtype = torch.float32
            model.config.save_pretrained(folder)
            self._text_encoder.tokenizer.save_pretrained(folder)
