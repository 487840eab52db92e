"""Records LiteLLM's paid calls, to any provider, and those of its `Router`."""

import contextlib
import functools
import importlib
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar, copy_context
from types import CellType
from typing import Any

import wrapt

from eventbus import LlmCompletion, Prompt, RunStopped, TokenUsage, adapters, llm_span, model_span
from eventbus._formats.chat import ChatReply
from eventbus._formats.messages import MessagesReply
from eventbus._formats.responses import LAST_EVENTS
from eventbus._formats.routes import Route, unless_zero
from eventbus._formats.values import plain
from eventbus._support.patches import Function, require
from eventbus._wire.exchange import Exchange
from eventbus.integrations._frameworks import bind_pools, hear_requests_beneath, left_to_the_wire

__all__ = ["instrument", "uninstrument"]

_litellm = require("litellm", "litellm", __name__)
_ROUTER = "litellm.router_rust.core"
with contextlib.suppress(ImportError):  # `_install` holds a lock, so this slow import comes first
    importlib.import_module(_ROUTER)
# Each API's function, and its first positional arguments. The async twin's name has an "a" in front.
_APIS = {"completion": ("model", "messages"), "responses": ("input", "model"), "embedding": ("model", "input")}
# LiteLLM's other paid functions, by their modules. The wire gives each of their requests a span.
_OTHER_APIS = {
    "litellm": "compact_responses create_batch create_fine_tuning_job decisions extraction image_edit image_generation "
    "image_variation rerank search speech systemone text_completion transcription video_edit video_extension "
    "video_generation video_remix",
    "litellm.google_genai": "generate_content generate_content_stream",
    "litellm.interactions": "create",
}
_Proxy = getattr(wrapt, "BaseObjectProxy", wrapt.ObjectProxy)
_END = object()
_refusals = adapters.Refusals()
_lasting = adapters.Patches()  # never undone, as a stream may be collected after the adapter has gone off
_entered: ContextVar["_Attempt | None"] = ContextVar("eventbus.litellm_call", default=None)


class _Attempt:
    """`api` is the name of LiteLLM's function. Leaving a `with` block ends the attempt only if there is an error."""

    def __init__(self, api: str, request: Mapping[str, Any], provider: str | None, *, is_cached: bool = False) -> None:
        self._api, self._is_cached = api, is_cached
        base_url = (
            request.get("api_base") or request.get("base_url") or adapters.field_at(request, "client", "base_url")
        )
        self._model = adapters.prefixed_model(str(request.get("model")), base_url, provider)
        self._block: Any = (
            model_span("embeddings", self._model, request.get("input"))
            if api == "embedding"
            else llm_span(self._model, adapters.read_or(Prompt([]), "a LiteLLM request", self._read_prompt, request))
        )
        self._has_started = self._has_ended = False
        self._reply: object = None
        self._texts: list[str] = []
        self._chunks: list[Any] = []
        self._outer: _Attempt | None = None
        #: The streamed attempts that LiteLLM made inside this one, and whose chunks it passes on.
        self._sources: list[_Attempt] = []

    def _read_prompt(self, request: Mapping[str, Any]) -> Prompt:
        given = request.get("messages")
        if self._api == "responses":
            messages = adapters.responses_messages(request.get("instructions"), request.get("input"))
        else:
            messages = adapters.chat_messages(given if isinstance(given, list | tuple) else ())
        tools = {name: value for name in ("tools", "functions") if isinstance(value := request.get(name), list | tuple)}
        schema = request.get("response_format") or request.get("text_format")
        return Prompt(messages, adapters.tools_of(tools), adapters.settings_of({**request, "response_format": schema}))

    def __enter__(self) -> None:
        if not self._has_started:
            self._has_started = True
            adapters.deferrable(self._block.as_request()).start().expect_request(own_chunks=True)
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
        if adapters.field_at(item, "type") in LAST_EVENTS:
            self.finish(adapters.field_at(item, "response"))
        elif text := adapters.read_or(None, "a chunk from LiteLLM", _text_in, item):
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
        reply = adapters.read_or(LlmCompletion(""), "a reply from LiteLLM", self._completion)
        if reply.finish_reason == "failed":
            self._block.set_outcome("error")
        # The request inside the span gives the bill. If none was heard, LiteLLM's counts stand, but not its cost.
        # What it passes on from inner attempts may be an estimate, and those have reported their own.
        usage = None if self._sources else unless_zero(reply.token_usage)
        reply = reply._with(token_usage=TokenUsage(0, 0) if self._is_cached else usage, reported_cost=None)
        if self._api == "embedding":
            vectors = adapters.read_or(None, "LiteLLM's embeddings", _vectors, self._reply)
            self._block.set_result(vectors, token_usage=reply.token_usage, model_id=reply.model_id)
        else:
            is_whole = reply.finish_reason or self._is_cached or not is_cut
            self._block.set_result(reply if is_whole else adapters.cut_short(reply))
        return bool(reply.finish_reason)

    def _completion(self) -> LlmCompletion:
        if self._reply is None and not self._chunks:
            return LlmCompletion("".join(self._texts))
        if self._api == "responses":
            return adapters.responses_completion(self._reply)
        return adapters.chat_completion(self._reply) if self._reply else _folded(self._chunks)


def _text_in(item: Any) -> str | None:
    if adapters.field_at(item, "type") == "response.output_text.delta":
        return str(item.delta)
    return "".join(
        choice.delta.content or "" for choice in adapters.field_at(item, "choices") or () if not choice.index
    )


def _vectors(reply: object) -> object:
    vectors = [adapters.field_at(item, "embedding") for item in adapters.field_at(reply, "data") or ()]
    return {"vectors": len(vectors)} if vectors and isinstance(vectors[0], str) else vectors or None  # text is base64


def _folded(chunks: list[Any]) -> LlmCompletion:
    reply = ChatReply()
    for chunk in chunks:
        reply.read_event(plain(chunk))
    return reply.completion()


class _MessagesAttempt(_Attempt):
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


def _watched(stream: Any, call: _Attempt | None) -> Any:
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


def _take(call: _Attempt | None, item: object) -> None:
    if call:
        call.end() if item is _END else call.read(item)


def _next(proxy: Any) -> Any:
    stream, call = proxy.__wrapped__, proxy._self_call
    with _refusals.carried(call, catches=True):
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
    with _refusals.carried(call, catches=True):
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


_METHODS: dict[str, Function] = {"__next__": _next, "__anext__": _anext, "close": _close, "aclose": _aclose}
_METHODS |= dict.fromkeys(["__iter__", "__aiter__"], lambda proxy: proxy)


class _Decorated:
    """The function inside LiteLLM's caching and retrying decorator, as an attribute that `Patches` can wrap.

    A wrapper there sees each attempt, even by a module that imported the function before `instrument()`.
    """

    _cell: CellType

    def __init__(self, function: Any) -> None:
        while "original_function" not in function.__code__.co_freevars:
            function = function.__wrapped__
        cell = function.__closure__[function.__code__.co_freevars.index("original_function")]
        vars(self).update(_cell=cell, function=cell.cell_contents)

    def __setattr__(self, name: str, function: object) -> None:
        vars(self)[name] = self._cell.cell_contents = function


def _call(api: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_cached: bool = False) -> _Attempt:
    request = dict(zip(_APIS.get(api, ("max_tokens", "messages", "model")), args, strict=False)) | kwargs
    provider, name = request.get("custom_llm_provider"), str(request.get("model"))
    if not provider and "/" not in name:
        # The table has kinds of a provider's models, such as "vertex_ai-language-models".
        provider = re.sub("-.*models$", "", adapters.field_at(_litellm.model_cost, name, "litellm_provider") or "")
    provider = getattr(provider, "value", provider) or None
    if api == "anthropic_messages":
        return _MessagesAttempt(api, request, provider)
    return _Attempt(api, request, provider, is_cached=is_cached)


def _deliver(call: _Attempt, result: Any) -> Any:
    is_stream = hasattr(type(result), "__next__") or hasattr(type(result), "__anext__")
    return _watched(result, call) if is_stream else call.finish(result)


def _attempt(api: str, is_async: bool, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    if not is_async and any(kwargs.get(f"a{name}") is True for name in _APIS):
        yield None  # the async twin has the span, and calls this function only to prepare its request
        return
    call = _call(api, args, kwargs)
    with _refusals.carried(call, catches=True):
        yield functools.partial(_deliver, call)


def _entry(api: str, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Runs around LiteLLM's cache and retries."""

    def note_cache_hit(result: Any) -> Any:
        # A cache hit is a free call. Without its span, a framework would report the usage that was cached with it.
        is_replayed = adapters.field_at(result, "custom_llm_provider") == "cached_response"
        if api == "embedding" or not (is_replayed or adapters.field_at(result, "_hidden_params", "cache_hit")):
            return None
        call = _call(api, args, kwargs, is_cached=True)
        with call:
            return _deliver(call, result)

    with _refusals.carried(catches=True):
        yield note_cache_hit


def _other_api(*args: Any, **kwargs: Any) -> Iterator[None]:
    with _refusals.carried(catches=True):
        yield from left_to_the_wire()


def _ocr(model: object = None, *args: Any, **kwargs: Any) -> Iterator[None]:
    """An OCR reply's count of pages is not read, so the call is a gap."""
    block = model_span("ocr", adapters.prefixed_model(str(model), kwargs.get("api_base"))).as_request()
    with _refusals.carried(adapters.deferrable(block), catches=True):
        yield None


def _routed(*args: Any, **kwargs: Any) -> Iterator[Any]:
    """Runs around a Router's retries and fallbacks, which go on while its stream is read."""
    with _refusals.carried(catches=True):
        yield lambda result: _watched(result, None) if _is_model_stream(result) else None


def _is_model_stream(result: object) -> bool:
    responses = importlib.import_module("litellm.responses.streaming_iterator")
    return isinstance(result, _litellm.CustomStreamWrapper | responses.BaseResponsesAPIStreamingIterator)


def _apart_from_the_context(finalize: Function) -> Function:
    """A stream's finalizer sets the ids of LiteLLM's logs, which change only under `request_correlation_in_logs`.

    Python 3.11 may collect in the middle of setting a context variable. Setting another one then corrupts the context,
    so that the process crashes or a block goes deaf.
    """
    settings, copy = _litellm, copy_context  # this module's names may be gone when Python exits
    return lambda stream: finalize(stream) if settings.request_correlation_in_logs else copy().run(finalize, stream)


def _install(patches: adapters.Patches) -> None:
    hear_requests_beneath(patches)
    if sys.version_info < (3, 12) and hasattr(_litellm.CustomStreamWrapper, "__del__"):
        _lasting.wrap(_litellm.CustomStreamWrapper, "__del__", _apart_from_the_context)
    for api in _APIS:
        for name in (api, f"a{api}"):
            attempt = functools.partial(_attempt, api, name != api)
            _adapter._hook(_Decorated(getattr(_litellm, name)), "function", attempt)
            _adapter._hook(_litellm, name, functools.partial(_entry, api))
            getattr(_litellm, name).__module__ = "litellm"  # pickle looks the wrapper up in this module
    for module, apis in _OTHER_APIS.items():
        for name in (prefix + api for api in apis.split() for prefix in ("", "a")):
            if function := getattr(importlib.import_module(module), name, None):  # not every release has each
                _adapter._hook(_Decorated(function), "function", _other_api)
    # LiteLLM's Rust core serves Messages and OCR, past the decorated functions and the taps.
    _litellm.anthropic_messages  # noqa: B018  (LiteLLM loads it on first use)
    messages_attempt = functools.partial(_attempt, "anthropic_messages", True)
    _adapter._hook(_litellm, "anthropic_messages", messages_attempt)
    _adapter._hook(_litellm.anthropic.messages, "_async_anthropic_messages", messages_attempt)
    for name in ("ocr", "aocr"):
        _adapter._hook(_litellm, name, _ocr)
    router = importlib.import_module(_ROUTER).RustCore
    _adapter._hook(router, "_drive", _routed)
    _adapter._hook(router, "_call_sync", _routed)
    endpoints = importlib.import_module("litellm.router_rust.invoke.endpoints").RustEndpoints
    _adapter._hook(endpoints, "abatch_completion_fastest_response", _routed)
    bind_pools(_adapter, importlib.import_module("litellm.batch_completion.main"))


_adapter = adapters.Adapter("litellm", _install, floor="1.110")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
