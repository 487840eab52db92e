"""The `with` block in which model requests are answered here, and none reaches the network."""

import contextlib
import http.client
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import eventbus
from eventbus._formats.routes import Route, route_of
from eventbus._support.fork import new_lock
from eventbus._support.patches import Function, Patches
from eventbus._wire import switches
from eventbus._wire.answers import Answer, Answerer, PlaybackError, answerers, fail_blocks, is_only_for_models

_lock = new_lock()
# Blocks that overlap share one set-up, as finding and patching the libraries takes milliseconds.
_set_up = contextlib.ExitStack()
_patches = Patches()


class Source(Answerer):
    """Where a block's answers come from."""

    # An adapter works only while somebody hears its calls.
    event_classes: tuple[type[eventbus.Event], ...] = (eventbus.LlmGenerationRequestEvent,)

    keeps_offline = True

    def __init__(self) -> None:
        self._lock = new_lock()

    def answer(self, route: Route, prompt: eventbus.Prompt | None, span: eventbus.Span | None) -> Answer:
        try:
            if route.body.keys() <= {"stream"} and route.reply.operation in ("chat", "embeddings", "other"):
                raise PlaybackError(
                    f"a request to {route.model.model_id!r} cannot be answered, and was not sent: its API is unknown, "
                    "or its body is incomplete, compressed, too large, or given as a file or an iterator"
                )
            return self.find_answer(route, span)
        except PlaybackError as error:
            self.fail(error)
            raise

    @abstractmethod
    def find_answer(self, route: Route, span: eventbus.Span | None) -> Answer: ...

    def failures(self) -> list[eventbus.RunStopped]:
        return [self.failure] if self.failure else []

    @abstractmethod
    def check_all_used(self) -> None:
        """Raise `PlaybackError` if answers are left."""


def _refusing_models(begin_request: Function) -> Function:
    """urllib and urllib3 have no tap, so their model requests cannot be answered."""

    def checked(connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        if answerers and method == "POST":
            address = urlsplit(url)  # the whole URL, if the request goes through a proxy
            host = address.hostname or connection._tunnel_host or connection.host
            if is_only_for_models(address.path) or route_of(host, address.path, lambda: None):
                raise fail_blocks(
                    "a model request through urllib, urllib3 or http.client cannot be answered, and was not sent. "
                    "Use httpx, requests or aiohttp."
                )
        return begin_request(connection, method, url, *args, **kwargs)

    return checked


@contextlib.contextmanager
def answering(source: Source) -> Iterator[None]:
    __tracebackhide__ = True
    with _lock:
        if not answerers:
            with contextlib.ExitStack() as handles:
                handles.enter_context(switches.turn_on(switches.offline))
                # An adapter is what stands in for its library's tools, and what lets a refusal through unwrapped.
                handles.enter_context(eventbus.instrument(libraries="all"))
                handles.callback(_patches.undo)
                _patches.wrap(http.client.HTTPConnection, "putrequest", _refusing_models)
                _set_up.push(handles.pop_all())
        answerers.append(source)
    try:
        with eventbus.register_event_listeners([source]):
            yield
    except Exception as error:
        if (failures := source.failures()) and error not in failures:  # a library has wrapped it, or gone on without it
            raise failures[0]  # noqa: B904  (what the library made of it stays as its context)
        raise
    finally:
        with _lock:
            answerers.remove(source)
            if not answerers:
                _set_up.close()
    if failures := source.failures():
        raise failures[0]
    source.check_all_used()
