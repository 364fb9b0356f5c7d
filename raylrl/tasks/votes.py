"""A judge's vote between two replies, and how the votes on a pair add up. `ctx.compare` is built on these.

Judges tend to favour one position, so each pair is shown in both orders.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raylrl.conversation.types import Message
from raylrl.records import without_reasoning
from raylrl.tasks.quoting import QUOTED_DATA_NOTICE, escape_last_character, quoted
from raylrl.tasks.verdicts import thinking_pattern

BOX_START = re.compile(r"\\boxed\s*\{")
DECORATION = re.compile(r"\\[a-z]+|[\s{}$*().]")  # What surrounds the letter in \text{A} or **A**.
DEFAULT_VOTE_QUESTION = "Which reply meets the criterion better? You must choose one, even if the difference is slight."


class VoteFormat:
    """The format of a vote: reasoning, and then \\boxed{A} or \\boxed{B}. A `Rubric` has the same methods."""

    def prompt(
        self, criterion: str, conversation: Sequence[Message], first: str, second: str, *, question: str, budget: int
    ) -> list[Message]:
        """Returns the judge's prompt, with `first` as reply A and `second` as reply B. `budget` is in tokens.

        The text that is the same in every call comes first, so that a server's prefix cache can reuse it.
        """
        system_text = (
            f"You compare two replies to a conversation. {QUOTED_DATA_NOTICE}\n\n"
            "Reason first, inside <think> and </think>. "
            f"Stay well within {budget} tokens, and finish with \\boxed{{A}} or \\boxed{{B}}."
        )
        # Each text is escaped and put between tags, so that nothing in it can pass for an instruction.
        material = quoted({"conversation": conversation, "reply_A": first, "reply_B": second})
        # A judge that repeats a box from one of the replies must not thereby cast a vote.
        material = BOX_START.sub(escape_last_character, material)
        user_text = f"<criterion>\n{criterion.strip()}\n</criterion>\n\n{material}\n\n{question}"
        return [{"role": "system", "content": system_text}, {"role": "user", "content": user_text}]

    def read(self, answer: str) -> str | None:
        """Returns "A" or "B", from the last box after the reasoning. Any other answer abstains, and gives None."""
        box_content = _content_of_last_box(without_reasoning(answer))
        if box_content is None:
            return None
        letter = DECORATION.sub("", box_content)
        return letter if letter in ("A", "B") else None

    def fault(self, answer: str) -> str | None:
        """Returns why the answer is no vote, or None if it is one."""
        return None if self.read(answer) else "the verdict has no \\boxed{A} or \\boxed{B}"

    def pattern(self, max_tokens: int) -> str:
        """Returns a regular expression that matches only votes that fit in `max_tokens`."""
        reasoning = thinking_pattern(leave_room_for="\n\\boxed{A}", max_tokens=max_tokens)
        return reasoning + r"\n\\boxed\{[AB]\}"

    def schema(self) -> dict[str, Any] | None:
        """Returns None: a vote is not JSON, so it has no JSON schema."""
        return None


def _content_of_last_box(text: str) -> str | None:
    """Returns what the last \\boxed{...} holds. Returns None if there is no box, or if the last one is not closed."""
    box_starts = list(BOX_START.finditer(text))
    if not box_starts:
        return None
    after_start = text[box_starts[-1].end() :]
    open_braces = 1
    for index, character in enumerate(after_start):
        if character == "{":
            open_braces += 1
        elif character == "}":
            open_braces -= 1
        if open_braces == 0:
            return after_start[:index]
    return None


@dataclass(frozen=True)
class PairVotes:
    """The votes on one pair of replies, as they were cast. Each is "A", "B", or None for an abstention."""

    in_order: list[str | None]
    """The votes for which the pair's first reply was shown as A."""
    swapped: list[str | None]
    """The votes for which the pair's first reply was shown as B."""

    @property
    def first_reply_margins(self) -> tuple[int, int]:
        """The votes for the first reply minus the votes for the second, in each of the two orders."""
        margin_in_order = self.in_order.count("A") - self.in_order.count("B")
        margin_swapped = self.swapped.count("B") - self.swapped.count("A")
        return margin_in_order, margin_swapped

    @property
    def first_reply_lead(self) -> float:
        """The first reply's lead: 0.5 if it won every vote, -0.5 if it lost every vote, and 0 for a tie."""
        vote_count = len(self.in_order) + len(self.swapped)
        return sum(self.first_reply_margins) / (2 * vote_count)
