"""A model's text and tokens. Prompts are tokenised here, once, and nowhere else."""

import copy
import json
import re
import unicodedata
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from os.path import commonprefix
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from raylrl.config.models import ModelSettings
from raylrl.conversation.types import Message, tool_call
from raylrl.errors import PromptTooLong, UsageError
from raylrl.messages import split_prefill, uses_tools
from raylrl.models.context import usable_context
from raylrl.models.files import base_and_adapter, load_tokenizer
from raylrl.models.reasoning import OPENS_THINKING, REASONING_TOKENS, THINK_TAGS, with_think_tags
from raylrl.models.template import MARK, PROBE_OFFER, ChatTemplate, spelled_out, with_calls
from raylrl.models.tokens import Encoder, Quotes, any_of
from raylrl.models.tool_calls import CallReader, Parsed
from raylrl.models.written import without_end, written_turn
from raylrl.records import digest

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

        self.template = ChatTemplate(name, self.tokenizer, model.chat_template_kwargs, is_raw=self._raw)

        config, generation = _read_json(folder / "config.json"), _read_json(folder / "generation_config.json")
        config |= config.get("text_config") or {}
        listed = (generation or config).get("eos_token_id")
        ends = [self._end_of_turn(), self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self.stop_ids: list[int] = list(dict.fromkeys(end for end in ends if end is not None))
        self.max_length = usable_context(config, model)
        self._encoder = Encoder(name, self.tokenizer, self.max_length)

        self._response_template = model.response_template or getattr(self.tokenizer, "response_template", None)
        self._model_type = str(config.get("model_type"))

        self._specials = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        added = self.tokenizer.get_added_vocab()
        # Such as </tool_response>. A prompt may mean them, and a tool's result never does.
        self._markup = [spelling for spelling in added if spelling[0] in "<[" and spelling[1:]]
        # Tags that are not special need no care, as decoding keeps them.
        marks = set(REASONING_TOKENS) - (set(THINK_TAGS) - set(self._specials))
        self._reasoning_ids = {added[spelling] for spelling in marks if spelling in added}
        self._quotable, self._quotable_in_results = any_of(self._specials), any_of([*self._specials, *self._markup])
        self._left_out_of_text = any_of(set(self._specials) - set(THINK_TAGS))

    def _end_of_turn(self) -> int | None:
        """The special token with which the template ends a reply. A tuned base model's configs do not list it."""
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARK}]
        try:
            _, has_reply, after = self.template.render(exchange, cue=False).rpartition(MARK)
        except ValueError:
            return None
        closing = self.tokenizer.encode(after.strip(), add_special_tokens=False) if has_reply else []
        added = self.tokenizer.added_tokens_decoder
        is_special = [token in added and added[token].special for token in closing]
        if not closing or not is_special[0]:
            return None
        # Where one token closes the text and the very next one the turn, only that one ends a whole reply.
        return int(closing[-1] if all(is_special) and self._closes_every_reply(after.strip()) else closing[0])

    def _closes_every_reply(self, closing: str) -> bool:
        """Some templates add a further token after the conversation's last reply alone."""
        turns = [("user", "a"), ("assistant", MARK), ("user", "a")]
        text = self.template.render([{"role": role, "content": content} for role, content in turns])
        return text.rpartition(MARK)[2].lstrip().startswith(closing)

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
        return self._encode(*self._prompt_text(messages))

    def prompt_length(self, messages: list[Message], *, exact_above: int) -> int:
        """In tokens. A prompt that surely has no more than `exact_above` is not tokenised, and gets an upper bound."""
        text, quotes = self._prompt_text(messages)
        # A token stands for a byte at least, of the text as it is or as a tokenizer normalises it.
        size = max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode())) + ADDED_SPACES
        is_bound = size <= exact_above and not quotes and not self._raw
        return size if is_bound else len(self._encode(text, quotes))

    def _prompt_text(self, messages: list[Message]) -> tuple[str, Quotes]:
        quotes = Quotes()
        if self._raw:
            return self.template.render(messages), quotes
        if _is_templated(messages):
            return self._templated_text(messages), quotes
        turns, prefill = split_prefill(self._quoted(messages, quotes))
        return self.template.render(turns) + prefill, quotes

    def _templated_text(self, messages: list[Message]) -> str:
        text = str(messages[0]["content"])
        if len(messages) > 1:
            raise ValueError("the prompt has been through a chat template already, so nothing can be added to it")
        if not text.startswith(tuple(self._markup)):
            raise ValueError(f"the prompt has been through another model's chat template: it begins {text[:30]!r}")
        bos = self.tokenizer.bos_token or ""  # People strip it, for a tokenizer to add.
        wants_bos = self.template.render([{"role": "user", "content": "a"}]).startswith(bos)
        return (bos if wants_bos else "") + text.removeprefix(bos)

    def encode_conversation(self, messages: list[Message]) -> list[int]:
        """The ids of all of it, with no cue for a further turn."""
        quotes = Quotes()
        return self._encoder.rendered(self.template.render(self._quoted(messages, quotes), cue=False), quotes)

    def encode_reply(self, text: str, *, finished: bool = True) -> list[int]:
        """The ids of a reply's text alone, to count or to probe with. `encode_demonstration` gives those to teach."""
        return self._encoder.text(text) + (self.stop_ids[:1] if finished else [])

    def encode_demonstration(self, conversation: list[Message]) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and those of the last message up to the stop token that ends it.

        The two are tokenised as one text. A token that spans the cue's end and the answer's start is the answer's.
        """
        *history, last = conversation
        if self._raw or _is_templated(history) or history[-1]["role"] == "prefill":
            prompt, quotes = self._prompt_text(history)
            text, end = self._continuation(prompt, last, quotes, is_markup=self._raw or _is_templated(history))
        else:
            quotes = Quotes()
            prompt, text, end = written_turn(self.template, self._as_written(conversation, quotes), self._ends)
        # No token spans a special one, so all before the prompt's last special token is tokenised only once.
        cut = 0 if self._raw else self._encoder.last_boundary(prompt)
        shared, cue = self._encode(prompt[:cut], quotes) if cut else [], prompt[cut:]
        rest = self._encode(cue + text + end, quotes)
        ids = shared + rest + ([] if end else self._end_after(history, last))
        prompt_length = len(shared) + len(commonprefix([self._encode(cue, quotes), rest]))
        if not prompt_length:
            raise ValueError("the prompt and the answer begin as one token, so the answer has nothing to follow")
        return ids[:prompt_length], ids[prompt_length:]

    def _continuation(self, prompt: str, answer: Message, quotes: Quotes, *, is_markup: bool) -> tuple[str, str]:
        """The text and any stop token of an answer that goes on from a prompt which the user has written out."""
        if "tool_calls" in answer and not self._raw:
            raise ValueError("an answer with tool calls needs a prompt of messages that ends before the assistant's")
        text, end = without_end(with_calls(answer), self._ends)
        if reasoning := answer.get("reasoning_content"):
            opening = "" if OPENS_THINKING.search(prompt) else "<think>\n"
            text = f"{opening}{reasoning}\n</think>\n\n{text}"
        return (text if is_markup else quotes.hidden_in({"content": text}, self._framing)["content"]), end

    def _as_written(self, conversation: list[Message], quotes: Quotes) -> list[Message]:
        """The assistant's turns in a demonstration may use special tokens, but none that would end or forge a turn."""
        messages = []
        for message in conversation:
            if message["role"] == "assistant":
                text, _ = without_end(message["content"], self._ends)  # The template ends the turn itself.
                messages.append(quotes.hidden_in(message | {"content": text}, self._framing))
            else:
                messages += self._quoted([message], quotes)
        return messages

    @cached_property
    def _framing(self) -> re.Pattern[str]:
        """A pattern for the special tokens that begin, end or pad a turn."""
        roles = ("system", "user", "assistant", "user")
        frame = self.template.render([{"role": role, "content": "a"} for role in roles])
        named = [getattr(self.tokenizer, f"{kind}_token") for kind in ("bos", "eos", "pad", "unk")]
        framing = {spelling for spelling in self._specials if spelling in frame or spelling in named}
        return any_of((framing | set(self._ends)) - set(THINK_TAGS))

    def _end_after(self, history: list[Message], last: Message) -> list[int]:
        """For a template that closes no turn, such as GLM's: the model stops at the token that opens the next."""
        if self._raw or _is_templated(history):
            return self.stop_ids[:1]
        following = {"role": "tool" if "tool_calls" in last else "user", "content": "a"}
        try:
            ids = self._ids_after_reply(PROBE_OFFER, [following])
        except ValueError:
            return self.stop_ids[:1]
        return ids[:1] if ids[0] in self.stop_ids else self.stop_ids[:1]

    def read_calls(self, ids: list[int], tools: list[dict[str, Any]], prefill: str = "") -> Parsed:
        count = len(ids) - (ids[-1] in self.stop_ids)
        text, end = self.decode(ids[:count], markup=True), self.decode(ids[count:], markup=True)
        parsed = self.call_reader.read(prefill + text, end, tools)
        return replace(parsed, content=self._quotable.sub("", parsed.content))

    @cached_property
    def call_reader(self) -> CallReader:
        return CallReader.fitting(self.template, self._ends, self._response_template, self._model_type)

    def encode_next_turn(self, history: list[Message], reply_ids: list[int], messages: list[Message]) -> list[int]:
        """The ids that follow a sampled reply to `history`: the end of its turn, `messages`, and the next cue."""
        if self._raw:
            turns = spelled_out(messages) if uses_tools(history) else messages
            return self._encoder.continuation("".join(f"\n\n{message['content']}" for message in turns))
        ids = self._ids_after_reply(history, messages)
        if (end := reply_ids[-1]) not in self.stop_ids:
            return ids
        if end in ids[:2]:  # A template may close the text with one token, and the turn with the next.
            return ids[ids.index(end) + 1 :]
        follows_calls = uses_tools(history) and messages[0]["role"] == "tool"
        return ids[1:] if follows_calls and ids[0] in self.stop_ids else ids

    def _ids_after_reply(self, history: list[Message], messages: list[Message]) -> list[int]:
        """Only what the template writes after the reply is taken, so one that rewrites history changes no token."""
        quotes = Quotes()
        before, _ = split_prefill(self._quoted(history, quotes))
        after, prefill = split_prefill(self._quoted(messages, quotes))

        def ids_after(**said: Any) -> list[int]:
            rendered = self.template.render([*before, {"role": "assistant", "content": ""} | said, *after]) + prefill
            _, has_reply, rest = rendered.rpartition(MARK)
            return self._encoder.rendered(rest, quotes, is_continuation=True) if has_reply else []

        results = list(takewhile(lambda message: message["role"] == "tool", after))
        if uses_tools(before) and results:
            # Templates want each result's call, and may end a turn of calls in a way of their own.
            calls = [
                tool_call(result.get("name", "f"), {"a": MARK}, result.get("tool_call_id", "")) for result in results
            ]
            ids = ids_after(tool_calls=calls)
            for place, token in enumerate(ids):
                if token in self.stop_ids:
                    return ids[place:]
        if not (ids := ids_after(content=MARK)):
            raise ValueError(f"the chat template of {self.name} leaves out the assistant's earlier turns")
        return ids

    def decode(self, ids: list[int], *, markup: bool = False) -> str:
        if max(ids, default=0) >= self._known:  # Embeddings often have spare rows, which a model can sample.
            ids = [token for token in ids if token < self._known]
        if not markup and self._reasoning_ids and not self._reasoning_ids.isdisjoint(ids):
            return self._left_out_of_text.sub("", with_think_tags(self.decode(ids, markup=True)))
        return str(self.tokenizer.decode(ids, skip_special_tokens=not markup))

    def check_fits(self, prompt_tokens: int, max_tokens: int, alias: str | None = None) -> None:
        if prompt_tokens + max_tokens > self.max_length:
            raise PromptTooLong(
                f"the prompt is too long: {prompt_tokens} tokens after templating, and {max_tokens} for the reply "
                f"(models.{alias or self.name}.sampling.max_tokens), exceed the context of {self.max_length} "
                f"(models.{self.name}.max_model_len)"
            )

    @cached_property
    def _ends(self) -> list[str]:
        """The stop tokens, as a template spells them."""
        added = self.tokenizer.added_tokens_decoder
        known = [token for token in self.stop_ids if token < self._known]
        return [added[token].content if token in added else self.decode([token], markup=True) for token in known]

    def _quoted(self, messages: list[Message], quotes: Quotes) -> list[Message]:
        """Hides special tokens' spellings from the tokenizer, so that no message can end its turn or forge one."""
        return [
            quotes.hidden_in(message, self._quotable_in_results if message["role"] == "tool" else self._quotable)
            for message in messages
        ]

    def _encode(self, text: str, quotes: Quotes) -> list[int]:
        return self._encoder.raw(text) if self._raw else self._encoder.rendered(text, quotes)


def _is_templated(messages: list[Message]) -> bool:
    return any(message.get("is_templated") for message in messages)


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text("utf-8"))) if path.exists() else {}


def _read_template(name: str, template: str) -> str:
    if "{{" in template:
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read models.{name}.chat_template={template}: {error.strerror}.") from None
