"""A rubric: what the judge is told, and the scores that its verdict must hold."""

import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from raylrl.conversation.types import Message
from raylrl.records import without_reasoning
from raylrl.tasks.quoting import DATA_NOTICE, Material, coded_end, quoted
from raylrl.tasks.verdicts import free_text, read_json, thinking

NUMBER = r"[-+]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
MAX_LEVELS = 101
MAX_LEVELS_LISTED = 6


@dataclass(frozen=True)
class Rubric:
    """`Rubric("Is the reply polite?", {"polite": (0, 3)})`. `text` says what to judge; the verdict's form is added."""

    text: str
    scores: Mapping[str, tuple[float, float]]
    """Each score's name, with its lowest and highest value."""
    _: KW_ONLY
    step: float = 1
    """Between the values that the judge is offered. Any other value within the range stands too."""
    form: Literal["json", "tags"] = "json"
    role: Literal["system", "user"] = "system"
    """Of the message that holds the rubric. With "user", the prompt is one message."""

    def __post_init__(self) -> None:
        if not self.scores or self.form not in ("json", "tags") or self.role not in ("system", "user"):
            raise ValueError('a rubric needs a score, a form of "json" or "tags", and a role of "system" or "user"')
        for name, (low, high) in self.scores.items():
            if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in ("reasoning", "think"):
                raise ValueError(f'"{name}" cannot name a score. Use letters, digits and "_", and not "reasoning"')
            steps = (high - low) / self.step if self.step > 0 else 0
            if not 0.5 < steps < MAX_LEVELS or not math.isclose(steps, round(steps)):
                raise ValueError(f"{name} must rise from {low} to {high} in 1 to 100 whole steps of {self.step}")

    def prompt(self, material: Material, reference: str | None = None) -> list[Message]:
        """What all calls share comes first, where a server's prefix cache finds it."""
        parts = [self.text.strip(), DATA_NOTICE, self._instruction()]
        if reference is not None:
            parts.append(f"Reference: {self._defused(str(reference))}")
        shared, data = "\n\n".join(parts), self._defused(material)
        if self.role == "user":
            return [{"role": "user", "content": f"{shared}\n\n{data}"}]
        return [{"role": "system", "content": shared}, {"role": "user", "content": data}]

    def read(self, answer: str) -> dict[str, float]:
        """The scores that are present, are numbers and are in range. One that the reasoning quotes is none."""
        written = self._from_json(answer) if self.form == "json" else self._from_tags(answer)
        numbers = {name: float(it) for name, it in written.items() if re.fullmatch(NUMBER, it)}
        return {name: it for name, it in numbers.items() if self.scores[name][0] <= it <= self.scores[name][1]}

    def fault(self, answer: str) -> str | None:
        found = self.read(answer)
        missing = ((name, *ends) for name, ends in self.scores.items() if name not in found)
        return next((f"the verdict has no {name} between {low:g} and {high:g}" for name, low, high in missing), None)

    def pattern(self, max_tokens: int) -> str:
        choices = {name: f"({'|'.join(map(re.escape, self._levels(name)))})" for name in self.scores}
        ending = self._ending({name: max(self._levels(name), key=len) for name in self.scores})
        if self.form == "tags":
            return thinking(ending, max_tokens) + self._ending(choices).replace("\n", r"\n")
        reasons = free_text(r"[ !#-;=-\[\]-~]", f'{{"reasoning": ""{ending}}}', max_tokens)
        return rf'\{{"reasoning": "{reasons}"{self._ending(choices)}\}}'

    def schema(self) -> dict[str, Any] | None:
        if self.form != "json":
            return None
        properties: dict[str, Any] = {"reasoning": {"type": "string"}}
        for name in self.scores:
            levels = [read_json(level) for level in self._levels(name)]
            properties[name] = {"type": "integer" if isinstance(levels[0], int) else "number", "enum": levels}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    def _levels(self, name: str) -> list[str]:
        low, high = self.scores[name]
        values = [round(float(low + index * self.step), 6) for index in range(round((high - low) / self.step) + 1)]
        return [str(int(it) if all(map(float.is_integer, values)) else it) for it in values]

    def _ending(self, values: Mapping[str, str]) -> str:
        """What follows the reasoning."""
        if self.form == "tags":
            return "".join(f"\n<{name}>{value}</{name}>" for name, value in values.items())
        return "".join(f', "{name}": {value}' for name, value in values.items())

    def _instruction(self) -> str:
        offers = {name: self._offer(self._levels(name)) for name in self.scores}
        if self.form == "tags":
            return f"Answer with these elements and nothing else:\n<think>brief reasons</think>{self._ending(offers)}"
        return f'Answer with this JSON object and nothing else:\n{{"reasoning": "brief reasons"{self._ending(offers)}}}'

    def _offer(self, levels: list[str]) -> str:
        if len(levels) > MAX_LEVELS_LISTED:
            return f"a number from {levels[0]} to {levels[-1]} in steps of {self.step:g}"
        return f"one of {', '.join(levels)}"

    def _defused(self, material: Material) -> str:
        """A judge that repeats the material, word for word, has not given a verdict."""
        return re.sub(_key("|".join(self.scores)), coded_end, quoted(material))

    def _from_tags(self, answer: str) -> dict[str, str]:
        found = {name: re.findall(f"<{name}>([^<]*)</{name}>", without_reasoning(answer)) for name in self.scores}
        return {name: values[-1].strip() for name, values in found.items() if values}

    def _from_json(self, answer: str) -> dict[str, str]:
        verdict = read_json(answer)
        written = {
            name: str(verdict[name]).strip() for name in self.scores if isinstance(verdict, dict) and name in verdict
        }
        return {name: it for name, it in written.items() if _is_spelled_out(name, it, answer)}


def _key(names: str) -> str:
    return rf"(?:{names})[\"']?\s*+:"


def _is_spelled_out(name: str, value: str, answer: str) -> bool:
    """Whether the answer states this score and no other. JSON repair would guess one from "2 or 3"."""
    pattern = rf"(?<!\w){_key(name)}\s*+[\"']?\s*+({NUMBER}) *+[\"']?[ \t]*+(?=[,}}\r\n]|//|\Z)"
    numbers = re.findall(pattern, without_reasoning(answer)) or re.findall(pattern, answer)
    return bool(re.fullmatch(NUMBER, value)) and set(map(float, numbers)) == {float(value)}
