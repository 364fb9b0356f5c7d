"""Trains a classifier with one output to rank the chosen text of each pair above the rejected one."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn

from raylrl.algos.losses import preference_loss
from raylrl.config.models import ModelSettings
from raylrl.learner.snapshot import whole_weights
from raylrl.learner.trainer import update_metrics
from raylrl.learner.zero import ZeroModel
from raylrl.models.classifier import Tokens, load_classifier, scores_of
from raylrl.models.export import written_whole
from raylrl.models.files import fetch

Pair = tuple[str, str]


class _Scores(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return scores_of(self.model, inputs)


class RewardTrainer(ZeroModel):
    """Every rank sees all pairs, and computes its own share."""

    def __init__(self, settings: ModelSettings, device: torch.device) -> None:
        folder = fetch(str(settings.path), settings.revisions)
        self._tokens = Tokens(folder, settings.max_model_len)
        super().__init__(folder, settings, device)

    def _pretrained(self, folder: Path, dtype: torch.dtype) -> Any:
        return load_classifier(folder, dtype, self._tokens.pad_id)

    def _choose_trained(self, model: Any) -> None:
        """All of it is trained. No sampler has to agree with its routers."""

    def _wrapped(self, model: Any) -> nn.Module:
        return _Scores(model)

    def step(self, pairs: list[Pair], lr: float) -> dict[str, float]:
        """The metrics are from before the update, so in a first epoch they are on pairs that it has not seen."""
        if len(pairs) > 1:  # One such pair is no reason to stop a run.
            self._tokens.check_told_apart(pairs)
        ids = [self._tokens.encode(list(pair)) for pair in pairs]
        size = max(self._settings.learner.micro_batch_tokens // (2 * max(len(it) for pair in ids for it in pair)), 1)
        sums = torch.zeros(2, device=self.device)
        for start in range(0, len(ids), size * dist.get_world_size()):
            ours = ids[start + dist.get_rank() : start + size * dist.get_world_size() : dist.get_world_size()]
            weight = 1 / len(pairs) if ours else 0.0  # A rank with no pair left keeps in step, at weight zero.
            inputs = self._tokens.padded([it for pair in ours or ids[:1] for it in pair], self.device)
            chosen, rejected = self.forward(inputs).view(-1, 2).unbind(1)
            loss = preference_loss(chosen, rejected).sum() * weight
            self.accumulate(loss)
            sums += torch.stack([loss.detach(), (chosen > rejected).sum() * weight])
        dist.all_reduce(sums)
        loss_sum, accuracy = sums.tolist()
        return {"loss": loss_sum, "accuracy": accuracy, **update_metrics([self.update(lr)])}

    def export(self, destination: str | Path) -> None:
        weights, model = whole_weights(self, torch.float32), self.module.model
        if dist.get_rank() == 0:
            with written_whole(destination) as folder:
                saved = model.state_dict().keys()
                buffers = {name: it.cpu() for name, it in model.named_buffers() if name in saved}
                save_torch_state_dict(weights | buffers, folder)
                model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
                model.config.get_text_config().dtype = torch.float32
                model.config.save_pretrained(folder)
                self._tokens.tokenizer.save_pretrained(folder)
