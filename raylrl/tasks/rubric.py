"""A rubric tells a judge what to grade and which scores to give. A task passes it to `ctx.grade` with a reply.

The *material* is what the judge grades, such as a reply and its prompt. It is quoted: escaped, so that nothing in it
can pass for part of the judge's instructions.

The judge's answer, its verdict, gives reasons first and then the scores, in one of two forms:

    json:  {"reasoning": "It greets the user.", "polite": 3}
    tags:  <think>It greets the user.</think>
           <polite>3</polite>
"""

import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from raylrl.conversation.types import Message
from raylrl.records import without_reasoning
from raylrl.tasks.quoting import QUOTED_DATA_NOTICE, Material, escape_last_character, quoted
from raylrl.tasks.verdicts import free_text_pattern, read_json, thinking_pattern

NUMBER = r"[-+]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"  # Such as 3, -0.5, .5 or 1e2.
SCORE_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
RESERVED_NAMES = ("reasoning", "think")  # The verdict's reasons go by these names.
REASONING_CHARACTER = r"[ !#-;=-\[\]-~]"  # Any printable ASCII character but a double quote, "<" and a backslash.
MAX_LEVELS = 101  # A level is one of the values that the judge is offered for a score.
MAX_LEVELS_LISTED = 6  # The prompt describes more levels than this as a range.
LEVEL_DECIMALS = 6


@dataclass(frozen=True)
class Rubric:
    """What a judge is asked to grade, such as `Rubric("Is the reply polite?", {"polite": (0, 3)})`."""

    text: str
    """What to judge. The instructions on the verdict's form are added to it."""
    scores: Mapping[str, tuple[float, float]]
    """Each score's name, with its lowest and highest value."""
    _: KW_ONLY
    step: float = 1
    """The distance between the values that the judge is offered. Any other value within the range is accepted too."""
    form: Literal["json", "tags"] = "json"
    """Whether the verdict is a JSON object, or a tag for each score."""
    role: Literal["system", "user"] = "system"
    """The role of the message that holds the rubric. With "user", the whole prompt is one message."""

    def __post_init__(self) -> None:
        if not self.scores or self.form not in ("json", "tags") or self.role not in ("system", "user"):
            raise ValueError('a rubric needs a score, a form of "json" or "tags", and a role of "system" or "user"')
        for name, (low, high) in self.scores.items():
            if not SCORE_NAME.fullmatch(name) or name in RESERVED_NAMES:
                raise ValueError(f'"{name}" cannot name a score. Use letters, digits and "_", and not "reasoning"')
            step_count = (high - low) / self.step if self.step > 0 else 0
            is_in_range = 0.5 < step_count < MAX_LEVELS  # With 0.5, one step still passes after a rounding error.
            if not is_in_range or not math.isclose(step_count, round(step_count)):
                raise ValueError(f"{name} must rise from {low} to {high} in 1 to 100 whole steps of {self.step}")

    def prompt(self, material: Material, reference: str | None = None) -> list[Message]:
        """Returns the judge's prompt for grading `material`, perhaps against a reference answer.

        The text that is the same in every call comes first, so that a server's prefix cache can reuse it.
        """
        paragraphs = [self.text.strip(), QUOTED_DATA_NOTICE, self._format_instruction()]
        if reference is not None:
            paragraphs.append(f"Reference: {self._quoted_without_scores(str(reference))}")
        instructions = "\n\n".join(paragraphs)
        quoted_material = self._quoted_without_scores(material)
        if self.role == "user":
            return [{"role": "user", "content": f"{instructions}\n\n{quoted_material}"}]
        return [{"role": "system", "content": instructions}, {"role": "user", "content": quoted_material}]

    def read(self, answer: str) -> dict[str, float]:
        """Returns the scores in the judge's answer that are numbers within their range.

        A score that the judge only quotes in its reasoning does not count.
        """
        score_texts = self._read_json_form(answer) if self.form == "json" else self._read_tags_form(answer)
        valid_scores = {}
        for name, text in score_texts.items():
            low, high = self.scores[name]
            if re.fullmatch(NUMBER, text) and low <= float(text) <= high:
                valid_scores[name] = float(text)
        return valid_scores

    def fault(self, answer: str) -> str | None:
        """Returns why the answer is no complete verdict, or None if it has every score."""
        valid_scores = self.read(answer)
        for name, (low, high) in self.scores.items():
            if name not in valid_scores:
                return f"the verdict has no {name} between {low:g} and {high:g}"
        return None

    def pattern(self, max_tokens: int) -> str:
        """Returns a regular expression that matches only complete verdicts that fit in `max_tokens`."""
        level_patterns = {}
        longest_levels = {}
        for name in self.scores:
            levels = self._levels(name)
            level_patterns[name] = "(" + "|".join(re.escape(level) for level in levels) + ")"
            longest_levels[name] = max(levels, key=len)
        scores_pattern = self._format_scores(level_patterns)
        longest_scores = self._format_scores(longest_levels)

        if self.form == "tags":
            # The reasoning may be as long as still leaves room for the longest scores.
            reasoning_pattern = thinking_pattern(longest_scores, max_tokens)
            return reasoning_pattern + scores_pattern.replace("\n", r"\n")
        verdict_without_reasons = '{"reasoning": ""' + longest_scores + "}"
        # The reasons may have as many characters as the rest of the verdict leaves of `max_tokens`.
        reasons_pattern = free_text_pattern(REASONING_CHARACTER, verdict_without_reasons, max_tokens)
        return r'\{"reasoning": "' + reasons_pattern + '"' + scores_pattern + r"\}"

    def schema(self) -> dict[str, Any] | None:
        """Returns the JSON schema of a verdict, or None if verdicts are written in tags."""
        if self.form != "json":
            return None
        properties: dict[str, Any] = {"reasoning": {"type": "string"}}
        for name in self.scores:
            levels = [read_json(level) for level in self._levels(name)]  # "1" gives an int, and "0.5" a float.
            json_type = "integer" if isinstance(levels[0], int) else "number"
            properties[name] = {"type": json_type, "enum": levels}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    def _levels(self, name: str) -> list[str]:
        """Returns the values that the judge is offered for a score, such as ["0", "1"] or ["0.0", "0.5", "1.0"]."""
        low, high = self.scores[name]
        step_count = round((high - low) / self.step)
        values = [round(float(low + index * self.step), LEVEL_DECIMALS) for index in range(step_count + 1)]
        if all(value.is_integer() for value in values):
            return [str(int(value)) for value in values]
        return [str(value) for value in values]

    def _format_scores(self, texts: Mapping[str, str]) -> str:
        """Returns the part of a verdict that follows the reasoning, with a text in the place of each score's value."""
        if self.form == "tags":
            return "".join(f"\n<{name}>{text}</{name}>" for name, text in texts.items())
        return "".join(f', "{name}": {text}' for name, text in texts.items())

    def _format_instruction(self) -> str:
        """Returns the paragraph of the prompt that shows the judge the form of its verdict."""
        level_descriptions = {name: self._describe_levels(name) for name in self.scores}
        scores = self._format_scores(level_descriptions)
        if self.form == "tags":
            return "Answer with these elements and nothing else:\n<think>brief reasons</think>" + scores
        return 'Answer with this JSON object and nothing else:\n{"reasoning": "brief reasons"' + scores + "}"

    def _describe_levels(self, name: str) -> str:
        levels = self._levels(name)
        if len(levels) > MAX_LEVELS_LISTED:
            return f"a number from {levels[0]} to {levels[-1]} in steps of {self.step:g}"
        return f"one of {', '.join(levels)}"

    def _quoted_without_scores(self, material: Material) -> str:
        """Quotes the material, and escapes the colon after any score's name in it.

        A judge that repeats `"polite": 3` from the material, word for word, has then not given a score.
        """
        any_score_key = _key_pattern("|".join(self.scores))
        return re.sub(any_score_key, escape_last_character, quoted(material))

    def _read_tags_form(self, answer: str) -> dict[str, str]:
        """Returns the text in each score's last tag after the reasoning."""
        after_reasoning = without_reasoning(answer)
        score_texts = {}
        for name in self.scores:
            tag_contents = re.findall(f"<{name}>([^<]*)</{name}>", after_reasoning)
            if tag_contents:
                score_texts[name] = tag_contents[-1].strip()
        return score_texts

    def _read_json_form(self, answer: str) -> dict[str, str]:
        """Returns the text of each score in the answer's JSON object."""
        verdict = read_json(answer)  # This repairs malformed JSON.
        if not isinstance(verdict, dict):
            return {}
        score_texts = {}
        for name in self.scores:
            if name not in verdict:
                continue
            text = str(verdict[name]).strip()
            if _is_stated_clearly(name, text, answer):
                score_texts[name] = text
        return score_texts


def _key_pattern(name_pattern: str) -> str:
    """Returns a pattern for a JSON key from its name to its colon. The closing quote may be missing."""
    return rf"(?:{name_pattern})[\"']?\s*+:"


def _is_stated_clearly(name: str, value: str, answer: str) -> bool:
    """Returns whether the answer gives the score `name` this value, and no other.

    JSON repair alone cannot be trusted, as it would guess a number from "2 or 3".
    """
    if not re.fullmatch(NUMBER, value):
        return False
    key = r"(?<!\w)" + _key_pattern(name)  # The key "polite" must not match the end of "impolite".
    number_perhaps_in_quotes = rf"\s*+[\"']?\s*+({NUMBER}) *+[\"']?"
    end_of_value = r"[ \t]*+(?=[,}\r\n]|//|\Z)"  # A comma, a brace, a line break, a comment, or the text's end.
    pattern = key + number_perhaps_in_quotes + end_of_value
    stated_numbers = re.findall(pattern, without_reasoning(answer))
    if not stated_numbers:  # The "</think>" may stand within the JSON's own text, after the scores.
        stated_numbers = re.findall(pattern, answer)
    return {float(number) for number in stated_numbers} == {float(value)}
