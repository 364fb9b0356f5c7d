"""What a server's answer says of itself: how a completion ended, or why a request was refused."""

import json
import re
from collections.abc import Iterator
from typing import Any

# Each provider's word for the three endings that we know. After any other, the answer was broken off.
ENDINGS = {
    "stop": re.compile(r"stop|stop_sequence|end_turn|eos|eos_token|complete", re.IGNORECASE),
    "length": re.compile(r"length|model_length|max_tokens|model_context_window_exceeded", re.IGNORECASE),
    "refused": re.compile(
        r"content_filter.*|refusal|safety|sensitive|recitation|prohibited_content|blocklist|guardrail_intervened",
        re.IGNORECASE,
    ),
}
# Other fields may quote the request, and a reply must not be able to end the run by what it says.
EXPLAINING_FIELDS = ("message", "msg", "error", "detail", "raw", "code", "error_code", "type", "reason")

TOO_LONG = re.compile(
    r"context[_ ](length|window|limit)|(available|configured) context size|exceed_context_size|exceeds the context\b"
    r"|maximum (model|prompt|input|sequence) length|model token limit|string_above_max_length"
    r"|\b(prompt|input|messages?)( is| are)? too (long|large)"
    r"|\b(prompt|input)[_ ](tokens?|length)\b[^.\n]{0,60}\bexceed|\b(prompt|input) exceeds"
    r"|tokens\)? (exceeds|is longer than) the maximum|too many input tokens|too many tokens:"
    r"|reduce the length of the messages|range of input length|`inputs` (tokens \+|must have less)",
    re.IGNORECASE,
)
# A rate limit may speak of quotas and billing too, so neither word is enough.
NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|credits?|balance|funds)|credit[_ ]balance|credits are depleted|out of credits"
    r"|all available credits|spend(ing)?[_ ](limit|cap)|billing[_ ]hard[_ ]limit|API usage limits"
    r"|budget[_ ](has been )?exceeded|blocked_api_access|arrearage|account is in good standing",
    re.IGNORECASE,
)
BAD_KEY = re.compile(
    r"(invalid|incorrect|wrong|expired|missing|valid)[_ ](x-)?api[_ -]?key"
    r"|api[_ -]?key[_ ](is |has )?(not[_ ]valid|invalid|expired|missing|not found)"
    r"|authentication_error|(missing|invalid) authorization header",
    re.IGNORECASE,
)
FILTERED = re.compile(
    r"content_filter|content_policy|invalid_prompt|moderation|flagged|data_inspection_failed|content exists risk",
    re.IGNORECASE,
)
RATE_LIMITED = re.compile(r"rate[_ ]limit|per min", re.IGNORECASE)


def ending_of(finish_reason: object) -> str | None:
    """Returns "stop", "length" or "refused". None means that the server broke the answer off."""
    for ending, spellings in ENDINGS.items():
        if spellings.fullmatch(str(finish_reason)):
            return ending
    return None


def flaw_in(body: str, *, is_verdict: bool) -> str | None:
    """Why an answer with status 200 cannot be used, or None.

    A verdict that was broken off may still parse, with a 1 where the judge was writing 10. So a server that has no
    `finish_reason` at all can answer a prompt, but cannot judge.
    """
    answer = _parsed(body)
    choices = answer.get("choices") if isinstance(answer, dict) else None
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, dict) for choice in choices):
        return f"the server's answer is not a chat completion: {body}"
    for choice in choices:
        finish_reason = choice.get("finish_reason", None if is_verdict else "stop")
        ending = ending_of(finish_reason)
        if choice.get("error"):
            return f"the server broke its answer off: {choice['error']}"
        if ending is None:
            return f"the server does not say that its answer ended normally: finish_reason is {finish_reason!r}"
        if ending != "refused" and not isinstance(choice.get("message"), dict):
            return "the server's answer has no message"
    return None


def cause_of(status: int, body: str) -> str:
    """Why a request failed: "no_credit", "bad_key", "no_model", or else the kind of a `ModelFailure`."""
    explanation = "\n".join(_explanations(_parsed(body)))
    is_filtered = FILTERED.search(explanation)
    if status == 402 or NO_CREDIT.search(explanation):
        return "no_credit"
    if status == 401 or (status == 403 and not is_filtered):
        return "bad_key"
    if status == 404:
        return "no_model"
    if status == 429:
        return "rate_limit"
    # Some servers and gateways report an overflow as a fault of their own.
    if status == 413 or (TOO_LONG.search(explanation) and not RATE_LIMITED.search(explanation)):
        return "too_long"
    if status >= 500:
        return "server"
    if BAD_KEY.search(explanation):
        return "bad_key"
    return "refused" if is_filtered else "bad_request"


def _parsed(body: str) -> Any:
    try:
        return json.loads(body)
    except ValueError:
        return body


def _explanations(value: Any) -> Iterator[str]:
    """The texts in which the server explains an error, however deeply it nests them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _explanations(item)
    elif isinstance(value, dict):
        for field, item in value.items():
            if field in EXPLAINING_FIELDS or not isinstance(item, str):
                yield from _explanations(item)
