"""A vote between two replies, and what the votes of both orders come to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raylrl.conversation.types import Message
from raylrl.records import without_reasoning
from raylrl.tasks.quoting import DATA_NOTICE, coded_end, quoted
from raylrl.tasks.verdicts import thinking

BOX = re.compile(r"\\boxed\s*\{")
DECORATION = re.compile(r"\\[a-z]+|[\s{}$*().]")  # As in \text{A} or **A**.
QUESTION = "Which reply meets the criterion better? You must choose one, even if the difference is slight."


class Vote:
    """The form of a judgement: reasoning, then \\boxed{A} or \\boxed{B}."""

    def prompt(
        self, criterion: str, conversation: Sequence[Message], first: str, second: str, *, question: str, budget: int
    ) -> list[Message]:
        """What all calls share comes first, where a server's prefix cache finds it."""
        system = (
            f"You compare two replies to a conversation. {DATA_NOTICE}\n\nReason first, inside <think> and </think>. "
            f"Stay well within {budget} tokens, and finish with \\boxed{{A}} or \\boxed{{B}}."
        )
        data = BOX.sub(coded_end, quoted({"conversation": conversation, "reply_A": first, "reply_B": second}))
        user = f"<criterion>\n{criterion.strip()}\n</criterion>\n\n{data}\n\n{question}"
        return [{"role": "system", "content": system}, {"role": "user", "content": user}]

    def read(self, answer: str) -> str | None:
        """ "A" or "B", from the last box after the reasoning. Anything else abstains."""
        after_last_box = BOX.split(without_reasoning(answer))[1:][-1:]
        for text in after_last_box:
            depth = 1
            for end, character in enumerate(text):
                depth += {"{": 1, "}": -1}.get(character, 0)
                if not depth:
                    content = DECORATION.sub("", text[:end])
                    return content if content in ("A", "B") else None
        return None

    def fault(self, answer: str) -> str | None:
        return None if self.read(answer) else "the verdict has no \\boxed{A} or \\boxed{B}"

    def pattern(self, max_tokens: int) -> str:
        return thinking("\n\\boxed{A}", max_tokens) + r"\n\\boxed\{[AB]\}"

    def schema(self) -> dict[str, Any] | None:
        return None


@dataclass(frozen=True)
class Poll:
    """The judgements on one pair, as they were cast. None abstains."""

    in_order: list[str | None]
    swapped: list[str | None]

    @property
    def margins(self) -> tuple[int, int]:
        """The first reply's lead in each order."""
        return self.in_order.count("A") - self.in_order.count("B"), self.swapped.count("B") - self.swapped.count("A")

    @property
    def score(self) -> float:
        """The first reply's share of all judgements, less the pair's mean share: from -0.5 to 0.5."""
        return sum(self.margins) / (2 * len(self.in_order + self.swapped))
