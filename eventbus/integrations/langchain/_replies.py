"""A model's result as a completion: its text and reasoning, and as much of its bill as LangChain keeps."""

from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import attrs
from langchain_core.messages import BaseMessage
from langchain_core.outputs import Generation, LLMResult

from eventbus import LlmCompletion, Message, TokenUsage, ToolRequest
from eventbus._formats.messages import MessagesReply
from eventbus._formats.providers import unless_zero
from eventbus._formats.reply import Share
from eventbus._formats.values import count_at, text_or_none
from eventbus.adapters import field_at, openai_usage, read_or, reported_cost, tool_request
from eventbus.integrations.langchain._payloads import message_of

_TIERS = ("priority", "flex")
# The hosted tools that have a fee, by LangChain's names. Anthropic bills code by the hour, and reports none of it.
_ANTHROPIC_FEES = {"web_search": "web_searches"}
_FEES = {**_ANTHROPIC_FEES, "file_search": "storage_searches", "code_interpreter": "code_executions"}
# These blocks mean tokens that only `usage.iterations` counts, which LangChain drops from a stream.
_EXTRA_PASSES = ("advisor_tool_result", "compaction")


class Reply:
    """`request` is the prompt and the parameters, which may say what the reply does not."""

    def __init__(self, result: LLMResult, request: object) -> None:
        self._first, *self._others = result.generations[0]
        self._message = message = getattr(self._first, "message", None)
        self._request = request
        self._fields = {
            **(result.llm_output or {}),
            **(self._first.generation_info or {}),
            **getattr(message, "response_metadata", {}),
        }
        # Each choice repeats the usage of the whole request.
        self._counts = getattr(message, "usage_metadata", None) or {}
        self._is_cached = self._counts.get("total_cost") == 0  # LangChain's mark, beside the old counts
        self._is_anthropic = self._fields.get("model_provider") == "anthropic"
        self._blocks: list[Any] = read_or([], "a LangChain reply's content blocks", _blocks_of, message)
        self._wire: MessagesReply | None = None
        if self._is_anthropic and self._fields.get("usage") and not self._is_cached:
            self._wire = MessagesReply()
            self._wire.read_body({"model": self._text("model_name", "model"), "usage": self._fields["usage"]})

    @property
    def lacks_its_end(self) -> bool:
        """Whether a stream was cut. OpenAI's and Anthropic's end with a reason or usage; others need give neither."""
        is_known_format = self._is_anthropic or self._fields.get("model_provider") == "openai"
        return is_known_format and not self._counts and self._finish_reason() is None

    @property
    def may_have_lost_its_cost(self) -> bool:
        """Whether LangChain's counts are all that is left of the provider's usage."""
        return not (self._is_cached or self._wire or self._fields.get("token_usage"))

    def completion(self) -> LlmCompletion:
        calls = [block for block in self._blocks if block["type"] == "server_tool_call"]
        hosted = [tool_request(call.get("name"), call.get("args"), call.get("id")) for call in calls]
        thoughts = [block.get("reasoning") for block in self._blocks if block["type"] == "reasoning"]
        reasons = [field_at(other.generation_info, "finish_reason") for other in self._others]
        bill = self._wire.completion() if self._wire else None
        return LlmCompletion(
            _said(self._first),
            bill.token_usage if bill else self._usage(hosted),
            self._finish_reason(),
            bill.model_id if bill else self._text("model_name", "model"),
            self._text("id"),
            list(map(_said, self._others)),
            service_tier=bill.service_tier if bill else self._tier(),
            reported_cost=bill.reported_cost if bill else self._cost(),
            reasoning="".join(filter(text_or_none, thoughts)) or None,
            hosted_tool_calls=hosted or None,
            alternative_finish_reasons=[text_or_none(reason) or "unknown" for reason in reasons] or None,
        )

    def shares(self) -> list[Share]:
        """The shares of an advisor or a fallback, which the completion's usage leaves out."""
        return self._wire.shares() if self._wire else []

    def _text(self, *keys: str) -> str | None:
        return next(filter(None, (text_or_none(self._fields.get(key)) for key in keys)), None)

    def _finish_reason(self) -> str | None:
        if self._fields.get("object") != "response":
            return self._text("finish_reason", "stop_reason", "status")
        if reason := text_or_none(field_at(self._fields, "incomplete_details", "reason")):
            return "length" if reason == "max_output_tokens" else reason
        status = self._text("status")
        return "tool_calls" if status == "completed" and getattr(self._message, "tool_calls", None) else status

    def _tier(self) -> str | None:
        counted = (tier for tier in _TIERS if tier in (self._counts.get("input_token_details") or ()))
        return self._text("service_tier") or next(counted, None)

    def _cost(self) -> Decimal | None:
        return None if self._is_cached else reported_cost(self._fields.get("token_usage"))

    def _usage(self, hosted: list[ToolRequest]) -> TokenUsage | None:
        """The provider's own usage object says the most, but LangChain drops it from a stream."""
        if self._is_cached:
            return TokenUsage(0, 0)
        if field_at(raw := self._fields.get("token_usage"), "prompt_tokens") is not None:
            is_plain = self._fields.get("model_provider") == "openai"
            return openai_usage(raw) if is_plain else _filled_in(openai_usage(raw), _standard_usage(self._counts))
        if (standard := unless_zero(_standard_usage(self._counts))) is None:
            return None
        if standard.input_tokens == 0 and standard.output_tokens:  # LangChain's 0 for a count that it did not get
            standard = attrs.evolve(standard, input_tokens=None)  # type: ignore[misc]
        if isinstance(content := getattr(self._message, "content", None), list) and any(
            field_at(part, "type") in _EXTRA_PASSES or field_at(part, "value", "type") in _EXTRA_PASSES
            for part in content
        ):
            return None
        details = {**self._fees(hosted), **self._long_cache(standard.cache_write_tokens)}
        billed = {name: count for name, count in details.items() if count}
        return standard + TokenUsage(details=billed) if billed else standard

    def _fees(self, hosted: list[ToolRequest]) -> Counter[str]:
        """The hosted calls that have a fee. A failed call has none, nor has opening a page that a search found."""
        failed = {block.get("tool_call_id") for block in self._blocks if block.get("status") == "error"}
        names = _ANTHROPIC_FEES if self._is_anthropic else _FEES
        billed = (call for call in hosted if call.name in names and call.tool_request_id not in failed)
        fees = Counter(names[call.name] for call in billed if call.args.get("type", "search") == "search")
        if self._fields.get("object") == "response":
            fees["image_generations"] = sum(block["type"] == "image" for block in self._blocks)
        return fees

    def _long_cache(self, written: int | None) -> dict[str, int | None]:
        known = count_at(self._counts, "input_token_details", "ephemeral_1h_input_tokens")
        if known is not None or not written or not self._is_anthropic:
            return {"cache_write_1h_tokens": known}
        lifetimes = set(_cache_lifetimes(self._request))
        if "1h" not in lifetimes:
            return {}
        # Nothing has a rate for the second name, so such a call shows as partly priced.
        return {"cache_write_1h_tokens" if len(lifetimes) == 1 else "cache_write_mixed_lifetime_tokens": written}


def _said(generation: Generation) -> Message:
    message = getattr(generation, "message", None)
    return Message(generation.text, "assistant") if message is None else message_of(message)


def _blocks_of(message: BaseMessage | None) -> list[Any]:
    """LangChain's provider-neutral form takes time to make, and plain text has nothing in it for us."""
    if message is None or (isinstance(message.content, str) and not any(message.additional_kwargs.values())):
        return []
    return list(message.content_blocks)


def _standard_usage(counts: Mapping[str, Any]) -> TokenUsage | None:
    def part(side: str, *names: str) -> int | None:
        details = counts.get(f"{side}_token_details") or {}
        keys = (key for key in details if key.removeprefix("priority_").removeprefix("flex_") in names)
        known = [count for key in keys if (count := count_at(details, key)) is not None]
        return sum(known) if known else None

    by_lifetime = part("input", "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
    written = part("input", "cache_creation")
    inputs = {
        "cached_tokens": part("input", "cache_read"),
        "cache_write_tokens": written if written or by_lifetime is None else by_lifetime,
        "audio_tokens": part("input", "audio"),
    }
    outputs = {"reasoning_tokens": part("output", "reasoning"), "audio_tokens": part("output", "audio")}
    return openai_usage({**counts, "input_token_details": inputs, "output_token_details": outputs})


def _filled_in(usage: TokenUsage | None, standard: TokenUsage | None) -> TokenUsage | None:
    """A provider's package may know where that provider keeps these parts."""
    if usage is None or standard is None or usage == standard:
        return usage
    names = ("cached_tokens", "cache_write_tokens", "reasoning_tokens")
    missing = {name: getattr(standard, name) for name in names if getattr(usage, name) is None}
    return attrs.evolve(usage, **missing)  # type: ignore[misc]


def _cache_lifetimes(value: object, depth: int = 8) -> Iterator[object]:
    if isinstance(value, BaseMessage):
        value = value.content
    if isinstance(value, Mapping):
        if control := value.get("cache_control"):
            yield field_at(control, "ttl") or "5m"
        value = list(value.values())
    if depth and isinstance(value, list | tuple):
        for item in value:
            yield from _cache_lifetimes(item, depth - 1)
