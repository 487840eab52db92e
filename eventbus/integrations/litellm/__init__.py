"""Records LiteLLM's paid calls, to any provider, and those of its `Router`."""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from eventbus import ThreadPoolExecutor, model_span
from eventbus._support.optional import require
from eventbus.adapters import Adapter, Patches, around, deferrable, field_at, prefixed_model
from eventbus.integrations._beneath import hear_requests_beneath, left_to_the_wire
from eventbus.integrations.litellm._attempts import Attempt, MessagesAttempt, is_stream, refusals, watched

__all__ = ["instrument", "uninstrument"]

_litellm = require("litellm", "litellm", "eventbus.integrations.litellm")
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


def _call(api: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_cached: bool = False) -> Attempt:
    request = dict(zip(_APIS.get(api, ("max_tokens", "messages", "model")), args, strict=False)) | kwargs
    provider, name = request.get("custom_llm_provider"), str(request.get("model"))
    if not provider and "/" not in name:
        # The table has kinds of a provider's models, such as "vertex_ai-language-models".
        provider = re.sub("-.*models$", "", field_at(_litellm.model_cost, name, "litellm_provider") or "")
    provider = getattr(provider, "value", provider) or None
    if api == "anthropic_messages":
        return MessagesAttempt(api, request, provider)
    return Attempt(api, request, provider, is_cached=is_cached)


def _deliver(call: Attempt, result: Any) -> Any:
    return watched(result, call) if is_stream(result) else call.finish(result)


def _attempt(api: str, is_async: bool, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    if not is_async and any(kwargs.get(f"a{name}") is True for name in _APIS):
        yield None  # the async twin has the span, and calls this function only to prepare its request
        return
    call = _call(api, args, kwargs)
    with refusals.carried(call, catches=True):
        yield functools.partial(_deliver, call)


def _entry(api: str, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Runs around LiteLLM's cache and retries."""

    def note_cache_hit(result: Any) -> Any:
        # A cache hit is a free call. Without its span, a framework would report the usage that was cached with it.
        is_replayed = field_at(result, "custom_llm_provider") == "cached_response"
        if api == "embedding" or not (is_replayed or field_at(result, "_hidden_params", "cache_hit")):
            return None
        call = _call(api, args, kwargs, is_cached=True)
        with call:
            return _deliver(call, result)

    with refusals.carried(catches=True):
        yield note_cache_hit


def _other_api(*args: Any, **kwargs: Any) -> Iterator[None]:
    with refusals.carried(catches=True):
        yield from left_to_the_wire()


def _ocr(model: object = None, *args: Any, **kwargs: Any) -> Iterator[None]:
    """An OCR reply's count of pages is not read, so the call is a gap."""
    block = model_span("ocr", prefixed_model(str(model), kwargs.get("api_base"))).as_request()
    with refusals.carried(deferrable(block), catches=True):
        yield None


def _routed(*args: Any, **kwargs: Any) -> Iterator[Any]:
    """Runs around a Router's retries and fallbacks, which go on while its stream is read."""
    with refusals.carried(catches=True):
        yield lambda result: watched(result, None) if _is_model_stream(result) else None


def _is_model_stream(result: object) -> bool:
    responses = importlib.import_module("litellm.responses.streaming_iterator")
    return isinstance(result, _litellm.CustomStreamWrapper | responses.BaseResponsesAPIStreamingIterator)


def _binding_pool(original: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `batch_completion` a pool whose threads keep the caller's blocks."""
    return lambda *args, **kwargs: (ThreadPoolExecutor if _adapter.is_heard else original)(*args, **kwargs)


def _install(patches: Patches) -> None:
    hear_requests_beneath(patches)

    def wrap(owner: object, name: str, hook: Callable[..., Iterator[Any]], *details: object) -> None:
        patches.wrap(owner, name, around(functools.partial(hook, *details), lambda: _adapter.is_heard))

    for api in _APIS:
        for name in (api, f"a{api}"):
            wrap(_Decorated(getattr(_litellm, name)), "function", _attempt, api, name != api)
            wrap(_litellm, name, _entry, api)
            getattr(_litellm, name).__module__ = "litellm"  # pickle looks the wrapper up in this module
    for module, apis in _OTHER_APIS.items():
        for name in (prefix + api for api in apis.split() for prefix in ("", "a")):
            if function := getattr(importlib.import_module(module), name, None):  # not every release has each
                wrap(_Decorated(function), "function", _other_api)
    # LiteLLM's Rust core serves Messages and OCR, past the decorated functions and the taps.
    _litellm.anthropic_messages  # noqa: B018  (LiteLLM loads it on first use)
    wrap(_litellm, "anthropic_messages", _attempt, "anthropic_messages", True)
    wrap(_litellm.anthropic.messages, "_async_anthropic_messages", _attempt, "anthropic_messages", True)
    for name in ("ocr", "aocr"):
        wrap(_litellm, name, _ocr)
    router = importlib.import_module(_ROUTER).RustCore
    wrap(router, "_drive", _routed)
    wrap(router, "_call_sync", _routed)
    endpoints = importlib.import_module("litellm.router_rust.invoke.endpoints").RustEndpoints
    wrap(endpoints, "abatch_completion_fastest_response", _routed)
    patches.wrap(importlib.import_module("litellm.batch_completion.main"), "ThreadPoolExecutor", _binding_pool)


_adapter = Adapter("litellm", _install, floor="1.110")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
