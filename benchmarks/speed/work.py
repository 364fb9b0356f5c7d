"""`Work`: the size of one training step, from which come a run's settings and prompts of the exact length.

A `chat` is a model's tokenizer and chat template, as `raylrl.models.chat.Chat` holds them.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

# Common words, each of which is one token for the usual tokenizers.
WORDS = ["the", "patient", "has", "a", "cough", "and", "fever", "with", "pain", "after", "work", "at", "night"]
CHECKED_PROMPTS = 100


class ToolResult(NamedTuple):
    text: str
    ids: list[int]
    """The tokens that the result adds between two turns, with what the chat template writes around it."""


@dataclass(frozen=True)
class Work:
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int
    """How many tokens are sampled in each turn of a reply."""
    turns: int = 1
    result_tokens: int = 0
    """How many tokens come between two turns: a tool's result, with what the chat template writes around it."""

    def __str__(self):
        """Returns a label such as "4 x 5, 400 + 32", which with later turns goes on as in " + 3 x (64 + 32)"."""
        label = f"{self.prompts} x {self.group_size}, {self.prompt_tokens} + {self.new_tokens}"
        if self.turns > 1:
            label += f" + {self.turns - 1} x ({self.result_tokens} + {self.new_tokens})"
        return label

    @property
    def replies(self):
        return self.prompts * self.group_size

    @property
    def trained_tokens(self):
        """How many tokens get a loss in the whole step."""
        return self.replies * self.turns * self.new_tokens

    @property
    def observed_tokens(self):
        """How many tokens of one reply come from the tool."""
        return (self.turns - 1) * self.result_tokens

    @property
    def sequence_tokens(self):
        """The length of one prompt with all turns of one reply."""
        return self.prompt_tokens + self.turns * self.new_tokens + self.observed_tokens

    def words(self):
        """Returns the command-line settings that give a run this batch, and replies of exactly this length."""
        return [
            f"batch.prompts={self.prompts}",
            f"batch.group_size={self.group_size}",
            f"models.policy.sampling.min_tokens={self.new_tokens}",
            f"models.policy.sampling.max_tokens={self.new_tokens}",
        ]

    def rows(self, chat, steps):
        """Returns rows for `steps` steps. Each prompt has exactly `prompt_tokens` once the template is applied.

        The prompts are random words, so they share little more than the template's opening.
        """
        rng = random.Random(0)
        word_count = self.prompt_tokens - len(chat.encode_prompt(_user_turn([])))
        prompts = [_user_turn(rng.choices(WORDS, k=word_count)) for _ in range(steps * self.prompts)]
        lengths = {len(chat.encode_prompt(prompt)) for prompt in prompts[:CHECKED_PROMPTS]}
        if lengths != {self.prompt_tokens}:
            raise SystemExit(f"This model's tokenizer and template give no prompt of {self.prompt_tokens} tokens.")

        tool_columns = {}
        if self.turns > 1:  # tasks/fixed_turns.py reads these columns.
            tool_columns["results"] = [self.tool_result(chat).text] * (self.turns - 1)
            tool_columns["tokens"] = self.sequence_tokens
        return [{"messages": prompt, **tool_columns} for prompt in prompts]

    def tool_result(self, chat):
        """Returns a tool's result of exactly `result_tokens`. It comes as a user's turn, which SmolLM2 can read."""

        def ids_between_turns(words):
            earlier_reply_ids = chat.encode_reply("a", add_stop_token=False)
            return chat.encode_next_turn(_user_turn([]), earlier_reply_ids, _user_turn(words))

        word_count = self.result_tokens - len(ids_between_turns([]))
        words = random.Random(0).choices(WORDS, k=word_count)
        ids = ids_between_turns(words)
        if len(ids) != self.result_tokens:
            raise SystemExit(f"This model's tokenizer and template give no result of {self.result_tokens} tokens.")
        return ToolResult(_text_of(words), ids)


def _text_of(words):
    """Returns "a" and then the words. Each word thus follows a space, and adds one token."""
    return " ".join(["a", *words])


def _user_turn(words):
    """Returns a conversation of one message from the user."""
    return [{"role": "user", "content": _text_of(words)}]
