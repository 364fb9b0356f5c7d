"""Writes a model with a published one's shape and random weights, on which Learn2Ask runs without any download.

python -m benchmarks.random_model SHAPE FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import raylrl.tasks.learn2ask
from benchmarks.speed.learner import DEVICE, config_of
from raylrl.commands.selftest.tiny import BOS, EOS, tiny_tokenizer

TASK = Path(raylrl.tasks.learn2ask.__file__).parent
LEARNED_TOKENS = 2048


def task_tokenizer():
    """Trained on Learn2Ask's rows and prompts, so that those come to about as many tokens as with a real one."""
    texts = [file.read_text() for file in [TASK / "consultations.jsonl", *sorted(TASK.glob("prompts/*.txt"))]]
    return tiny_tokenizer().train_new_from_iterator(texts, LEARNED_TOKENS, show_progress=False)


def filled_up(tokenizer, size):
    """With a made-up word for each further token. Otherwise a random model's replies would decode to nothing."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    for number in range(len(vocabulary), size):
        vocabulary[f"word{number}"] = number
    core = Tokenizer.from_str(json.dumps(description))
    template = tokenizer.chat_template
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokenizer.special_tokens_map)


def main(shape, folder):
    config = config_of(shape)
    config.bos_token_id, config.eos_token_id = BOS, EOS
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    filled_up(task_tokenizer(), config.vocab_size).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
