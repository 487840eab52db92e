"""The tap on WebSockets, for `websockets` and aiohttp.

Responses over a socket are ordinary calls. Opening any other socket to a model is a paid call whose usage is unknown.
"""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import parse_qs, urlsplit

from eventbus import LlmModel, RunStopped
from eventbus._formats.framing import ServerSentEvents
from eventbus._formats.media import OpaqueReply
from eventbus._formats.reply import Json, ReplyCutOffError
from eventbus._formats.responses import LAST_EVENTS
from eventbus._formats.routes import Route, is_model_socket, provider_at
from eventbus._formats.values import json_object
from eventbus._support.patches import Function, Patches, through
from eventbus._wire import switches
from eventbus._wire.answers import PlaybackError, fail_blocks
from eventbus._wire.exchange import Exchange
from eventbus._wire.sending import Sending, intercept

_NO_ANSWER = "a model request over a WebSocket cannot be answered from a script or a recording, and was not sent"
_FIRST_EVENTS = ("response.created", "response.queued", "error", *LAST_EVENTS)
# The call that a method makes, if any, and the context in which the method runs once that call has started.
_Found = tuple[Sending | None, Callable[[Sending | None], contextlib.AbstractContextManager[object]]]


def install(module: Any, patches: Patches) -> None:
    if module.__name__ == "aiohttp.client":
        patches.wrap(module.ClientSession, "_ws_connect", through(_calling_async, _opened))
        owner, sends, receive = module.ClientWebSocketResponse, ["send_str", "send_bytes", "send_frame"], "receive"
    else:
        owner, sends, receive = module.ClientConnection, ["send"], "recv"
        patches.wrap(module, "parse_uri", through(_checking_offline))
    is_async = inspect.iscoroutinefunction(getattr(owner, receive))
    calling = _calling_async if is_async else _calling
    if receive == "recv":
        patches.wrap(owner, "handshake", through(calling, _opened))
    for name in filter(dir(owner).__contains__, sends):
        patches.wrap(owner, name, through(calling, _sent))
    patches.wrap(owner, receive, through(_receiving_async if is_async else _receiving))
    patches.wrap(owner, "close", through(_closing))


class _Unread(Sending):
    """A paid call of which nothing is read, so that it leaves a gap."""

    def __init__(self, operation: str, host: str, path: str, query: str) -> None:
        super().__init__(host, path, query, None)
        named = parse_qs(query)
        model = LlmModel((named.get("model") or named.get("deployment") or ["unknown"])[0], provider_at(host, path))
        self._route, self._is_heard = Route(OpaqueReply(operation), model, {}), switches.is_heard()


@contextlib.contextmanager
def _under_way(sending: Sending | None) -> Iterator[None]:
    """Around the sending of a started call. One that is not read ends here."""
    with sending or contextlib.nullcontext():
        if sending and sending.answer:
            raise PlaybackError(_NO_ANSWER)
        yield
    if isinstance(sending, _Unread) and sending.exchange:
        sending.exchange.end()


def _address_of(connection: Any) -> tuple[str, str, str]:
    """The host, path and query. They are empty for a server's end of a connection."""
    if uri := getattr(getattr(connection, "protocol", None), "uri", None):
        return uri.host.lower(), uri.path, uri.query
    return _split(getattr(getattr(connection, "_response", None), "url", ""))


def _split(url: object) -> tuple[str, str, str]:
    try:
        parts = urlsplit(str(url))
    except ValueError:  # the client has its own error for that
        return "", "", ""
    return parts.hostname or "", parts.path, parts.query


def _check_offline(host: str, path: str) -> None:
    if switches.offline.is_on and is_model_socket(host, path):
        raise fail_blocks(_NO_ANSWER)


def _checking_offline(parse_uri: Function, uri: str) -> Any:
    """Every release of `websockets` calls this before it touches the network."""
    parsed = parse_uri(uri)
    _check_offline(parsed.host.lower(), parsed.path)
    return parsed


def _opened(owner: Any, args: tuple[Any, ...], options: Json) -> _Found:
    """The call that opening a socket is, if any. `owner` is a connection of `websockets`, or aiohttp's session."""
    if hasattr(owner, "_build_url"):
        is_whole = "://" in str(args[0]) or not owner._base_url
        host, path, query = _split(args[0] if is_whole else owner._build_url(args[0]))
        model = params.get("model") if isinstance(params := options.get("params"), dict) else None
        query += f"&model={model}" if model else ""
    else:
        host, path, query = _address_of(owner)
    _check_offline(host, path)
    is_paid = switches.tapped.is_on and is_model_socket(host, path) and not path.endswith("/responses")
    return _Unread("realtime", host, path, query) if is_paid else None, _under_way


@dataclass(eq=False)
class _Call:
    """One `response.create`. It keeps its place in its lane even if nobody hears it."""

    sending: Sending | None
    exchange: Exchange | None
    has_begun: bool = False


class _ResponsesSocket:
    """The calls on one socket. The server answers those with the same `stream_id` in the order that they were sent."""

    def __init__(self, host: str, path: str, query: str) -> None:
        self._address = host, path, query
        self._lanes: dict[str, deque[_Call]] = {}
        #: The messages that the application has yet to get, each with the exchange that it belongs to.
        self._waiting: deque[tuple[Any, Exchange | None]] = deque()
        #: The replies that ask for a tool. No message is passed on until a guard has judged them.
        self._held: list[Exchange] = []

    def find_call(self, message: object) -> tuple[Sending | None, str | None]:
        """The call that sending this message makes, and its lane if its events can be told from others."""
        host, path, query = self._address
        event = _parsed(message)
        if (kind := event.get("type")) == "response.create":
            _check_offline(host, "/v1/responses")
            return intercept("POST", host, path, lambda: message, query), str(event.get("stream_id"))
        # Steering may set a further response going, and a message that is sent in fragments may be anything.
        is_paid = kind == "response.steer" or (not isinstance(message, str | bytes) and is_model_socket(host, path))
        return _Unread("other", host, path, query) if is_paid else None, None

    @contextlib.contextmanager
    def sending(self, sending: Sending | None, lane: str | None) -> Iterator[None]:
        calls = deque[_Call]() if lane is None else self._lanes.setdefault(lane, deque())
        # Now, as another thread may get the reply before `send` returns.
        calls.append(call := _Call(sending, sending.exchange if sending else None))
        try:
            with _under_way(sending):
                yield
        except BaseException:
            if call in calls:
                calls.remove(call)
            raise

    def take(self, message: Any) -> None:
        """Raises only what a guard raises."""
        is_closed = getattr(getattr(message, "type", None), "name", "") in ("CLOSE", "CLOSING", "CLOSED", "ERROR")
        if is_closed:  # aiohttp's way to say so
            self.end(ReplyCutOffError("the socket closed before the reply ended"))
        exchange = self._read(_parsed(getattr(message, "data", message))) if self._lanes else None
        self._waiting.append((message, exchange))

    def _read(self, event: Json) -> Exchange | None:
        kind, lane, status = event.get("type"), str(event.get("stream_id")), event.get("status")
        if not (calls := self._lanes.get(lane)) or not ((call := calls[0]).has_begun or kind in _FIRST_EVENTS):
            return None
        if call.sending and not call.has_begun:
            status = status if kind == "error" and type(status) is int else 200
            call.sending.answered(status, {"content-type": ServerSentEvents.content_type})
        call.has_begun, is_last = True, kind == "error" or kind in LAST_EVENTS
        if is_last:
            calls.popleft()
        if (exchange := call.exchange) is None or not exchange.is_reading:
            return None
        try:
            exchange.read_event(event)
        except RunStopped as stop:
            exchange.end(stop)
            raise
        if is_last:
            exchange.end()
        if exchange.must_hold() and exchange not in self._held:
            self._held.append(exchange)
        return exchange

    def fail(self, error: Exception) -> None:
        """Raises the error, unless messages are waiting. A closed socket raises it again after those."""
        is_closed = any(base.__name__ == "ConnectionClosed" for base in type(error).__mro__)
        if is_closed:
            self.end(error)
        if not (is_closed and self._waiting):
            raise error

    @contextlib.contextmanager
    def judging(self, exchange: Exchange) -> Iterator[None]:
        """The application gets nothing more of a reply whose tool call is refused."""
        self._held.remove(exchange)
        try:
            yield
        except BaseException:
            self._waiting = deque(each for each in self._waiting if each[1] is not exchange)
            raise

    def to_judge(self) -> list[Exchange]:
        return [exchange for exchange in self._held if not exchange.is_reading]

    def next_message(self) -> Any:
        """None if there is none to pass on yet."""
        return self._waiting.popleft()[0] if self._waiting and not self._held else None

    def end(self, error: BaseException | None = None) -> None:
        lanes, self._lanes = self._lanes, {}
        for exchange in [call.exchange for calls in lanes.values() for call in calls if call.exchange]:
            exchange.end(error or GeneratorExit())

    __del__ = end


def _parsed(message: object) -> Json:
    return (json_object(message) or {}) if isinstance(message, str | bytes) else {}


def _socket_of(connection: Any) -> _ResponsesSocket | None:
    """Looked up at its first use, since a socket may be older than the tap."""
    if "_eventbus_socket" not in vars(connection):
        host, path, query = _address_of(connection)
        socket = _ResponsesSocket(host, path, query) if path.endswith("/responses") else None
        vars(connection).setdefault("_eventbus_socket", socket)
    return cast("_ResponsesSocket | None", connection._eventbus_socket)


def _sent(connection: Any, args: tuple[Any, ...], options: Json) -> _Found:
    if (socket := _socket_of(connection)) is None:
        return None, contextlib.nullcontext
    sending, lane = socket.find_call(args[0] if args else options.get("message", options.get("data")))
    return sending, functools.partial(socket.sending, lane=lane)


def _calling(find: Callable[..., _Found], method: Function, /, owner: Any, *args: Any, **options: Any) -> Any:
    sending, under_way = find(owner, args, options)
    with under_way(sending and sending.start(None)):
        return method(owner, *args, **options)


async def _calling_async(
    find: Callable[..., _Found], method: Function, /, owner: Any, *args: Any, **options: Any
) -> Any:
    sending, under_way = find(owner, args, options)
    with under_way(sending and await sending.astart(None)):
        return await method(owner, *args, **options)


def _receiving(receive: Function, /, connection: Any, *args: Any, **options: Any) -> Any:
    if (socket := _socket_of(connection)) is None:
        return receive(connection, *args, **options)
    while True:
        for exchange in socket.to_judge():
            with socket.judging(exchange):
                exchange.judge()
        if (message := socket.next_message()) is not None:
            return message
        try:
            socket.take(receive(connection, *args, **options))
        except Exception as error:
            socket.fail(error)


async def _receiving_async(receive: Function, /, connection: Any, *args: Any, **options: Any) -> Any:
    if (socket := _socket_of(connection)) is None:
        return await receive(connection, *args, **options)
    while True:
        for exchange in socket.to_judge():
            with socket.judging(exchange):
                await exchange.judge_async()
        if (message := socket.next_message()) is not None:
            return message
        try:
            socket.take(await receive(connection, *args, **options))
        except Exception as error:
            socket.fail(error)


def _closing(close: Function, /, connection: Any, *args: Any, **options: Any) -> Any:
    # aiohttp closes its own end when the server has, and `take` then ends the calls as failed.
    if (socket := _socket_of(connection)) and not getattr(connection, "_closing", False):
        socket.end()
    return close(connection, *args, **options)
