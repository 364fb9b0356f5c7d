"""A tokenizer for random models that run Learn2Ask. It needs no download."""

from pathlib import Path

import raylrl.tasks.learn2ask
from raylrl.commands.selftest.tiny import tiny_tokenizer

TASK = Path(raylrl.tasks.learn2ask.__file__).parent
LEARNED_TOKENS = 2048


def task_tokenizer():
    """Returns a tokenizer trained on Learn2Ask's rows and prompts, which it makes about as long as a real one would."""
    files = [TASK / "consultations.jsonl", *sorted(TASK.glob("prompts/*.txt"))]
    texts = [file.read_text() for file in files]
    return tiny_tokenizer().train_new_from_iterator(texts, LEARNED_TOKENS, show_progress=False)
