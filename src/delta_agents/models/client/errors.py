"""Classification of failed requests: whether to retry, and whether they were billed."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from delta_agents.models.base import Fault, ModelError
from delta_agents.models.client.rate_headers import parse_rate_limits
from delta_agents.text import replace_surrogates, truncate_text

_TOO_LONG = re.compile(
    r"context[ _-]?(length|window|size|limit|overflow|is full)|maximum context|input token count"
    r"|(prompt|input|request|conversation|messages)[ _](length )?(is |are )?too[ _](long|large)"
    r"|reduce the length|max(imum)?[ _](prompt|model|input|sequence|seq)[ _](len|tokens)"
    r"|too many (input |total text )?(tokens|bytes)|(?<!output )token limit|range of input length"
    r"|(prompt|input)('s)? (length|tokens?|token count|size)\b.{0,60}\bexceed"
    r"|prompt exceeds|max_new_tokens` must be <=|`inputs` must have less than"
    r"|tokens_limit_reached|max_tokens must be at least 1, got -"
    "|\u4e0a\u4e0b\u6587\u957f\u5ea6|(prompt|\u8f93\u5165) ?\u8d85\u957f",
    re.IGNORECASE,
)
_LARGER_THAN_RATE_LIMIT = re.compile("request too large", re.IGNORECASE)
_OUT_OF_CREDIT = re.compile(
    r"insufficient[ _](user_)?(quota|balance|credits?|funds)|billing_(hard_limit|not_active|error)"
    r"|credit balance is too low|(spend(ing)?|api usage)[ _]limit|key limit exceeded|arrearage"
    r"|exceeded_current_quota|budget_exceeded|out of credits",
    re.IGNORECASE,
)
_INVALID_OUTPUT = re.compile(
    "tool_use_failed|output_parse_failed|tool call validation failed|error parsing tool call"
    "|failed to parse (tool call|input at pos)|malformed_(function_call|tool_use|model_output)",
    re.IGNORECASE,
)
_OVERLOADED = re.compile("overloaded|rate.limit|please wait", re.IGNORECASE)
_STATUS_BY_CODE = {
    400: "invalid_request|invalid_argument|invalid_prompt|bad_?request|content_(filter|policy)",
    401: "authentication|unauthenticated|unauthorized|invalid_api_key",
    403: "permission|forbidden",
    404: "not_?found",
    429: "rate_?limit|resource_exhausted|too_many_requests",
}
"""Patterns of an error's `code`, `status` or `type`, by the HTTP status that they stand for."""
# Matched by name, so that telling them apart imports no HTTP library.
_NEVER_CONNECTED = {"ClientConnectorError", "ConnectionTimeoutError", "ClientHttpProxyError"}
_NEVER_CONNECTED_HTTPX = {"ConnectError", "ConnectTimeout", "PoolTimeout"}
# Anything shorter is a placeholder, and blanking it would garble ordinary words.
_MIN_SECRET_LENGTH = 8
_QUICK_REFUSAL_SECONDS = 2


def build_status_error(
    status: int, body: Any, headers: Mapping[str, str], key_remedy: str
) -> ModelError:
    fault, detail = _classify_error(status, _extract_detail(body), key_remedy)
    if fault == "invalid":
        return ModelError(detail, fault=fault)
    # After a gateway timeout, it is unknown whether the model ran.
    billed = status == 408 or (status > 500 and status not in (503, 529))
    error = ModelError(
        f"HTTP {status}: {detail}",
        fault=fault,
        billed=billed,
        retry_after=_parse_retry_after(headers),
    )
    error.status, error.rate_limits = status, parse_rate_limits(headers)
    return error


def classify_bad_gateway(error: ModelError, elapsed_seconds: float) -> None:
    """Mark `error` as an unbilled refusal if it is an HTTP 502 that came too soon for a reply."""
    if error.status == 502 and elapsed_seconds <= _QUICK_REFUSAL_SECONDS:
        error.billed = False
        if error.fault == "transient":
            error.fault = "overloaded"


def build_reported_error(body: Any, key_remedy: str = "check api_key=") -> ModelError:
    """Build the error reported inside a successful response, which may have been billed."""
    fault, detail = _classify_error(_get_status(body), _extract_detail(body), key_remedy)
    prefix = "" if fault == "invalid" else "the reply ended in an error: "
    return ModelError(prefix + detail, fault=fault)


def raise_if_error(body: Any, key_remedy: str, *, is_first: bool) -> None:
    """Raise the error that a 200 response carries in place of a reply or an event.

    Args:
        body: The response's JSON, or one event of its stream.
        key_remedy: How to set the API key.
        is_first: Whether nothing came before `body`. A rejection is then not billed.
    """
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict) or not _is_error(body):
        return
    error = build_reported_error(body, key_remedy)
    is_rejection = error.fault in ("permanent", "quota", "context") or _get_status(body) == 429
    has_output = any(body.get(key) for key in ("choices", "output", "content", "usage"))
    error.billed = has_output or not (is_first and is_rejection)
    raise error


def _is_error(body: dict[str, Any]) -> bool:
    if body.get("error") or "error" in (body.get("type"), body.get("object")):
        return True
    has_reply = not body.keys().isdisjoint(("choices", "output", "content", "type"))
    return not has_reply and _get_status(body) is not None


def _classify_error(status: int | None, detail: str, key_remedy: str) -> tuple[Fault, str]:
    """The fault, and `detail` with its remedy. `status` is None if the host gave none."""
    if status == 401:
        # Hosts quote part of the key that they were sent.
        return "permanent", f"the API key is wrong or missing; {key_remedy}"
    if _INVALID_OUTPUT.search(detail):
        return "invalid", f"the host rejected the call. {detail}"
    if status == 402 or _OUT_OF_CREDIT.search(detail):
        return "quota", detail
    if status == 413 or _LARGER_THAN_RATE_LIMIT.search(detail):
        return "context", detail
    if status == 429 or (status is None and _OVERLOADED.search(detail)):
        return "overloaded", detail
    if _TOO_LONG.search(detail):
        return "context", detail
    if status in (503, 529):
        return "overloaded", detail
    if status is None or status in (408, 409) or status >= 500:
        return "transient", detail
    if "v1/responses" in detail and "chat/completions" in detail:
        remedy = "use the prefix 'openai:' instead of 'openai-chat:', or the class OpenAIResponses"
        return "permanent", f"this request needs the Responses API; {remedy}. {detail}"
    if status == 404:
        detail += " (check the model's name, the base URL, and that the host speaks this API)"
    return "permanent", detail


def _get_status(body: Any) -> int | None:
    """The HTTP status that an error in a 200 response stands for."""
    if not isinstance(body, dict):
        return None
    objects = [candidate for candidate in (body.get("error"), body) if isinstance(candidate, dict)]
    keys = ("code", "status", "status_code", "statusCode", "type")
    codes = [
        str(candidate[key]).lower() for candidate in objects for key in keys if key in candidate
    ]
    for code in codes:
        if re.fullmatch("[45][0-9][0-9]", code):
            return int(code)
    for code in codes:
        for status, pattern in _STATUS_BY_CODE.items():
            if re.search(pattern, code):
                return status
    return None


def build_stream_error() -> ModelError:
    return ModelError("the stream ended before the reply did")


def build_transport_error(error: BaseException) -> ModelError:
    chain = list(_iter_causes(error))
    for cause in chain:
        if isinstance(cause, ModelError):
            return cause
    kinds = [kind for cause in chain for kind in type(cause).__mro__]
    # The SDKs' aiohttp transport calls any lost connection a ConnectTimeout, even a late one.
    by_aiohttp = any(kind.__module__.startswith("aiohttp") for kind in kinds)
    unsent = _NEVER_CONNECTED if by_aiohttp else _NEVER_CONNECTED_HTTPX
    detail = f"{type(chain[-1]).__name__}: {chain[-1]}"
    if any(kind.__name__ in unsent for kind in kinds):
        return ModelError(
            f"could not connect ({detail})", fault="overloaded", billed=False, connected=False
        )
    return ModelError(f"no usable reply arrived ({detail})")


def sanitize_error(error: ModelError, source: str, secrets: Iterable[str]) -> ModelError:
    """The error as it may be stored and shown: one short line with no secret, and no cause."""
    text = redact_secrets(" ".join(replace_surrogates(str(error)).split()), secrets)
    printable = "".join(filter(str.isprintable, truncate_text(text, 600)))
    sanitized = ModelError(
        # The model reads the text of an invalid turn, and has no use for the host's address.
        printable if error.fault == "invalid" else f"{source}: {printable}",
    )
    vars(sanitized).update(vars(error))
    return sanitized


def redact_secrets(text: str, secrets: Iterable[str]) -> str:
    # A header's secret often follows a scheme, and a server may quote it without.
    for secret in " ".join(secrets).split():
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "[hidden]")
    return text


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _extract_detail(body: Any) -> str:
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    if isinstance(body, dict) and "message" in body:
        code = body.get("code") or body.get("type")
        detail = f"{body['message']} [{code}]" if code else str(body["message"])
        if generation := body.get("failed_generation"):  # Groq's message only refers to it.
            return f"{detail} failed_generation: {generation}"
        # OpenRouter's own message is generic, and the upstream host's is in the metadata.
        metadata = body.get("metadata")
        upstream = metadata.get("raw") if isinstance(metadata, dict) else None
        return f"{detail} {upstream}" if upstream else detail
    return str(body)


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    seconds = math.nan
    with suppress(KeyError, ValueError, OverflowError):
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif "," in (header_value := headers["retry-after"]):
            seconds = parsedate_to_datetime(header_value).timestamp() - time.time()
        else:
            seconds = float(header_value)
    return max(seconds, 0) if math.isfinite(seconds) else None
