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
    """In each turn."""
    turns: int = 1
    result_tokens: int = 0
    """Between two turns: a tool's result, with what the template writes around it."""

    def __str__(self):
        later = f" + {self.turns - 1} x ({self.result_tokens} + {self.new_tokens})" if self.turns > 1 else ""
        return f"{self.prompts} x {self.group_size}, {self.prompt_tokens} + {self.new_tokens}{later}"

    @property
    def replies(self):
        return self.prompts * self.group_size

    @property
    def trained_tokens(self):
        return self.replies * self.turns * self.new_tokens

    @property
    def observed_tokens(self):
        """Of one trajectory."""
        return (self.turns - 1) * self.result_tokens

    @property
    def sequence_tokens(self):
        return self.prompt_tokens + self.turns * self.new_tokens + self.observed_tokens

    def settings(self):
        lengths = [f"models.policy.sampling.{it}_tokens={self.new_tokens}" for it in ("min", "max")]
        return [f"batch.prompts={self.prompts}", f"batch.group_size={self.group_size}", *lengths]

    def rows(self, chat, steps):
        """Prompts of exactly `prompt_tokens` after templating. They share little but the template's opening."""
        rng, more = random.Random(0), self.prompt_tokens - len(chat.encode_prompt(_asked([])))
        prompts = [_asked(rng.choices(WORDS, k=more)) for _ in range(steps * self.prompts)]
        if {len(chat.encode_prompt(it)) for it in prompts[:100]} != {self.prompt_tokens}:
            raise SystemExit(f"This model's tokenizer and template give no prompt of {self.prompt_tokens} tokens.")
        turns = (
            {"results": [self.result(chat)[0]] * (self.turns - 1), "tokens": self.sequence_tokens}
            if self.turns > 1
            else {}
        )
        return [{"messages": it} | turns for it in prompts]

    def result(self, chat):
        """A tool's result, and the `result_tokens` ids that it adds to a turn. SmolLM2 reads one as a user's turn."""

        def ids_of(words):
            return chat.encode_next_turn(_asked([]), chat.encode_reply("a", finished=False), _asked(words))

        words = random.Random(0).choices(WORDS, k=self.result_tokens - len(ids_of([])))
        if len(ids_of(words)) != self.result_tokens:
            raise SystemExit(f"This model's tokenizer and template give no result of {self.result_tokens} tokens.")
        return _asked(words)[0]["content"], ids_of(words)


def _asked(words):
    return [{"role": "user", "content": " ".join(["a", *words])}]
