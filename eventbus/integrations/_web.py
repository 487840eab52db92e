"""What the ASGI and WSGI middlewares share."""

import ipaddress
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import eventbus
from eventbus import EndSpanEvent, Event, EventListener, Listener, Public, SpanBlock, StartSpanEvent
from eventbus._core.delivery import record_quietly, run_in
from eventbus._core.event import trusted_event
from eventbus._core.listener import as_listeners, is_async
from eventbus._records.bundled import bundled
from eventbus._spans.block import check_options
from eventbus._support.log import Once, log_failure

REFUSAL = b"Internal Server Error"
#: Stands for the part of a route that is known only as text from the path.
UNKNOWN_PREFIX = "/..."
_WIND_DOWN_SECONDS = 5.0

# A client can send any word as the method.
_METHODS = frozenset("CONNECT DELETE GET HEAD OPTIONS PATCH POST PUT QUERY TRACE".split())
# A proxy's own address says nothing of whose request it passes on, and these headers tell that there is a proxy.
_FORWARDING = re.compile(r"(x-.*)?forwarded.*|via|.*-(real|client|connecting)-ip|x-envoy-external-address", re.I)
# Not `is_private`, which also takes in ranges that are merely reserved.
_PRIVATE_NETWORKS = [
    ipaddress.ip_network(network)
    for network in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "127.0.0.0/8", "::1", "fc00::/7")
]

_App = TypeVar("_App")
_Value = TypeVar("_Value")
_PerRequest: TypeAlias = _Value | Callable[[Any], _Value | Awaitable[_Value]]


@bundled
class HttpResponseEvent(Event):
    """A response began. `route` is the pattern that matched, such as "/users/{id}", if the framework tells."""

    __module__ = "eventbus.integrations.asgi"  # recordings name the class by this path

    status_code: Public[int]
    route: Public[str | None] = None


class Middleware(Generic[_App]):
    _can_await: ClassVar[bool] = True
    #: How each argument that may differ by request is checked and copied.
    _checks: ClassVar[dict[str, Callable[[Any], Any]]] = {
        "listeners": as_listeners,
        "span_name": str,
        "tags": lambda tags: check_options({"tags": tags})["tags"],
        "metadata": lambda metadata: check_options({"metadata": metadata})["metadata"],
    }

    def __init__(
        self,
        app: _App,
        listeners: _PerRequest[Iterable[Listener]],
        *,
        span_name: Callable[[Any], str] | None = None,
        trust_traceparent: bool | None = None,
        tags: _PerRequest[Iterable[str] | None] = None,
        metadata: _PerRequest[Mapping[str, Any] | None] = None,
        on_listeners_error: Literal["serve", "refuse"] = "refuse",
    ) -> None:
        if isinstance(listeners, EventListener):
            raise TypeError("listeners is a list, or a function from the request to a list; write [listener]")
        if not (span_name is None or callable(span_name)):
            raise TypeError(f"span_name is a function from the request to a name, not {type(span_name).__name__}")
        if not (tags is None or callable(tags) or isinstance(tags, Iterable)):
            raise TypeError(f"tags is a list of strings, or a function that gives one, not {type(tags).__name__}")
        if on_listeners_error not in ("serve", "refuse"):
            raise ValueError(f'on_listeners_error is "serve" or "refuse", not {on_listeners_error!r}')
        optional = {"span_name": span_name, "tags": tags, "metadata": metadata}
        given: dict[str, Any] = {"listeners": listeners}
        given |= {name: value for name, value in optional.items() if value is not None}
        self._functions = [(name, value, self._checks[name]) for name, value in given.items() if callable(value)]
        for name in [name for name, function, _ in self._functions if is_async(function) and not self._can_await]:
            raise TypeError(f"the {name} function is async, and WSGI has no event loop to run it")
        self._values = {name: self._checks[name](value) for name, value in given.items() if not callable(value)}
        self.app, self._trust_traceparent = app, trust_traceparent
        self._refuses = on_listeners_error == "refuse"
        self._is_first = Once()

    def _trusts(self, address: object, header_names: Iterable[str]) -> bool:
        """Whether to continue a request's `traceparent`, by which a stranger could stop sampling or merge runs."""
        if self._trust_traceparent is not None:
            return bool(self._trust_traceparent)
        try:
            peer = ipaddress.ip_address(str(address).removeprefix("::ffff:"))
        except ValueError:
            return False
        is_private = any(peer in network for network in _PRIVATE_NETWORKS)
        return is_private and not any(map(_FORWARDING.fullmatch, header_names))

    def _refuses_after(self, name: str, error: Exception) -> bool:
        """Report that an argument's function has failed, and say whether the request must be refused for it."""
        is_refused = name == "listeners" and self._refuses
        if self._is_first(name):
            fate = "refused" if is_refused else "served without it"
            log_failure("EventBusMiddleware's %s function failed. Requests are %s.", name, fate, error=error)
        if name == "listeners":
            fate = "a request was refused" if is_refused else "a whole request went unheard"
            eventbus.report_dropped(self, 1, f"its listeners function failed, so {fate}")
        return is_refused


class RequestWatch(EventListener):
    """One request's block and root span, which the middleware enters, and what it learns of the work in them."""

    event_classes = (StartSpanEvent, EndSpanEvent)
    #: What ended the run that the response tells of, if the response kept it from the server.
    absorbed: BaseException | None = None

    def __init__(self, middleware: Middleware[Any], options: dict[str, Any], method: object) -> None:
        # The name has no path, which can hold a secret and has no bound on its values.
        name = options.pop("span_name", None) or (f"HTTP {method}" if method in _METHODS else "HTTP")
        self._listeners = options.pop("listeners", None)
        self.root: SpanBlock = eventbus.span(name, **options)
        self.open_span_ids: set[str] = set()
        self._middleware = middleware

    def block(self) -> eventbus.register_event_listeners:
        return eventbus.register_event_listeners([*self._listeners, self] if self._listeners else [])

    def __call__(self, event: Event) -> None:
        if event.span and getattr(event, "owns_span", False) and event.span is not self.root._span:
            ids = self.open_span_ids
            (ids.add if isinstance(event, StartSpanEvent) else ids.discard)(event.span.span_id)

    def read_route(self, route_of: Callable[[Any], str | None], request: object) -> str | None:
        try:
            return route_of(request)
        except Exception as error:  # it reads what frameworks do not promise
            if self._middleware._is_first("route"):
                log_failure("EventBusMiddleware could not read a request's route.", error=error)
            return None

    def record_response(self, status: int, route: str | None) -> None:
        response = trusted_event(HttpResponseEvent, {"span": self.root.span, "status_code": status, "route": route})
        run_in(self.root._scope, record_quietly, response)
        if status >= 500:
            self.root.set_outcome("error")

    def pauses_until_spans_end(self) -> Iterator[float]:
        """The seconds to sleep. A cancelled run takes a moment to stop, and the block must hear its ends."""
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        while self.open_span_ids and time.monotonic() < deadline:
            yield 0.01
        if unended := len(self.open_span_ids):
            reason = "spans were still open when it gave up on a client that had left"
            eventbus.report_dropped(self._middleware, unended, reason)


def note_run_ending(error: BaseException | None) -> None:
    """Have the request around this code, if there is one, end as its run did."""
    for listener in eventbus.get_event_listeners():
        if isinstance(listener, RequestWatch):
            listener.absorbed = error
