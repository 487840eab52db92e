"""Stand-ins for LiteLLM's streams, which pass its `isinstance` checks."""

import functools
import weakref
from typing import Any

from eventbus import RunStopped
from eventbus._support.optional import require
from eventbus.adapters import Refusals
from eventbus.integrations.litellm._call import Attempt

_wrapt = require("wrapt", "wrapt", "eventbus.integrations.litellm")
_Proxy = getattr(_wrapt, "BaseObjectProxy", _wrapt.ObjectProxy)
_END = object()

refusals = Refusals()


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
