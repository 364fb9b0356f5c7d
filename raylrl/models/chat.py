"""A model's text and tokens. Prompts are tokenised here, once, and nowhere else."""

import json
import re
from pathlib import Path
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.data.messages import split_prefill
from raylrl.errors import PromptTooLong, UsageError, first_line
from raylrl.imports import quick_imports
from raylrl.models.files import base_and_adapter
from raylrl.records import Message

# Unicode non-characters, which are reserved for a program's own use.
QUOTED = re.compile("\ufdd0(\\d+)\ufdd1")
EARLIER_REPLY = "\ufdd2"


class Chat:
    """The tokenizer, chat template, stop tokens and context length of one hosted model."""

    def __init__(self, name: str, model: ModelSettings) -> None:
        with quick_imports():
            from transformers import AutoTokenizer

        self.name = name
        folder, _ = base_and_adapter(model, weights=False)
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise UsageError(f"Cannot load the tokenizer of {model.path}: {first_line(error)}") from None
        self._known, self._template_kwargs = len(self.tokenizer), model.chat_template_kwargs
        self._raw = model.chat_template == "none"
        if model.chat_template and not self._raw:
            self.tokenizer.chat_template = _read_template(name, model.chat_template)
        elif not self._raw and not self.tokenizer.chat_template:
            raise UsageError(
                f"{model.path} has no chat template. Set models.{name}.chat_template to a Jinja file, "
                "or to none to send raw text."
            )

        config, generation = _read_json(folder / "config.json"), _read_json(folder / "generation_config.json")
        config |= config.get("text_config") or {}
        ends = (generation or config).get("eos_token_id")
        ends = [self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.stop_ids: list[int] = list(dict.fromkeys(end for end in ends if end is not None))
        limits = [model.max_model_len, config.get("max_position_embeddings") or config.get("n_positions")]
        self.max_length: int = min((limit for limit in limits if limit), default=4096)

        specials = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        quotable = [*sorted(specials, key=len, reverse=True), "\ufdd0", EARLIER_REPLY]
        self._quotable = re.compile("|".join(map(re.escape, quotable)))

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """The ids that ask for the next assistant turn, and begin it if there is a prefill."""
        if self._raw:
            return self._encode_raw("\n\n".join(message["content"] for message in messages))
        quotes: list[str] = []
        turns, prefill = split_prefill([self._quote(it, quotes) for it in messages])
        return self._encode_rendered(self._render(turns) + prefill, quotes)

    def encode_reply(self, text: str, *, finished: bool = True) -> list[int]:
        """The ids of a reply that was written rather than sampled."""
        return self._encode_text(text) + (self.stop_ids[:1] if finished else [])

    def encode_next_turn(self, history: list[Message], reply_ids: list[int], messages: list[Message]) -> list[int]:
        """The ids that follow a sampled reply to `history`: the end of its turn, `messages`, and the next cue.

        Only what the template writes after the reply is taken, so one that rewrites history changes no earlier token.
        """
        if self._raw:
            return self._encode_text("".join(f"\n\n{message['content']}" for message in messages))
        quotes: list[str] = []
        before, after = ([self._quote(it, quotes) for it in part] for part in (history, messages))
        (before, _), (after, prefill) = split_prefill(before), split_prefill(after)
        rendered = self._render([*before, {"role": "assistant", "content": EARLIER_REPLY}, *after]) + prefill
        ids = self._encode_rendered(rendered.rpartition(EARLIER_REPLY)[2], quotes)
        turn_is_closed = reply_ids[-1] in self.stop_ids and ids[:1] == reply_ids[-1:]
        return ids[1:] if turn_is_closed else ids

    def decode(self, ids: list[int]) -> str:
        if max(ids, default=0) >= self._known:  # Embeddings often have spare rows, which a model can sample.
            ids = [it for it in ids if it < self._known]
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def check_fits(self, prompt_tokens: int, max_tokens: int, alias: str | None = None) -> None:
        if prompt_tokens + max_tokens > self.max_length:
            raise PromptTooLong(
                f"the prompt is too long: {prompt_tokens} tokens after templating, and {max_tokens} for the reply "
                f"(models.{alias or self.name}.sampling.max_tokens), exceed the context of {self.max_length} "
                f"(models.{self.name}.max_model_len)"
            )

    def _render(self, messages: list[Message]) -> str:
        from jinja2 import TemplateError

        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._template_kwargs
            )
        except TemplateError as error:
            raise ValueError(f"the chat template of {self.name} refuses the messages: {error}") from None
        return str(text)

    def _quote(self, message: Message, quotes: list[str]) -> Message:
        """Hides special tokens' spellings from the tokenizer, so that no message can end its turn or forge one."""

        def hide(match: re.Match[str]) -> str:
            quotes.append(match[0])
            return f"\ufdd0{len(quotes) - 1}\ufdd1"

        return message | {"content": self._quotable.sub(hide, message["content"])}

    def _encode_rendered(self, text: str, quotes: list[str]) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(QUOTED.split(text)):
            is_quote = index % 2
            ids += self._encode_text(quotes[int(piece)]) if is_quote else self._encode_markup(piece)
        return ids

    def _encode_text(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def _encode_markup(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def _encode_raw(self, text: str) -> list[int]:
        ids, bos = self._encode_markup(text), [self.tokenizer.bos_token_id]
        wants_bos = self.tokenizer.encode("a")[:1] == bos
        return bos + ids if wants_bos and ids[:1] != bos else ids


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text("utf-8"))) if path.exists() else {}


def _read_template(name: str, template: str) -> str:
    if "{{" in template:
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read models.{name}.chat_template={template}: {error.strerror}.") from None
