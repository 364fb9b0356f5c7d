"""Reads from a remote model's response how a completion ended, or why a request failed.

Providers and gateways word these things in many ways, and the patterns here list the wordings that are known.
"""

import json
import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

# For each of our three finish reasons, the providers' spellings of it. Any other means that the answer was broken off.
SPELLINGS_BY_FINISH_REASON = {
    "stop": re.compile(r"stop|stop_sequence|end_turn|eos|eos_token|complete", re.IGNORECASE),
    "length": re.compile(r"length|model_length|max_tokens|model_context_window_exceeded", re.IGNORECASE),
    "refused": re.compile(
        r"content_filter.*|refusal|safety|sensitive|recitation|prohibited_content|blocklist|guardrail_intervened",
        re.IGNORECASE,
    ),
}
# The fields in which servers explain an error. Other fields may quote the request, which may hold the policy's
# reply. A reply must not be able to end the run by containing words such as "invalid API key".
EXPLAINING_FIELDS = ("message", "msg", "error", "errors", "detail", "raw", "code", "error_code", "type", "reason")

# The prompt does not fit the model's context.
TOO_LONG_WORDING = re.compile(
    r"context[_ ](length|window|limit)|(available|configured) context size|exceed_context_size|exceeds the context\b"
    r"|maximum (model|prompt|input|sequence) length|model token limit|string_above_max_length"
    r"|\b(prompt|input|messages?)( is| are)? too (long|large)"
    r"|\b(prompt|input)[_ ](tokens?|length)\b[^.\n]{0,60}\bexceed|\b(prompt|input) exceeds"
    r"|tokens\)? (exceeds|is longer than) the maximum|too many input tokens|too many tokens:"
    r"|reduce the length of the messages|range of input length|`inputs` (tokens \+|must have less)",
    re.IGNORECASE,
)
# The account has no credit left. A rate limit may speak of "quota" and "billing" too, so neither word is enough.
NO_CREDIT_WORDING = re.compile(
    r"insufficient[_ ](quota|credits?|balance|funds)|credit[_ ]balance|credits are depleted|out of credits"
    r"|all available credits|spend(ing)?[_ ](limit|cap)|billing[_ ]hard[_ ]limit|API usage limits"
    r"|budget[_ ](has been )?exceeded|blocked_api_access|arrearage|account is in good standing",
    re.IGNORECASE,
)
# The API key is missing or wrong.
BAD_KEY_WORDING = re.compile(
    r"(invalid|incorrect|wrong|expired|missing|valid)[_ ](x-)?api[_ -]?key"
    r"|api[_ -]?key[_ ](is |has )?(not[_ ]valid|invalid|expired|missing|not found)"
    r"|authentication_error|(missing|invalid) authorization header",
    re.IGNORECASE,
)
# A content filter refused the prompt.
CONTENT_FILTER_WORDING = re.compile(
    r"content_filter|content_policy|invalid_prompt|moderation|flagged|data_inspection_failed|content exists risk",
    re.IGNORECASE,
)
# A limit on tokens per minute, whose message may otherwise read like that for a prompt that is too long.
RATE_LIMIT_WORDING = re.compile(r"rate[_ ]limit|per min", re.IGNORECASE)


def normalize_finish_reason(finish_reason: object) -> str | None:
    """Returns "stop", "length" or "refused". None means that the server broke the answer off."""
    for ending, spellings in SPELLINGS_BY_FINISH_REASON.items():
        if spellings.fullmatch(str(finish_reason)):
            return ending
    return None


def why_response_is_unusable(body: str, *, is_verdict: bool) -> str | None:
    """Returns why the body of a response with status 200 cannot be used, or None if it can.

    `is_verdict` says that the answer is a judge's. A judge's answer that was broken off may still parse, with a 1 where
    the judge was writing 10. So a missing `finish_reason` is an error for a verdict, and counts as "stop" otherwise.
    """
    answer = _parse_if_json(body)
    choices = answer.get("choices") if isinstance(answer, dict) else None
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, dict) for choice in choices):
        return f"the server's answer is not a chat completion: {body}"
    for choice in choices:
        finish_reason = choice.get("finish_reason", None if is_verdict else "stop")
        ending = normalize_finish_reason(finish_reason)
        if choice.get("error"):
            return f"the server broke its answer off: {choice['error']}"
        if ending is None:
            return f"the server does not say that its answer ended normally: finish_reason is {finish_reason!r}"
        if ending != "refused" and not isinstance(choice.get("message"), dict):
            return "the server's answer has no message"
    return None


def classify_http_error(status: int, body: str) -> str:
    """Returns why a request failed, given the response's status and body.

    After "no_credit", "bad_key" or "no_model", no later request can succeed. The other causes concern only this
    request: "rate_limit", "too_long", "server", "refused" and "bad_request".
    """
    explanation = "\n".join(_explanations(_parse_if_json(body)))
    is_filtered = CONTENT_FILTER_WORDING.search(explanation)
    if status == HTTPStatus.PAYMENT_REQUIRED or NO_CREDIT_WORDING.search(explanation):
        return "no_credit"
    if status == HTTPStatus.UNAUTHORIZED or (status == HTTPStatus.FORBIDDEN and not is_filtered):
        return "bad_key"
    if status == HTTPStatus.NOT_FOUND:
        return "no_model"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "rate_limit"
    # This comes before the test for status 500, which some servers and gateways give to a prompt that is too long.
    says_too_long = TOO_LONG_WORDING.search(explanation) and not RATE_LIMIT_WORDING.search(explanation)
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE or says_too_long:
        return "too_long"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "server"
    if BAD_KEY_WORDING.search(explanation):
        return "bad_key"
    return "refused" if is_filtered else "bad_request"


def _parse_if_json(body: str) -> Any:
    """Returns the JSON value in `body`, or `body` itself if it is not JSON."""
    try:
        return json.loads(body)
    except ValueError:
        return body


def _explanations(value: Any, *, is_in_explaining_field: bool = True) -> Iterator[str]:
    """Yields the texts in which the server explains an error, however deeply its JSON nests them.

    A text counts if the nearest field around it is one of `EXPLAINING_FIELDS`, or if it is in no field at all.
    """
    if isinstance(value, str) and is_in_explaining_field:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _explanations(item, is_in_explaining_field=is_in_explaining_field)
    elif isinstance(value, dict):
        for field, item in value.items():
            yield from _explanations(item, is_in_explaining_field=field in EXPLAINING_FIELDS)
