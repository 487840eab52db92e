"""One model request on its way through an HTTP client. A tap hands over the request, the status and the bytes."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Self

from eventbus import RecordedError, RunStopped
from eventbus._core import sources
from eventbus._core.by_hand import HandRecorded, take_recorded_by_hand
from eventbus._core.errors import mark_reported
from eventbus._formats.providers import provider_at
from eventbus._formats.reply import Json, ReplyCutOffError, ReplyFailedError
from eventbus._formats.responses import ResponsesReply
from eventbus._formats.routes import Route, may_be_a_call, route_of
from eventbus._formats.values import read_or
from eventbus._records.masking.exceptions import is_rejection, is_timeout, status_code, was_abandoned
from eventbus._spans.joining import seat_here
from eventbus._spans.models import report_abandoned
from eventbus._support.log import warn_unreadable
from eventbus._wire import switches, usage_chunk
from eventbus._wire.answers import Answer, answer_for, suspected_route
from eventbus._wire.exchange import Exchange
from eventbus._wire.late import Fetch, fetch_at
from eventbus._wire.outside import check_inside_a_block

#: A body that is larger than this is not kept. Such a reply makes its call a gap.
SIZE_LIMIT = 64 * 2**20
# A URL's host and path. Every request pays for this, and `urlsplit` takes several times as long.
_ADDRESS = re.compile(r"[^/]*//(?:[^/@]*@)?([^/:?#]*)[^/?#]*([^?#]*)")


class _TappedExchange(Exchange):
    size_limit = SIZE_LIMIT

    def retry(self, attempt: int, error: BaseException | None, wait_seconds: float | None = None) -> None:
        super().retry(attempt, _without_url(error), wait_seconds)

    def end(self, error: BaseException | None = None) -> None:
        super().end(_without_url(error))


def _without_url(error: BaseException | None) -> BaseException | None:
    """An HTTP client's errors quote the URL, so a span ends with a stand-in that has only what kind of error it was."""
    if not isinstance(error, Exception) or isinstance(
        error, RunStopped | RecordedError | ReplyFailedError | ReplyCutOffError
    ):
        return error
    stand_in = RecordedError(type(error).__name__, "", "", (), status_code(error), is_timeout(error))
    if is_rejection(error):
        vars(stand_in)["_was_rejected"] = True
    elif was_abandoned(error):
        vars(stand_in)["_was_abandoned"] = True
    mark_reported(error, sources.monotonic_ns())  # or the next span out would report the same failure again
    return stand_in


class Claim:
    """Says that the request to this URL is already observed, so that a tap further down does not read it again."""

    def __init__(self, host: str, path: str, exchange: Exchange | None, *, is_tapped: bool = False) -> None:
        self.address = host, path
        self.exchange = exchange
        #: Whether a tap has the request. Otherwise an SDK's adapter has, which leaves the rest of the work to a tap.
        self.is_tapped = is_tapped
        self.is_active = True


claim_var: ContextVar[Claim | None] = ContextVar("eventbus.claimed_request", default=None)
_sending_var: ContextVar["Sending | None"] = ContextVar("eventbus.sending", default=None)


def intercept(method: str, host: str, path: str, read_body: Callable[[], object]) -> "Sending | None":
    """Return None for a request that is no model call, or that nobody has an interest in.

    `read_body` gives the body as bytes or text, or anything else if reading it would use it up.
    """
    claim = claim_var.get()
    if claim and not (claim.is_active and claim.address == (host, path)):
        claim = None
    if claim and claim.is_tapped:
        return None
    if (
        not claim
        and "/responses/" in path
        and switches.observing.is_on
        and (fetch := fetch_at(provider_at(host, path), path))
    ):
        return Sending(host, path, lambda: Route(ResponsesReply(), fetch.model, {}), None, fetch)
    if method != "POST" or not (claim or switches.offline.is_on or may_be_a_call(host, path)):
        return None
    if not ((is_heard := switches.is_heard()) or claim or switches.matters_unheard()):
        return None
    find_route = functools.partial(read_or, None, "a request", _route_within_limit, host, path, read_body)
    if claim and not switches.matters_unheard():  # the adapter has read the body, so this need not
        return Sending(host, path, find_route, claim)
    route = find_route()
    return route and Sending(host, path, lambda: route, claim, is_heard=is_heard and not claim)


def intercept_url(client: str, method: str, url: str, read_body: Callable[[], object]) -> "Sending | None":
    address = _ADDRESS.match(url) if switches.tapped.is_on else None
    if sending := address and intercept(method, address[1].lower(), address[2], read_body):
        sending.client = client
    return sending or None


def _route_within_limit(host: str, path: str, read_body: Callable[[], object]) -> Route | None:
    """A request past the limit is parsed only for its shape and its model, or it would escape in silence."""
    size = 0

    def parse() -> Json | None:
        nonlocal size
        if not isinstance(body := read_body(), bytes | bytearray | str):
            return None
        size = len(body)
        try:
            parsed = json.loads(body)
        except (ValueError, RecursionError):
            return None
        return parsed if isinstance(parsed, dict) else None

    route = route_of(host, path, parse) or (suspected_route(path, parse) if switches.offline.is_on else None)
    if route and size > SIZE_LIMIT:
        warn_unreadable("a request past the size limit", OverflowError())
        return route._replace(body={})
    return route


def sending_here(client: str | None = None) -> "Sending | None":
    """The request that a transport is now sending. An in-process application may use other clients meanwhile."""
    sending = _sending_var.get()
    return sending if sending and sending._claim.is_active and client in (None, sending.client) else None


class Sending:
    """Call `start` or `astart`. Then, in a `with` block, use `answer` or else send, and call `answered`."""

    #: The body to send in place of the request's own. The reply then needs a `UsageHider`.
    body: bytes | None = None
    #: What a script or a recording says, in which case nothing may be sent.
    answer: Answer | None = None
    #: None if this request is not heard, or another layer reads it.
    exchange: Exchange | None = None
    #: The library whose tap has the request, where that tap needs to know.
    client: str | None = None
    #: Whether the transport calls an application in this process, as a test client's does.
    is_in_process = False
    _by_hand: HandRecorded | None = None
    _tries = 0
    #: How the last try below the tap ended: its error, and whether the provider may have billed it.
    _last_try: tuple[BaseException | None, bool] = None, False

    def __init__(
        self,
        host: str,
        path: str,
        find_route: Callable[[], Route | None],
        adapters: Claim | None,
        fetch: Fetch | None = None,
        *,
        is_heard: bool = False,
    ) -> None:
        self._find_route = find_route
        self._adapters_exchange = adapters.exchange if adapters else None
        self._claim = Claim(host, path, None, is_tapped=True)
        self._is_heard = is_heard
        if fetch:
            self.exchange = _TappedExchange(fetch, fetch.model, ResponsesReply())

    @functools.cached_property
    def _route(self) -> Route:
        route = self._find_route()
        assert route is not None
        return route

    def start(self, header_names: Iterable[str] | None) -> Self:
        """Raises a refusal. `header_names` is None if the client cannot send another body."""
        block = self._prepare(header_names)
        return self._begin(block and block.start())

    async def astart(self, header_names: Iterable[str] | None) -> Self:
        block = self._prepare(header_names)
        return self._begin(block and await block.astart())

    def _prepare(self, header_names: Iterable[str] | None) -> Any:
        """Return the request's span block, if it gets one."""
        if self.exchange:
            return None
        check_inside_a_block()
        if switches.asking_for_usage.is_on and header_names is not None:
            self.body = usage_chunk.asking_for_usage(self._route, header_names)
        if self.body and self._adapters_exchange:  # the adapter will not see the usage, so this request joins its span
            self._adapters_exchange.block.expect_request(own_chunks=True)
        elif not self._is_heard:
            return None
        elif seat_here() is None and (by_hand := take_recorded_by_hand()):
            self._by_hand = by_hand
            if by_hand.was_lost:  # the program will report only the try that is answered
                report_abandoned(None, self._route.model)
            return None
        reply, model, body = self._route
        block = read_or(None, "a request", reply.open_block, model, body) or reply.open_block(model, {})
        return block.as_request()

    def _begin(self, block: Any) -> Self:
        if block:
            self.exchange = _TappedExchange(block, self._route.model, self._route.reply)
        if switches.offline.is_on and self.is_in_process:
            self._claim.is_tapped = (
                False  # the application is under test, so it runs, and its own requests are answered
            )
        elif switches.offline.is_on:
            reader = self._reader
            try:
                route = self._route
                prompt = route.reply.read_prompt(route.body) if route.reply.operation == "chat" else None
                self.answer = answer_for(route, prompt, getattr(reader and reader.block, "span", None))
            except BaseException as error:
                if self.exchange:
                    self.exchange.end(error)
                raise
            if reader and self.answer:
                reader.played = self.answer.reply
        return self

    @property
    def _reader(self) -> Exchange | None:
        return self.exchange or self._adapters_exchange

    def __enter__(self) -> Self:
        """A model request that the transport itself makes, as an in-process application does, is this one."""
        self._outer = claim_var.get(), _sending_var.get()
        claim_var.set(self._claim)
        _sending_var.set(self)
        if self._reader:
            self._reader.block.expect_request()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._claim.is_active = False
        for exchange in filter(None, (self.exchange, self._adapters_exchange)):
            exchange.block.expect_no_request()
        if claim_var.get() is self._claim:  # not so when an abandoned coroutine is closed in another context
            claim_var.set(self._outer[0])
            _sending_var.set(self._outer[1])
        if error is not None and self.exchange:
            self.exchange.end(error)
        if error is not None and self._by_hand:
            self._by_hand.give_back(was_lost=was_abandoned(error))

    def is_for(self, host: str, path: str) -> bool:
        return self._claim.address == (host, path)

    def next_try(self) -> None:
        """A transport below the tap is about to send the request, perhaps again. Raises a refusal."""
        if self._tries and (reader := self._reader):
            error, may_be_billed = self._last_try
            reader.block.check_guards()
            reader.retry(self._tries, _without_url(error))
            if may_be_billed:
                reader.report_abandoned_attempt()
        self._tries += 1

    def tried(self, error: BaseException | None = None, status: int | None = None) -> None:
        self._last_try = error, was_abandoned(error) or (status is not None and status < 300)

    def answered(self, status: int, headers: Mapping[str, str]) -> Exchange | None:
        """Return the exchange that wants the body's bytes, if one does."""
        if self._by_hand and status >= 300:
            self._by_hand.give_back()
        if self.exchange is None:
            return None
        if status >= 300:
            error = RecordedError("HttpStatusError", f"the server answered with status {status}", status_code=status)
            vars(error)["_was_rejected"] = True  # a redirect is as free as an error
            self.exchange.end(error)
            return None
        self.exchange.host = self._claim.address[0]
        self.exchange.begin_body(headers, is_streamed=self._route.is_streamed)
        return self.exchange
