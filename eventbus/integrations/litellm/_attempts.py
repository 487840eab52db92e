"""One attempt of a LiteLLM call: its span, its reply, and the proxy that reads its stream."""

import functools
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import wrapt

from eventbus import LlmCompletion, Prompt, RunStopped, TokenUsage, llm_span, model_span
from eventbus._formats.chat import ChatReply
from eventbus._formats.messages import MessagesReply
from eventbus._formats.providers import unless_zero
from eventbus._formats.responses import LAST_EVENTS
from eventbus._formats.routes import Route
from eventbus._formats.values import plain
from eventbus._wire.exchange import Exchange
from eventbus.adapters import (
    Refusals,
    chat_completion,
    chat_messages,
    cut_short,
    deferrable,
    field_at,
    prefixed_model,
    read_or,
    responses_completion,
    responses_messages,
    settings_of,
    tools_of,
)

_Proxy = getattr(wrapt, "BaseObjectProxy", wrapt.ObjectProxy)
_END = object()
refusals = Refusals()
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
        #: The streamed attempts that LiteLLM made inside this one, and whose chunks it passes on.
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
        # A chat stream keeps the provider's chunks in this list. Those that it yields may hold estimated usage.
        self._chunks = getattr(stream, "chunks", [])
        self._block._read_so_far = self._set_result  # for a block that closes before the stream has ended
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
        for source in reversed(self._sources):
            source.end(error or GeneratorExit())
        if self._set_result(is_cut=error is not None) and isinstance(error, GeneratorExit):
            error = None  # the caller stopped reading at the last chunk
        self._reply, self._chunks, self._texts, self._sources = None, [], [], []
        self._block.end(error)

    def _set_result(self, *, is_cut: bool = True) -> bool:
        """Give the span what has been read so far. Returns whether the model has said that it is done."""
        reply = read_or(LlmCompletion(""), "a reply from LiteLLM", self._completion)
        if reply.finish_reason == "failed":
            self._block.set_outcome("error")
        # The request inside the span gives the bill. If none was heard, LiteLLM's counts stand, but not its cost.
        # What it passes on from inner attempts may be an estimate, and those have reported their own.
        usage = None if self._sources else unless_zero(reply.token_usage)
        reply = reply._with(token_usage=TokenUsage(0, 0) if self._is_cached else usage, reported_cost=None)
        if self._api == "embedding":
            vectors = read_or(None, "LiteLLM's embeddings", _vectors, self._reply)
            self._block.set_result(vectors, token_usage=reply.token_usage, model_id=reply.model_id)
        else:
            is_whole = reply.finish_reason or self._is_cached or not is_cut
            self._block.set_result(reply if is_whole else cut_short(reply))
        return bool(reply.finish_reason)

    def _completion(self) -> LlmCompletion:
        if self._reply is None and not self._chunks:
            return LlmCompletion("".join(self._texts))
        if self._api == "responses":
            return responses_completion(self._reply)
        return chat_completion(self._reply) if self._reply else _folded(self._chunks)


def _text_in(item: Any) -> str | None:
    if field_at(item, "type") == "response.output_text.delta":
        return str(item.delta)
    return "".join(choice.delta.content or "" for choice in field_at(item, "choices") or () if not choice.index)


def _vectors(reply: object) -> object:
    vectors = [field_at(item, "embedding") for item in field_at(reply, "data") or ()]
    return {"vectors": len(vectors)} if vectors and isinstance(vectors[0], str) else vectors or None  # text is base64


def _folded(chunks: list[Any]) -> LlmCompletion:
    reply = ChatReply()
    for chunk in chunks:
        reply.read_event(plain(chunk))
    return reply.completion()


class MessagesAttempt(Attempt):
    """A call of `anthropic_messages`. No tap hears LiteLLM's Rust core, but it hands over the provider's own bytes."""

    def __init__(self, api: str, request: Mapping[str, Any], provider: str | None) -> None:
        self._format = MessagesReply()
        super().__init__(api, request, provider)
        is_vertex = self._model.provider == "gcp.vertex_ai"
        host = f"{request.get('vertex_location') or 'unknown'}-aiplatform.googleapis.com" if is_vertex else ""
        self._exchange = Exchange(self._block, Route(self._format, self._model, {}), host)

    def _read_prompt(self, request: Mapping[str, Any]) -> Prompt:
        return self._format.read_prompt(dict(request))

    def finish(self, reply: object) -> None:
        self._exchange.attempt(self._format.read_body, plain(reply))
        self._format.is_over = True
        self.end()

    def follow(self, stream: object) -> None:
        self._exchange.begin_body({}, is_read_as_events=True)

    def read(self, item: object) -> None:
        self._exchange.feed(item) if isinstance(item, bytes) else self._exchange.read_event(plain(item))

    def end(self, error: BaseException | None = None) -> None:
        self._has_ended = True
        self._exchange.end(error) if error else self._exchange.end_of_body()
        self._block.end(error)  # which has ended, and now only lets guards judge the reply's tool calls


def is_stream(result: object) -> bool:
    return hasattr(type(result), "__next__") or hasattr(type(result), "__anext__")


def watched(stream: Any, call: Attempt | None) -> Any:
    """A proxy for a stream. A Router's has no call, and its proxy only raises the refusals from streams inside it."""
    proxy = _proxy_class(stream.__class__)(stream)
    proxy._self_call = call
    if call:
        call.follow(stream)
        weakref.finalize(proxy, call.end, GeneratorExit())
    return proxy


@functools.lru_cache(maxsize=32)
def _proxy_class(kind: Any) -> Any:
    """A proxy has only the methods that its stream has, because callers tell plain from async streams by them."""
    return type(kind.__name__, (_Proxy,), {name: method for name, method in _METHODS.items() if hasattr(kind, name)})


def _take(call: Attempt | None, item: object) -> None:
    if call:
        call.end() if item is _END else call.read(item)


def _next(proxy: Any) -> Any:
    stream, call = proxy.__wrapped__, proxy._self_call
    with refusals.carried(call, catches=True):
        item = next(stream, _END)
        try:
            _take(call, item)
        except RunStopped as refusal:
            _close(proxy, refusal)
            raise
    if item is _END:
        raise StopIteration
    return item


async def _anext(proxy: Any) -> Any:
    stream, call = proxy.__wrapped__, proxy._self_call
    with refusals.carried(call, catches=True):
        item = await anext(stream, _END)
        try:
            _take(call, item)
        except RunStopped as refusal:
            await _aclose(proxy, refusal)
            raise
    if item is _END:
        raise StopAsyncIteration
    return item


def _close(proxy: Any, reason: BaseException | None = None) -> None:
    try:
        if close := getattr(proxy.__wrapped__, "close", None):
            close()
    finally:
        if proxy._self_call:
            proxy._self_call.end(reason or GeneratorExit())


async def _aclose(proxy: Any, reason: BaseException | None = None) -> None:
    try:
        if aclose := getattr(proxy.__wrapped__, "aclose", None):
            await aclose()
    finally:
        if proxy._self_call:
            proxy._self_call.end(reason or GeneratorExit())


_METHODS = {
    "__iter__": lambda proxy: proxy,
    "__aiter__": lambda proxy: proxy,
    "__next__": _next,
    "__anext__": _anext,
    "close": _close,
    "aclose": _aclose,
}
