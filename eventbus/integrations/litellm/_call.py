"""One attempt of a LiteLLM call: its span, and the reading of its request and reply."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import attrs

from eventbus import LlmCompletion, Prompt, TokenUsage, llm_span, model_span
from eventbus._formats.chat import ChatReply
from eventbus._formats.providers import unless_zero, with_cost_in_doubt
from eventbus._formats.responses import LAST_EVENTS
from eventbus._formats.values import plain
from eventbus.adapters import (
    chat_completion,
    chat_messages,
    cut_short,
    deferrable,
    field_at,
    openai_usage,
    prefixed_model,
    read_or,
    responses_completion,
    responses_messages,
    settings_of,
    tools_of,
)

_entered: ContextVar["Attempt | None"] = ContextVar("eventbus.litellm_call", default=None)


class Attempt:
    """`api` is the name of LiteLLM's function. Leaving a `with` block ends the attempt only if there is an error."""

    def __init__(self, api: str, request: Mapping[str, Any], provider: str | None, *, is_cached: bool = False) -> None:
        self._api, self._is_cached = api, is_cached
        base_url = request.get("api_base") or request.get("base_url") or field_at(request, "client", "base_url")
        self._model = prefixed_model(str(request.get("model")), base_url, provider)
        self._block: Any = (
            model_span("embeddings", self._model, request.get("input"))
            if api == "embedding"
            else llm_span(self._model, read_or(Prompt([]), "a LiteLLM request", self._read_prompt, request))
        )
        self._has_started = self._has_ended = False
        self._reply: object = None
        self._texts: list[str] = []
        self._chunks: list[Any] = []
        self._outer: Attempt | None = None
        self._sources: list[Attempt] = []

    def _read_prompt(self, request: Mapping[str, Any]) -> Prompt:
        given = request.get("messages")
        if self._api == "responses":
            messages = responses_messages(request.get("instructions"), request.get("input"))
        else:
            messages = chat_messages(given if isinstance(given, list | tuple) else ())
        tools = {name: value for name in ("tools", "functions") if isinstance(value := request.get(name), list | tuple)}
        schema = request.get("response_format") or request.get("text_format")
        return Prompt(messages, tools_of(tools), settings_of({**request, "response_format": schema}))

    def __enter__(self) -> None:
        if not self._has_started:
            self._has_started = True
            deferrable(self._block.as_request()).start().expect_request(own_chunks=True)
        elif not (self._has_ended or self._block.saw_request):  # some streams send their request at their first step
            self._block.expect_request(own_chunks=True)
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
        if field_at(item, "type") in LAST_EVENTS:
            self.finish(field_at(item, "response"))
        elif text := read_or(None, "a chunk from LiteLLM", _text_in, item):
            self._texts.append(text)
            self._block.add_chunk(text)

    def end(self, error: BaseException | None = None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        is_relayed = bool(self._sources)  # the inner attempts give the usage, and this one's may be an estimate
        while self._sources:
            self._sources.pop().end(error or GeneratorExit())
        reply = read_or(LlmCompletion(""), "a reply from LiteLLM", self._completion)
        if isinstance(error, GeneratorExit) and reply.finish_reason:
            error = None  # the caller stopped reading at the last chunk
        if error is None and reply.finish_reason == "failed":
            self._block.set_outcome("error")
        # LiteLLM writes its own estimate over a provider's cost. The request beneath the span gives the real one.
        usage = TokenUsage(0, 0) if self._is_cached else None if is_relayed else reply.token_usage
        reply = with_cost_in_doubt(attrs.evolve(reply, token_usage=usage, reported_cost=None), self._model)  # type: ignore[misc]
        if error and not reply.finish_reason and not self._is_cached:
            reply = cut_short(reply)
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
        if self._api == "responses":
            reply = responses_completion(self._reply)
            return attrs.evolve(reply, token_usage=unless_zero(reply.token_usage))  # type: ignore[misc]
        reported = [chunk.usage for chunk in self._chunks if field_at(chunk, "usage")] or [
            field_at(self._reply, "usage")
        ]
        reply = chat_completion(self._reply) if self._reply else _folded(self._chunks)
        return attrs.evolve(reply, token_usage=_usage(reported))  # type: ignore[misc]


def _text_in(item: Any) -> str | None:
    if field_at(item, "type") == "response.output_text.delta":
        return str(item.delta)
    return "".join(choice.delta.content or "" for choice in field_at(item, "choices") or () if not choice.index)


def _vectors(reply: object) -> object:
    vectors = [field_at(item, "embedding") for item in field_at(reply, "data") or ()]
    return {"vectors": len(vectors)} if vectors and isinstance(vectors[0], str) else vectors or None  # text is base64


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


def _folded(chunks: list[Any]) -> LlmCompletion:
    reply = ChatReply()
    for chunk in chunks:
        reply.read_event(plain(chunk))
    return reply.completion()
