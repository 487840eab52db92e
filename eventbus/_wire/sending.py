"""One model request on its way through an HTTP client. A tap hands over the request, the status and the bytes."""

import functools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from eventbus import LlmModel, LlmSpanBlock, RecordedError, RunStopped
from eventbus._core.scope import scope_var
from eventbus._formats import routes
from eventbus._formats.chat import ChatReply
from eventbus._formats.framing import form_fields
from eventbus._formats.media import OpaqueReply
from eventbus._formats.reply import Json
from eventbus._formats.responses import ResponsesReply
from eventbus._formats.values import read_or, text_or_none
from eventbus._spans.conversation import table_of
from eventbus._spans.sizes import CACHE_KEYS
from eventbus._support.log import warn_unreadable
from eventbus._support.patches import Function
from eventbus._wire import answers, switches
from eventbus._wire.answers import Answer
from eventbus._wire.exchange import SIZE_LIMIT, Exchange, Fetch, fetch_at, without_url
from eventbus._wire.history import History, parse_request

# A URL's host, path and query. Every request pays for this, and `urlsplit` takes several times as long.
_ADDRESS = re.compile(r"[^/]*//(?:[^/@]*@)?([^/:?#]*)[^/?#]*([^?#]*)([^#]*)")
_SIGNED = re.compile(r"signature|digest|content-md5|content-sha256|^x-amz-date$", re.IGNORECASE)
# With one of these fields, the provider keeps a part of the history. The first two name the response before.
_KEPT_HISTORY = ("previous_response_id", "previous_interaction_id", "conversation", "cachedContent", "cached_content")
_sending_var: ContextVar["Sending | None"] = ContextVar("eventbus.sending", default=None)


class SdkCall(NamedTuple):
    """What an SDK knows of a call. Its requests are heard even where the rest of the wire is not."""

    #: The SDK's top module. Its own exceptions quote no URL, so a span may end with them.
    library: str
    #: The provider, unless the host is a known one's.
    provider: str
    #: The host whose API the SDK speaks, and the end of the request's path.
    home: str
    path: str
    #: The call's arguments, for a body that is a form, or that lacks the model because the URL has it.
    fields: dict[str, Any]
    #: Whether the SDK takes the reply for server-sent events, whatever the server calls it.
    is_stream: bool = False
    #: The tools that the SDK itself runs, in spans.
    spanned_tools: Container[str] = ()
    #: The piece that finishes a reply is held until the stream has ended. Usage may follow it, and the library runs
    #: tools as soon as it sees it, by when a budget must know what the reply cost.
    holds_last_piece: bool = False


class _Judging(ABC):
    """A `with` block, plain or async. Leaving it with no error lets guards judge a finished reply's tool calls."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def _leave(self, error: BaseException | None) -> Exchange | None: ...

    async def __aenter__(self) -> Self:
        return self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (exchange := self._leave(error)) and error is None:
            exchange.judge()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (exchange := self._leave(error)) and error is None:
            await exchange.judge_async()


class OneCall(_Judging):
    """Around a client's loop of retries or redirects, whose requests are one call. The span ends when it is left."""

    exchange: Exchange | None = None
    #: A client takes a refusal for a lost connection, and tries again. It then gets the same refusal.
    refusal: RunStopped | None = None

    def __init__(self, sdk: SdkCall | None = None) -> None:
        self.sdk = sdk

    def __enter__(self) -> Self:
        self._outer = one_call_var.get()
        one_call_var.set(self)
        return self

    def _leave(self, error: BaseException | None) -> Exchange | None:
        if one_call_var.get() is self:  # not so when an abandoned coroutine is closed in another context
            one_call_var.set(self._outer)
        exchange, self.exchange, self.refusal = self.exchange, None, None
        if exchange:
            is_the_sdks = self.sdk and type(error).__module__.partition(".")[0] == self.sdk.library
            exchange.let_end(error if is_the_sdks else without_url(error))
        return exchange


one_call_var: ContextVar[OneCall | None] = ContextVar("eventbus.one_call", default=None)


def intercept(method: str, host: str, path: str, read_body: Callable[[], object], query: str = "") -> "Sending | None":
    """Return None for a request that is no model call, or that nobody has an interest in.

    `read_body` gives the body as bytes or text, a form's fields as a dict, or anything else if reading would use it up.
    """
    one_call = one_call_var.get()
    sdk = one_call.sdk if one_call else None
    is_call = method == "POST" and bool(sdk or switches.offline.is_on or routes.may_be_a_call(host, path))
    if not (is_call or "/responses/" in path):
        return None
    if (outer := sending_here()) and outer.address == (host, path) and not outer.is_let_through:
        return None  # one client sends through another, and the outer tap has the request
    sending = Sending(host, path, query, one_call)
    # A fetch is read even if nobody listens here, as the blocks that heard its response queued may still be open.
    if fetch := (sdk or switches.observing.is_on) and fetch_at(_provider(host, path, sdk), path):
        sending._fetch, sending._route = fetch, routes.Route(ResponsesReply(), fetch.model, {})
        return sending
    is_queued = bool(sdk and sdk.fields.get("background") is True)
    is_heard = is_call and (is_queued or switches.is_heard(is_sdks=bool(sdk)))
    must_be_in_a_block = switches.warning_outside.is_on or switches.refusing_outside.is_on
    if is_heard or (is_call and (must_be_in_a_block or answers.is_answering())):
        return read_or(None, "a request", sending.of_call, read_body, is_heard)
    return None


def intercept_url(client: str, method: str, url: str, read_body: Callable[[], object]) -> "Sending | None":
    address = _ADDRESS.match(url) if switches.tapped.is_on else None
    if sending := address and intercept(method, address[1].lower(), address[2], read_body, address[3]):
        sending.client = client
    return sending or None


def sending_here(client: str | None = None) -> "Sending | None":
    """The request that a transport is now sending. An in-process application may use other clients meanwhile."""
    sending = _sending_var.get()
    return sending if sending and sending._is_active and client in (None, sending.client) else None


def _provider(host: str, path: str, sdk: SdkCall | None) -> str | None:
    return routes.provider_at(host, path) or (sdk.provider if sdk else None)


def headers_for(body: bytes) -> dict[str, str]:
    """For a body of ours. A compressed stream could not be passed on without its extra chunk."""
    return {"Content-Length": str(len(body)), "Accept-Encoding": "identity"}


class Sending(_Judging):
    """Call `start` or `astart`. Then, in a `with` block, use `answer` or else send, and call `answered`."""

    #: The body to send in place of the request's own.
    body: bytes | None = None
    #: What a script or a recording says, in which case nothing may be sent.
    answer: Answer | None = None
    #: None if this request is not heard.
    exchange: Exchange | None = None
    #: The library whose tap has the request, where that tap needs to know.
    client: str | None = None
    #: Whether the transport calls an application in this process, as a test client's does.
    is_in_process = False
    _route: routes.Route
    _content: Any = None
    _parsed: tuple[Json | None, History | None] | None = None
    _fetch: Fetch | None = None
    _is_heard = _is_active = _has_tried = False

    def __init__(self, host: str, path: str, query: str, one_call: OneCall | None) -> None:
        self.address, self._query, self._one_call = (host, path), query, one_call
        self._sdk = one_call.sdk if one_call else None

    def of_call(self, read_body: Callable[[], object], is_heard: bool) -> Self | None:
        def parse() -> Json | None:
            self._parsed = self._parsed or self._parse(read_body())
            return self._parsed[0]

        self._is_heard, route = is_heard, routes.route_of(*self.address, parse, self._query)
        if self._sdk:
            route = self._as_the_sdk_knows_it(route, self._sdk, parse)
        if route is None and switches.offline.is_on:
            route = routes.suspected_route(self.address[1], parse)
        if route and self._content and len(self._content) > SIZE_LIMIT:  # it still counts, or it would escape
            warn_unreadable("a request past the size limit", OverflowError())
            route = route._replace(body={})
        if route:
            self._route = route
        return self if route else None

    def _parse(self, body: object) -> tuple[Json | None, History | None]:
        if type(body) is dict:
            return (self._sdk.fields if self._sdk else {}) | body, None
        if not isinstance(body, bytes | bytearray | str):
            return None, None
        if isinstance(body, bytes) and body.startswith(b"--"):  # a form begins with its boundary
            boundary = body[2:200].partition(b"\r")[0].decode("latin-1")
            return form_fields(body, f'multipart/form-data; boundary="{boundary}"'), None
        self._content = body
        return parse_request(body, table_of(scope_var.get()) if len(body) <= SIZE_LIMIT else None)

    def _as_the_sdk_knows_it(
        self, route: routes.Route | None, sdk: SdkCall, parse: Callable[[], Json | None]
    ) -> routes.Route | None:
        host, path = self.address
        if (route is None or route.reply.is_opaque) and path.endswith(sdk.path):
            # On the SDK's own host the path alone tells the format, and so it does wherever the SDK sends it.
            by_path = routes.route_of(sdk.home, path if path.startswith("/v1") else f"/v1{sdk.path}", lambda: None)
            if by_path and by_path.reply.operation != "other":
                body = {} if type(by_path.reply) is OpaqueReply else by_path.body | (parse() or {})
                route = routes.Route(by_path.reply, (route or by_path).model, body)
        if route is None:
            return None
        name = text_or_none(route.body.get("model") or sdk.fields.get("model"))
        name = routes.model_name(name) if name and route.model.model_id == "unknown" else route.model.model_id
        return route._replace(model=LlmModel(name, _provider(host, path, sdk)))

    def start(self, header_names: Iterable[str] | None) -> Self:
        """Raises a refusal. `header_names` is None if the client cannot send another body."""
        try:
            block = self._prepare(header_names)
            return self._begin(block, is_new=block is not None and self.exchange is None and bool(block.start()))
        except RunStopped as stop:
            raise self._refused(stop) from None  # the client may be handling an error that quotes the URL

    async def astart(self, header_names: Iterable[str] | None) -> Self:
        try:
            block = self._prepare(header_names)
            return self._begin(block, is_new=block is not None and self.exchange is None and bool(await block.astart()))
        except RunStopped as stop:
            raise self._refused(stop) from None

    def _refused(self, stop: RunStopped) -> RunStopped:
        if self._one_call:
            self._one_call.refusal = stop
        return stop

    def _prepare(self, header_names: Iterable[str] | None) -> Any:
        """Return the request's span block. A further try of an open call gets that call's exchange too."""
        one_call = self._one_call
        if one_call and one_call.refusal:
            raise one_call.refusal
        if one_call and (earlier := one_call.exchange):
            if earlier.is_answered:  # middleware may follow a reply with a further request, which is billed too
                one_call.exchange = None
                earlier.let_end(None)
            else:
                earlier.before_next_try()
                earlier.read_anew(self._route, self.address[0])
                self.exchange = earlier
        if self._fetch:
            return self._fetch
        switches.check_inside_a_block()
        if not (self._is_heard or answers.is_answering()):
            return None
        if self._is_heard and header_names is not None:
            self.body = self._asking_for_usage(header_names)
        reply, model, _ = self._route
        block = read_or(None, "a request", self._open_block) or reply.open_block(model, {})
        block._is_replayed = answers.is_held(self._route, getattr(block, "_prompt", None))
        return block.as_request()

    def _open_block(self) -> Any:
        reply, model, body = self._route
        history = self._parsed[1] if self._parsed and body else None
        # A format whose messages are each read from one item can be given only the new items.
        if history and reply.operation == "chat" and not reply.read_messages({history.key: []}):
            block = reply.open_block(model, body | {history.key: []})
            block._prompt.__dict__["messages"] = (*block._prompt.messages, *history.messages(reply))
        else:
            block = reply.open_block(model, body)
        if type(block) is LlmSpanBlock:
            kept = next(filter(None, map(body.get, _KEPT_HISTORY)), None)
            block._previous_id = kept and (body.get(_KEPT_HISTORY[0]) or body.get(_KEPT_HISTORY[1]) or True)
            block._spanned = self._sdk.spanned_tools if self._sdk else ()
            # A marker may be on a tool or on a tool's result, which a prompt does not keep.
            if type(self._content) is bytes and "claude" in model.model_id:
                block._asks_for_cache = any(f'"{key}"'.encode() in self._content for key in CACHE_KEYS)
        return block

    def _asking_for_usage(self, header_names: Iterable[str]) -> bytes | None:
        """The body that asks a Chat Completions stream for its usage, or None to leave the request alone."""
        reply, model, body = self._route
        options = body.get("stream_options") or {}
        if type(reply) is not ChatReply or not self._route.is_streamed or not isinstance(options, dict):
            return None
        if "include_usage" in options or switches.never_asking.is_on or any(map(_SIGNED.search, header_names)):
            return None
        # Mistral sends the usage unasked, and rejects the option.
        is_asked_anywhere = switches.always_asking.is_on and model.provider != "mistral_ai"
        if not (is_asked_anywhere or routes.accepts_include_usage(*self.address, self._query)):
            return None
        if type(self._content) is bytes and self._content.endswith(b"}") and "stream_options" not in body:
            return self._content[:-1] + b',"stream_options":{"include_usage":true}}'
        return json.dumps(body | {"stream_options": options | {"include_usage": True}}).encode()

    def _begin(self, block: Any, *, is_new: bool) -> Self:
        if is_new:
            self.exchange = Exchange(block, self._route, self.address[0])
            if self._one_call:
                self._one_call.exchange, self.exchange.is_kept_open = self.exchange, True
        if exchange := self.exchange:
            exchange.hides_usage = self.body is not None
            exchange.holds_last_piece = bool(self._sdk and self._sdk.holds_last_piece and self._route.is_streamed)
        if exchange and answers.is_answering() and not self.is_let_through:
            try:
                span = getattr(exchange.block, "span", None)
                self.answer = answers.answer_for(self._route, getattr(block, "_prompt", None), span)
            except BaseException as error:
                exchange.end(error)
                raise
            exchange.block._is_replayed = bool(self.answer and self.answer.is_replay)
            if self.answer:
                exchange.played = self.answer.reply
        return self

    @property
    def is_let_through(self) -> bool:
        """An application under test runs, and a script answers its own requests."""
        return self.is_in_process and switches.offline.is_on

    def __enter__(self) -> Self:
        """A model request that the transport itself makes, as an in-process application does, is this one."""
        self._outer, self._is_active = _sending_var.get(), True
        _sending_var.set(self)
        if self._one_call:
            one_call_var.set(None)
        if self.exchange:
            self.exchange.block.expect_request()
        return self

    def _leave(self, error: BaseException | None) -> Exchange | None:
        self._is_active, self._content, self._parsed = False, None, None
        if _sending_var.get() is self:  # not so when an abandoned coroutine is closed in another context
            _sending_var.set(self._outer)
            if self._one_call:
                one_call_var.set(self._one_call)
        if self.exchange:
            self.exchange.block.expect_no_request()
            if error is not None:
                self.exchange.end(error)
        return self.exchange

    def next_try(self) -> None:
        """A transport below the tap is about to send the request, perhaps again. Raises a refusal."""
        if self._has_tried and self.exchange:
            self.exchange.before_next_try()
        self._has_tried = True

    def tried(self, error: BaseException | None = None, status: int | None = None) -> None:
        """A transport below the tap has tried the request, and may try again."""
        if exchange := self.exchange:
            exchange.error, exchange._is_retry_told = without_url(error), False
            exchange._may_be_billed = status is not None and status < 300

    def answered(self, status: int, headers: Mapping[str, str]) -> Exchange | None:
        """Return the exchange that wants the body's bytes, if one does."""
        if self.exchange and status >= 300:
            error = RecordedError("HttpStatusError", f"the server answered with status {status}", status_code=status)
            vars(error)["_was_rejected"] = True  # a redirect is as free as an error
            self.exchange.end(error)
        elif self.exchange:
            self.exchange.begin_body(headers, is_read_as_events=bool(self._sdk and self._sdk.is_stream))
        return self.exchange if status < 300 else None


def tap_on(
    find: Callable[[Any], Sending | None], finish: Function, *, is_async: bool, play: Function | None = None
) -> Callable[[Function], Function]:
    """The wrapper of a client's method that is given a request, and sends it unchanged.

    `play` makes a response of an answer, unless the tap does that further down. `finish` gets the `Sending` and the
    response, and returns the method's result.
    """

    def wrap(send: Function) -> Function:
        def observed(client: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(send, client, request, *args, **kwargs)
            if (sending := find(request)) is None:
                return call()
            with sending.start(None):
                return finish(sending, play(sending.answer) if play and sending.answer else call())

        async def observed_async(client: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(send, client, request, *args, **kwargs)
            if (sending := find(request)) is None:
                return await call()
            async with await sending.astart(None):
                return finish(sending, play(sending.answer) if play and sending.answer else await call())

        return observed_async if is_async else observed

    return wrap
