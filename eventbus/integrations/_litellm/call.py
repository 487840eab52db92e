"""One attempt of a LiteLLM call: its span, and the reading of its request and reply."""

from collections.abc import Iterator, Mapping
from contextvars import Context, ContextVar
from decimal import Decimal
from typing import Any

import attrs

from eventbus import LlmCompletion, Prompt, TokenUsage, llm_span, model_span
from eventbus._reading.gateways import prefixed_model, unless_zero
from eventbus._reading.usage import field_at
from eventbus._reading.values import input_only
from eventbus.adapters import (
    chat_completion,
    chat_messages,
    openai_usage,
    read_or,
    reported_cost,
    responses_completion,
    responses_messages,
    settings_of,
    tools_of,
)
from eventbus.integrations._sdk.late import report_shares
from eventbus.integrations._sdk.messages import MessagesReply
from eventbus.integrations._sdk.overheard import Bills

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# Where LiteLLM keeps the provider's figure, once it has written its own estimate over the usage's `cost`.
_UPSTREAM_COST = "upstream_usage_cost"

_entered: ContextVar["Call | None"] = ContextVar("eventbus.litellm_call", default=None)


class Call:
    """`api` is "completion", "responses" or "embedding". In `with`, an error ends it, and nothing else does."""

    def __init__(self, api: str, request: Mapping[str, Any], provider: str | None, *, is_cached: bool = False) -> None:
        self._api, self._is_cached = api, is_cached
        base_url = request.get("api_base") or request.get("base_url") or field_at(request, "client", "base_url")
        self._model = prefixed_model(str(request.get("model")), base_url, provider)
        self._block: Any = (
            model_span("embeddings", self._model, request.get("input"))
            if api == "embedding"
            else llm_span(self._model, read_or(Prompt([]), "a LiteLLM request", _prompt, api, request))
        )
        self._has_started = self._has_ended = False
        self._reply: object = None
        self._texts: list[str] = []
        self._chunks: list[Any] = []
        self._outer: Call | None = None
        self._sources: list[Call] = []
        self._bills = Bills(self._model)
        self._anthropic: MessagesReply | None = None

    def __enter__(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._block.as_request().start().expect_request(own_chunks=True)
            self._bills.listen()
        self._outer = _entered.get()
        _entered.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _entered.get() is self:
            _entered.set(self._outer)
        self._outer = None
        self._block.expect_no_request()  # a stream's consumer runs next
        if error is not None:
            self.end(error)

    def finish(self, reply: object) -> None:
        self._reply = reply
        self.end()

    def follow(self, stream: object) -> None:
        # Only a chat stream's own list has the provider's usage. Its reader may be given an estimate.
        self._chunks = getattr(stream, "chunks", [])
        if self._outer:  # LiteLLM serves one API with another, and a fallback with a call inside the first
            self._outer._sources.append(self)

    def read(self, item: object) -> None:
        """Take the next item of a stream. Raises what a guard raises."""
        if self._has_ended:
            return
        if field_at(item, "type") in _LAST_EVENTS:
            self.finish(field_at(item, "response"))
        elif text := read_or(None, "a chunk from LiteLLM", _text_in, item):
            self._texts.append(text)
            self._block.add_chunk(text)

    def end(self, error: BaseException | None = None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        is_relayed = bool(self._sources)  # then the usage is theirs to give, and ours may be an estimate
        while self._sources:
            self._sources.pop().end(error or GeneratorExit())
        reply = read_or(LlmCompletion(""), "a reply from LiteLLM", self._completion)
        if isinstance(error, GeneratorExit) and reply.finish_reason:
            error = None  # the caller stopped reading at the last chunk
        if error is None and reply.finish_reason == "failed":
            self._block.set_outcome("error")
        usage = input_only(reply.token_usage) if error and not reply.finish_reason else reply.token_usage
        usage = TokenUsage(0, 0) if self._is_cached else None if is_relayed else usage
        is_nearest = not (self._is_cached or is_relayed or self._block.saw_request)
        cost = read_or(None, "a cost from LiteLLM", self._providers_cost) if is_nearest else None
        reply = attrs.evolve(reply, token_usage=usage, reported_cost=cost)  # type: ignore[misc]
        if is_nearest:
            reply = self._bills.completed(reply)
            if self._anthropic and (shares := read_or(None, "a reply's usage", self._anthropic.shares)):
                # With no blocks here, they go only to those that heard the start.
                Context().run(report_shares, shares, self._block.span, self._model, reply)
        self._bills.end_call()
        if self._api == "embedding":
            vectors = read_or(None, "LiteLLM's embeddings", _vectors, self._reply)
            usage, cost = reply.token_usage, reply.reported_cost
            self._block.set_result(vectors, token_usage=usage, model_id=reply.model_id, reported_cost=cost)
        else:
            self._block.set_result(reply)
        self._reply, self._chunks, self._texts = None, [], []
        self._block.end(error)

    def _completion(self) -> LlmCompletion:
        if self._reply is None and not self._chunks:
            return LlmCompletion("".join(self._texts))
        whole = self._reply or _joined(self._chunks)
        if self._api == "responses":
            reply = responses_completion(whole)
            return attrs.evolve(reply, token_usage=unless_zero(reply.token_usage))  # type: ignore[misc]
        reported = [chunk.usage for chunk in self._chunks if field_at(chunk, "usage")] or [field_at(whole, "usage")]
        reply = chat_completion(whole)
        if self._anthropic is None:
            return attrs.evolve(reply, token_usage=_usage(reported))  # type: ignore[misc]
        bill = self._anthropic.completion()
        said = {"model_id": bill.model_id or reply.model_id, "service_tier": bill.service_tier or reply.service_tier}
        return attrs.evolve(reply, token_usage=unless_zero(bill.token_usage), **said)  # type: ignore[misc]

    def _providers_cost(self) -> Decimal | None:
        if self._anthropic:
            return self._anthropic.completion().reported_cost
        billed = self._reply or next((chunk for chunk in reversed(self._chunks) if field_at(chunk, "usage")), None)
        usage, hidden = field_at(billed, "usage"), field_at(billed, "_hidden_params") or {}
        if _UPSTREAM_COST in hidden:
            usage = {**dict(usage), "cost": hidden[_UPSTREAM_COST]}
        return reported_cost(usage)


def note_anthropic_usage(config: object, usage_object: object = None, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Around LiteLLM's reading of Anthropic's usage, which adds other models' tokens to those of the one asked."""
    if (call := _entered.get()) and not call._has_ended and isinstance(usage_object, Mapping):
        call._anthropic = call._anthropic or MessagesReply()
        call._anthropic.read_body({"usage": dict(usage_object)})
    yield None


def _prompt(api: str, request: Mapping[str, Any]) -> Prompt:
    given = request.get("messages")
    if api == "responses":
        messages = responses_messages(request.get("instructions"), request.get("input"))
    else:
        messages = chat_messages(given if isinstance(given, list | tuple) else ())
    tools = {name: value for name in ("tools", "functions") if isinstance(value := request.get(name), list | tuple)}
    return Prompt(messages, tools_of(tools), settings_of(request))


def _text_in(item: Any) -> str | None:
    if field_at(item, "type") == "response.output_text.delta":
        return str(item.delta)
    return "".join(choice.delta.content or "" for choice in field_at(item, "choices") or () if not choice.index)


def _vectors(reply: object) -> object:
    vectors = [field_at(item, "embedding") for item in field_at(reply, "data") or ()]
    return {"vectors": len(vectors)} if vectors and isinstance(vectors[0], str) else vectors or None  # base64


def _usage(reports: list[Any]) -> TokenUsage | None:
    """A stream's reports are running totals, and LiteLLM writes 0 for a count that one of them leaves out."""
    counts: dict[str, Any] = {}
    for report in reports:
        if usage := openai_usage(report):
            fields = attrs.asdict(usage, recurse=False)  # type: ignore[arg-type]
            inputs = field_at(report, "prompt_tokens_details")
            fields["cache_write_tokens"] = usage.cache_write_tokens or field_at(inputs, "cache_creation_tokens")
            if hour_long := field_at(inputs, "cache_creation_token_details", "ephemeral_1h_input_tokens"):
                fields["details"] = {**usage.details, "cache_write_1h_tokens": hour_long}
            fields["details"] = {**counts.get("details", {}), **fields["details"]}
            counts |= {name: count for name, count in fields.items() if count or counts.get(name) is None}
    return unless_zero(TokenUsage(**counts))


def _joined(chunks: list[Any]) -> dict[str, Any]:
    """A stream's chunks as one reply. LiteLLM's own builder would count the tokens, which is slow."""
    whole: dict[str, Any] = {}
    choices: dict[int, list[Any]] = {}
    for chunk in chunks:
        whole |= {name: value for name in ("id", "model", "service_tier", "usage") if (value := field_at(chunk, name))}
        for choice in chunk.choices:
            choices.setdefault(choice.index or 0, []).append(choice)
    return whole | {"choices": [_joined_choice(choices[index]) for index in sorted(choices)]}


def _joined_choice(parts: list[Any]) -> dict[str, Any]:
    calls: dict[int, dict[str, Any]] = {}
    for fragment in (fragment for part in parts for fragment in field_at(part, "delta", "tool_calls") or ()):
        call = calls.setdefault(fragment.index, {"id": None, "function": {"name": None, "arguments": ""}})
        call["id"] = call["id"] or fragment.id
        call["function"]["name"] = call["function"]["name"] or field_at(fragment, "function", "name")
        call["function"]["arguments"] += field_at(fragment, "function", "arguments") or ""
    message: dict[str, Any] = {"tool_calls": list(calls.values())}
    for name in ("content", "reasoning_content"):
        message[name] = "".join(field_at(part, "delta", name) or "" for part in parts)
    return {"message": message, "finish_reason": next(filter(None, (part.finish_reason for part in parts)), None)}
