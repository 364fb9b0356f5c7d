"""A model's text and tokens. Prompts are tokenised here, once, and nowhere else."""

import copy
import json
import re
import unicodedata
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from raylrl.config.models import ModelSettings
from raylrl.errors import PromptTooLong, UsageError
from raylrl.messages import Message, split_prefill, tool_call, uses_tools, without_system
from raylrl.models.files import base_and_adapter, load_tokenizer
from raylrl.models.reasoning import CHANNEL_TOKENS, with_think_tags, written_answer
from raylrl.models.tool_calls import CallReader, Parsed, shows_tools, spelled_out, written
from raylrl.records import digest

# Unicode non-characters, which are reserved for a program's own use.
QUOTED = re.compile("\ufdd0(\\d+)\ufdd1")
EARLIER_REPLY = "\ufdd2"
CHARACTERS_AT_ONCE = 200_000
# Some tokenizers put a space before a text, which may be a token that no byte of the text accounts for. They also do
# so after each special token, but that one's own spelling has bytes to spare.
ADDED_SPACES = 1
DEFAULT_SYSTEM = "{%- if messages[0]['role'] != 'system' %}{%- set messages = [FIRST] + messages %}{%- endif %}"


class Chat:
    """The tokenizer, chat template, stop tokens and context length of one hosted model."""

    def __init__(self, name: str, model: ModelSettings, *, is_generic: bool = False) -> None:
        """`is_generic` is as for `load_tokenizer`, and only for tokens that no model will read."""
        self.name, self.tokenizer = name, load_tokenizer(model, is_generic=is_generic)
        folder, _ = base_and_adapter(model, weights=False)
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
        self.stop_ids: list[int] = list(dict.fromkeys(it for it in [self._end_of_turn(), *ends] if it is not None))
        limits = [model.max_model_len, config.get("max_position_embeddings") or config.get("n_positions")]
        self.max_length: int = min((limit for limit in limits if limit), default=4096)

        self._response_template = model.response_template or getattr(self.tokenizer, "response_template", None)
        self._model_type = str(config.get("model_type"))

        specials = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        # Such as </tool_response>. A prompt may mean them, and a tool's result never does.
        self._markup = {it: place for it, place in self.tokenizer.get_added_vocab().items() if it[0] in "<[" and it[1:]}
        self._channels = {self._markup[it] for it in CHANNEL_TOKENS if it in self._markup}
        self._quotable, self._quotable_in_results = _any_of(specials), _any_of([*specials, *self._markup])

    def _end_of_turn(self) -> int | None:
        """The special token with which the template ends a reply. A tuned base model's configs do not list it."""
        if self._raw:
            return None
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": EARLIER_REPLY}]
        try:
            _, has_reply, after = self._templated(exchange, cue=False).rpartition(EARLIER_REPLY)
        except ValueError:
            return None
        first = self.tokenizer.encode(after.lstrip(), add_special_tokens=False)[:1] if has_reply else []
        token = self.tokenizer.added_tokens_decoder.get(first[0]) if first else None
        return first[0] if token and token.special else None

    def tokenizer_with_default(self, system_prompt: str) -> Any:
        """A copy whose template, in any server, gives `system_prompt` to a conversation that has none."""
        tokenizer, asked = copy.copy(self.tokenizer), [{"role": "user", "content": "a"}]
        if system_prompt and not self._raw and isinstance(template := tokenizer.chat_template, str):
            first = json.dumps({"role": "system", "content": system_prompt}, ensure_ascii=False)
            tokenizer.chat_template = DEFAULT_SYSTEM.replace("FIRST", first) + template
            try:
                tokenizer.apply_chat_template(asked, tokenize=False, **self._template_kwargs)
            except TemplateError:  # It has no system role.
                return self.tokenizer
        return tokenizer

    @cached_property
    def vocabulary(self) -> str:
        """A digest. Models with the same one can read each other's tokens."""
        return digest(self.tokenizer.get_vocab())

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """The ids that ask for the next assistant turn, and begin it if there is a prefill."""
        if self._raw:
            return self._encode_raw(self._render(messages))
        if any(it.get("is_templated") for it in messages):
            return self._encode_templated(messages)
        return self._encode_rendered(*self._rendered_prompt(messages))

    def prompt_length(self, messages: list[Message], *, exact_above: int) -> int:
        """In tokens. A prompt that surely has no more than `exact_above` is not tokenised, and gets an upper bound."""
        if self._raw or any(it.get("is_templated") for it in messages):
            return len(self.encode_prompt(messages))
        text, quotes = self._rendered_prompt(messages)
        # A token stands for a byte at least, of the text as it is or as a tokenizer normalises it.
        size = max(len(it.encode()) for it in (text, unicodedata.normalize("NFKC", text))) + ADDED_SPACES
        return size if size <= exact_above and not quotes else len(self._encode_rendered(text, quotes))

    def _rendered_prompt(self, messages: list[Message]) -> tuple[str, list[str]]:
        quotes: list[str] = []
        turns, prefill = split_prefill([self._quote(it, quotes) for it in messages])
        return self._render(turns) + prefill, quotes

    def _encode_templated(self, messages: list[Message]) -> list[int]:
        text = messages[0]["content"]
        if len(messages) > 1:
            raise ValueError("the prompt has been through a chat template already, so nothing can be added to it")
        if not text.startswith(tuple(self._markup)):
            raise ValueError(f"the prompt has been through another model's chat template: it begins {text[:30]!r}")
        bos = self.tokenizer.bos_token or ""  # People strip it, for a tokenizer to add.
        wants_bos = self._templated([{"role": "user", "content": "a"}], cue=True).startswith(bos)
        return self._encode_markup(bos * wants_bos + text.removeprefix(bos))

    def encode_conversation(self, messages: list[Message]) -> list[int]:
        """The ids of all of it, with no cue for a further turn."""
        quotes: list[str] = []
        return self._encode_rendered(self._render([self._quote(it, quotes) for it in messages], cue=False), quotes)

    def encode_reply(self, text: str, *, finished: bool = True) -> list[int]:
        """The ids of a reply that was written rather than sampled."""
        return self._encode_text(text) + (self.stop_ids[:1] if finished else [])

    def encode_last(self, conversation: list[Message]) -> list[int]:
        """The ids of a last message that was written rather than sampled, as the template writes that turn."""
        if "tool_calls" not in conversation[-1] and (self._raw or conversation[-2]["role"] == "prefill"):
            return self.encode_reply(conversation[-1]["content"])
        quotes: list[str] = []
        write = written if "tool_calls" in conversation[-1] else written_answer
        text, end = write([self._quote(it, quotes) for it in conversation], self._render, self._ends)
        return self._encode_rendered(text, quotes) + (self._encode_markup(end) or self.stop_ids[:1])

    def read_calls(self, ids: list[int], tools: list[dict[str, Any]], prefill: str = "") -> Parsed:
        count = len(ids) - (ids[-1] in self.stop_ids)
        text, end = (self.decode(it, markup=True) for it in (ids[:count], ids[count:]))
        parsed = self.call_reader.read(prefill + text, end, tools)
        return replace(parsed, content=self._quotable.sub("", parsed.content))

    @cached_property
    def call_reader(self) -> CallReader:
        return CallReader.fitting(self.name, self._render, self._ends, self._response_template, self._model_type)

    def encode_next_turn(self, history: list[Message], reply_ids: list[int], messages: list[Message]) -> list[int]:
        """The ids that follow a sampled reply to `history`: the end of its turn, `messages`, and the next cue.

        Only what the template writes after the reply is taken, so one that rewrites history changes no earlier token.
        """
        if self._raw:
            turns = spelled_out(messages) if uses_tools(history) else messages
            return self._encode_text("".join(f"\n\n{message['content']}" for message in turns))
        quotes: list[str] = []
        before, after = ([self._quote(it, quotes) for it in part] for part in (history, messages))
        (before, _), (after, prefill) = split_prefill(before), split_prefill(after)

        def ids_after(**said: Any) -> list[int]:
            rendered = self._render([*before, {"role": "assistant", "content": ""} | said, *after]) + prefill
            return (
                self._encode_rendered(rendered.rpartition(EARLIER_REPLY)[2], quotes)
                if EARLIER_REPLY in rendered
                else []
            )

        if uses_tools(before) and (results := list(takewhile(lambda it: it["role"] == "tool", after))):
            # Templates want each result's call, and may end a turn of calls in a way of their own.
            calls = [tool_call(it.get("name", "f"), {"a": EARLIER_REPLY}, it.get("tool_call_id", "")) for it in results]
            ids = ids_after(tool_calls=calls)
            if ends := [place for place, it in enumerate(ids) if it in self.stop_ids]:
                return ids[ends[0] + (reply_ids[-1] in self.stop_ids) :]
        ids = ids_after(content=EARLIER_REPLY)
        if not ids:
            raise ValueError(f"the chat template of {self.name} leaves out the assistant's earlier turns")
        turn_is_closed = reply_ids[-1] in self.stop_ids and ids[:1] == reply_ids[-1:]
        return ids[1:] if turn_is_closed else ids

    def decode(self, ids: list[int], *, markup: bool = False) -> str:
        if max(ids, default=0) >= self._known:  # Embeddings often have spare rows, which a model can sample.
            ids = [it for it in ids if it < self._known]
        if not markup and self._channels and not self._channels.isdisjoint(ids):
            return self._quotable.sub("", with_think_tags(self.decode(ids, markup=True)))
        return str(self.tokenizer.decode(ids, skip_special_tokens=not markup))

    def check_fits(self, prompt_tokens: int, max_tokens: int, alias: str | None = None) -> None:
        if prompt_tokens + max_tokens > self.max_length:
            raise PromptTooLong(
                f"the prompt is too long: {prompt_tokens} tokens after templating, and {max_tokens} for the reply "
                f"(models.{alias or self.name}.sampling.max_tokens), exceed the context of {self.max_length} "
                f"(models.{self.name}.max_model_len)"
            )

    @property
    def _ends(self) -> list[str]:
        return [self.decode([it], markup=True) for it in self.stop_ids if it < self._known]

    @cached_property
    def _shows_tools(self) -> bool:
        return not self._raw and shows_tools(self._templated)

    def _render(self, messages: list[Message], cue: bool = True) -> str:
        options = messages[0].get("chat_template_kwargs")
        if uses_tools(messages) and not self._shows_tools:
            messages = spelled_out(messages)
        return "\n\n".join(it["content"] for it in messages) if self._raw else self._templated(messages, cue, options)

    def _templated(self, messages: list[Message], cue: bool, own: dict[str, Any] | None = None) -> str:
        offer = messages[: messages[0]["role"] == "tools"]
        messages = messages[len(offer) :]
        options = self._template_kwargs | (own or {}) | ({"tools": offer[0]["tools"]} if offer else {})
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=cue, **options)
        except TemplateError as error:
            if messages[0]["role"] == "system" and "system" in str(error).lower():  # Gemma 2 has no such role.
                return self._templated([*offer, *without_system(messages)], cue, own)
            raise ValueError(f"the chat template of {self.name} refuses the messages: {error}") from None
        return str(text)

    def _quote(self, message: Message, quotes: list[str]) -> Message:
        """Hides special tokens' spellings from the tokenizer, so that no message can end its turn or forge one."""
        quotable = self._quotable_in_results if message["role"] == "tool" else self._quotable

        def hide(match: re.Match[str]) -> str:
            quotes.append(match[0])
            return f"\ufdd0{len(quotes) - 1}\ufdd1"

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {hidden(key): hidden(it) for key, it in value.items()}
            if isinstance(value, list):
                return list(map(hidden, value))
            return quotable.sub(hide, value) if isinstance(value, str) else value

        return {key: it if key == "role" else hidden(it) for key, it in message.items()}

    def _encode_rendered(self, text: str, quotes: list[str]) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(QUOTED.split(text)):
            is_quote = index % 2
            ids += self._encode_quote(quotes[int(piece)]) if is_quote else self._encode_markup(piece)
        return ids

    def _encode_quote(self, text: str) -> list[int]:
        ids = self._encode_text(text)  # Only a special token is split by that.
        return self._encode_text(text[0]) + self._encode_text(text[1:]) if self._markup.get(text) in ids else ids

    def _encode_text(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def _encode_markup(self, text: str) -> list[int]:
        # Tokenising takes 250 times a text's size in memory, so one that is far too long is refused by its beginning.
        size = max(CHARACTERS_AT_ONCE, 8 * self.max_length)
        while size < len(text):
            if len(self.tokenizer.encode(text[:size], add_special_tokens=False)) > 2 * self.max_length:
                raise PromptTooLong(
                    f"the prompt is too long: its {len(text):,} characters are far beyond the context of "
                    f"{self.max_length} tokens (models.{self.name}.max_model_len)"
                )
            size *= 4
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def _encode_raw(self, text: str) -> list[int]:
        ids, bos = self._encode_markup(text), [self.tokenizer.bos_token_id]
        wants_bos = self.tokenizer.encode("a")[:1] == bos
        return bos + ids if wants_bos and ids[:1] != bos else ids


def _any_of(spellings: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, [*sorted(spellings, key=len, reverse=True), "\ufdd0", EARLIER_REPLY])))


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text("utf-8"))) if path.exists() else {}


def _read_template(name: str, template: str) -> str:
    if "{{" in template:
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read models.{name}.chat_template={template}: {error.strerror}.") from None
