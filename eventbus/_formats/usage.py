"""The usage objects of OpenAI's and Anthropic's formats, as mappings or as objects with attributes."""

from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Any

from eventbus import TokenUsage
from eventbus._formats.values import sum_known, usage_or_none

_MAX_COUNT = 10**15
_MEDIA = ("audio", "image", "video")


def field_at(data: Any, *path: str) -> Any:
    """A nested key or attribute, or None."""
    for name in path:
        if data is None:
            break
        data = data.get(name) if isinstance(data, (dict, Mapping)) else getattr(data, name, None)
    return data


def _first(data: object, *names: str) -> Any:
    for name in names:
        if (value := field_at(data, name)) is not None:
            return value
    return None


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _MAX_COUNT


def _count(value: Any) -> int | None:
    return int(value) if _is_amount(value) and value == int(value) else None


def _counts(whole: object, parts: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
    """A malformed part makes the whole unknown too, as a price without that part would be wrong."""
    counts = {name: _count(part) for name, part in parts.items() if part is not None}
    return (None, {}) if None in counts.values() else (_count(whole), counts)


def _usage(whole_input: int | None, output: int | None, parts: dict[str, Any]) -> TokenUsage | None:
    named = [parts.pop(name, None) for name in ("cached", "written", "reasoning")]
    return usage_or_none(whole_input, output, *named, details=parts)


def openai_usage(usage: object) -> TokenUsage | None:
    """From the `usage` of Chat Completions, Responses or another of OpenAI's APIs, or of a compatible server.

    A count that is malformed is unknown.
    """
    if usage is None:
        return None
    if _is_amount(seconds := field_at(usage, "seconds")):
        return usage_or_none(0, 0, details={"audio_seconds": seconds, "input_audio_seconds": seconds})
    whole_input, inputs = _counts(_first(usage, "prompt_tokens", "input_tokens"), _input_parts(usage))
    output, outputs = _counts(_first(usage, "completion_tokens", "output_tokens"), _output_parts(usage))
    total = _count(field_at(usage, "total_tokens"))
    if _is_amount(seconds := field_at(usage, "prompt_audio_seconds")) and seconds:
        # Mistral bills audio by the second, and counts its tokens only in the total.
        inputs |= {"audio_seconds": seconds, "input_audio_seconds": seconds, "input_audio_tokens": None}
    elif total and whole_input is not None and output is not None and (surplus := total - whole_input - output) > 0:
        # Some providers count thinking, or the cache, only in the total.
        if surplus == inputs.get("cached", 0) + inputs.get("written", 0) != outputs.get("reasoning"):
            whole_input += surplus
        else:
            output += surplus
            outputs["reasoning"] = outputs.get("reasoning") or surplus
    if not total and output is not None and outputs.get("reasoning", 0) > output:
        output = None
    return _usage(whole_input, output, inputs | outputs)


def _input_parts(usage: object) -> dict[str, Any]:
    details = _first(usage, "prompt_tokens_details", "input_tokens_details", "input_token_details")
    cached = field_at(details, "cached_tokens")
    if cached is None:
        cached = _first(usage, "prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")
    return {
        "cached": cached,
        "written": field_at(details, "cache_write_tokens"),
        "cache_write_12h_tokens": field_at(details, "cache_write_tokens_details", "ttl_12h_tokens"),
        **{f"input_{medium}_tokens": field_at(details, f"{medium}_tokens") for medium in _MEDIA},
    }


def _output_parts(usage: object) -> dict[str, Any]:
    details = _first(usage, "completion_tokens_details", "output_tokens_details", "output_token_details")
    return {
        "reasoning": field_at(usage if details is None else details, "reasoning_tokens"),
        "web_searches": field_at(_first(usage, "server_tool_use_details", "server_tool_use"), "web_search_requests"),
        **{f"output_{medium}_tokens": field_at(details, f"{medium}_tokens") for medium in _MEDIA},
    }


def anthropic_usage(usage: object) -> TokenUsage | None:
    """From the `usage` of Anthropic's Messages, or from one of its `iterations`, which this does not add in."""
    fresh, inputs = _counts(
        field_at(usage, "input_tokens"),
        {
            "cached": field_at(usage, "cache_read_input_tokens"),
            "written": field_at(usage, "cache_creation_input_tokens"),
            "cache_write_1h_tokens": field_at(usage, "cache_creation", "ephemeral_1h_input_tokens"),
        },
    )
    output, outputs = _counts(
        field_at(usage, "output_tokens"),
        {
            "reasoning": field_at(usage, "output_tokens_details", "thinking_tokens"),
            "web_searches": field_at(usage, "server_tool_use", "web_search_requests"),
        },
    )
    whole_input = None if fresh is None else sum_known(fresh, inputs.get("cached"), inputs.get("written"))
    return _usage(whole_input, output, inputs | outputs)


def in_a_region(usage: TokenUsage) -> TokenUsage:
    """Mark a request that was kept in one region. No list has a rate for that, so totals show the doubt."""
    return usage if "regional_requests" in usage.details else usage + TokenUsage(details={"regional_requests": 1})


def reported_cost(usage: object) -> Decimal | None:
    """The US dollars that a usage object says were charged, as OpenRouter's and xAI's do."""
    if _is_amount(ticks := field_at(usage, "cost_in_usd_ticks")):
        return Decimal(f"{int(ticks)}e-10")
    cost = field_at(usage, "cost")
    amounts = [field_at(cost, "total_cost") if isinstance(cost, Mapping) else cost]
    if field_at(usage, "is_byok") is True:  # `cost` is only the router's fee, and the user's own key pays the rest
        amounts.append(field_at(usage, "cost_details", "upstream_inference_cost"))
    if not all(map(_is_amount, amounts)):
        return None
    first, *others = (Decimal(str(amount)) for amount in amounts)
    total = Context().add(first, *others) if others else first
    return total if total < _MAX_COUNT else None


def cost_in_headers(headers: Mapping[str, str]) -> Decimal | None:
    """What LiteLLM's proxy says that it charged. It says 0 for a model that it has no price for."""
    try:
        cost = Decimal(headers.get("x-litellm-response-cost") or 0)
        return cost if 0 < cost < _MAX_COUNT else None
    except ArithmeticError:
        return None
