"""A reward model's learner in the test's own process, and its loss written out plainly."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from raylrl.learner import reward_trainer
from tests.support.learner import SHOW_GRADIENTS
from tests.support.local import PLAIN_TASK, job_of

PAIRS = [("a dry cough", "wet"), ("the patient has a fever", "is it a question with that"), ("user", "system")]
HEAD = torch.linspace(-0.2, 0.2, 64)[None]


def reward_trainer_of(folder, *words):
    words = f"models.policy.path={folder}", "models.policy.learner.micro_batch_tokens=16", *SHOW_GRADIENTS, *words
    settings = job_of(*words, "models.policy.dtype=float32", task=PLAIN_TASK).settings
    return reward_trainer.RewardTrainer(settings.models["policy"], torch.device("cpu"))


def save_classifier(llama, folder):
    model = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    model.score.weight.data.copy_(HEAD)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(llama).save_pretrained(folder)
    return folder


def plain_scores(folder, texts, model=None):
    """One text at a time, with no padding."""
    model = model or AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits[0] for text in texts])


def naive_preference_gradients(folder):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    chosen, rejected = (plain_scores(folder, texts, model) for texts in zip(*PAIRS, strict=True))
    loss = -torch.sigmoid(chosen - rejected).log().mean()
    names, tensors = zip(*model.named_parameters(), strict=True)
    return loss.item(), dict(zip(names, torch.autograd.grad(loss, tensors), strict=True))
