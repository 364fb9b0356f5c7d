"""The work of one step, and prompts of its exact length."""

import random
from dataclasses import dataclass

WORDS = ["the", "patient", "has", "a", "cough", "and", "fever", "with", "pain", "after", "work", "at", "night"]


@dataclass(frozen=True)
class Work:
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self):
        return f"{self.prompts} x {self.group_size}, {self.prompt_tokens} + {self.new_tokens}"

    @property
    def replies(self):
        return self.prompts * self.group_size

    @property
    def trained_tokens(self):
        return self.replies * self.new_tokens

    def settings(self):
        lengths = [f"models.policy.sampling.{it}_tokens={self.new_tokens}" for it in ("min", "max")]
        return [f"batch.prompts={self.prompts}", f"batch.group_size={self.group_size}", *lengths]

    def rows(self, chat, steps):
        """Prompts of exactly `prompt_tokens` after templating. They share little but the template's opening."""
        rng, more = random.Random(0), self.prompt_tokens - len(chat.encode_prompt(_asked([])))
        prompts = [_asked(rng.choices(WORDS, k=more)) for _ in range(steps * self.prompts)]
        if {len(chat.encode_prompt(it)) for it in prompts[:100]} != {self.prompt_tokens}:
            raise SystemExit(f"This model's tokenizer and template give no prompt of {self.prompt_tokens} tokens.")
        return [{"messages": it} for it in prompts]


def _asked(words):
    return [{"role": "user", "content": " ".join(["a", *words])}]
