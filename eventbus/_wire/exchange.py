"""One call and its reply: feeds the reply to its format, ends the span, and reports spend that is learned of later."""

import re
import zlib
from collections.abc import Callable, Mapping
from contextvars import Context, copy_context
from typing import Any, Self

import eventbus as bus
from eventbus._core import sources
from eventbus._core.errors import mark_reported
from eventbus._formats.framing import AwsEventStream, Framing, ServerSentEvents, framing_for, parse_json
from eventbus._formats.reply import ReplyCutOffError, ReplyFailedError, Share
from eventbus._formats.responses import UNFINISHED
from eventbus._formats.routes import Route, has_regional_premium, model_name
from eventbus._formats.values import cost_in_headers, cut_short, in_a_region, read_or, text_or_none
from eventbus._records.masking.exceptions import is_rejection, is_timeout, status_code, was_abandoned
from eventbus._spans.models import may_be_refused, report_abandoned, will_have_span
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock
from eventbus._support.log import warn_unreadable
from eventbus._wire import answers

#: A body that is larger than this is not kept. Such a reply makes its call a gap.
SIZE_LIMIT = 64 * 2**20
# How many events are left unread at most, while nobody wants their chunks.
_BATCH = 64
_PLAYED = ("token_usage", "service_tier", "reported_cost", "hosted_tool_calls", "cache_miss_reason")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_FETCH = re.compile(r"/responses/([^/]+)(/cancel)?$")
_lock = new_lock()
#: The background responses that this process has queued and not yet fetched finished, by provider and id.
_queued: Bounded[tuple[bus.Span, bus.LlmModel]] = Bounded()
after_fork(_queued.clear)


def report_shares(shares: list[Share], parent: bus.Span, model: bus.LlmModel, whole: bus.LlmCompletion) -> None:
    for share in shares:
        other = bus.LlmModel(text_or_none(share.model_id) or "unknown", model.provider)
        block = bus.model_span(share.operation, other, already_spent=True, parent=parent)
        # A provider's own figure is for the whole reply.
        cost = None if whole.reported_cost is None else 0
        tier = whole.service_tier if share.operation == "fallback" else None
        block.set_result(token_usage=share.usage, service_tier=tier, reported_cost=cost)
        block.start().end()


def fetch_at(provider: str | None, path: str) -> "Fetch | None":
    """The stand-in for a request that asks after a queued response, or None for any other request."""
    asked = _FETCH.search(path) if _queued else None
    return Fetch(provider, asked[1], queued[1]) if asked and (queued := _queued.get((provider, asked[1]))) else None


class Fetch:
    """Stands in for a span block while a queued response is fetched, which is no call of its own."""

    def __init__(self, provider: str | None, response_id: str, model: bus.LlmModel) -> None:
        self.model = model
        self._key = provider, response_id
        self._context: Context = copy_context()  # a stream may end anywhere

    def settle(self, completion: bus.LlmCompletion, shares: list[Share]) -> None:
        if (completion.token_usage or bus.TokenUsage()).total_tokens is None:
            return
        with _lock:
            queued = _queued.pop(self._key, None)
        if queued:
            self._context.run(_report_fetched, *queued, completion, shares)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    def start(self) -> Self:
        return self

    async def astart(self) -> Self:
        return self

    add_chunk = check_guards = expect_no_request = expect_request = record = _ignore


def _report_fetched(span: bus.Span, model: bus.LlmModel, completion: bus.LlmCompletion, shares: list[Share]) -> None:
    with bus.model_span("chat", model, already_spent=True, replaces=span.span_id, parent=span) as block:
        block.set_result(completion)
        report_shares(shares, block.span, model, completion)


def without_url(error: BaseException | None) -> BaseException | None:
    """An HTTP client's errors quote the URL, so a span ends with a stand-in that has only what kind of error it was."""
    ours = bus.RunStopped | bus.RecordedError | ReplyFailedError | ReplyCutOffError
    if not isinstance(error, Exception) or isinstance(error, ours):
        return error
    stand_in = bus.RecordedError(type(error).__name__, "", "", (), status_code(error), is_timeout(error))
    if is_rejection(error):
        vars(stand_in)["_was_rejected"] = True
    elif was_abandoned(error):
        vars(stand_in)["_was_abandoned"] = True
    mark_reported(error, sources.monotonic_ns())  # or the next span out would report the same failure again
    return stand_in


class Exchange:
    """It holds neither the response nor its body, so that dropping those ends the span at once."""

    #: The reply that a script or a recording gave. Its bill counts, as a format's writer spells only the main counts.
    played: bus.LlmCompletion | None = None
    #: Whether a client may yet try again, or reject the reply. The span then stays open until `let_end`.
    is_kept_open = False
    #: Whether we have asked for the stream's usage, which the application then must not see.
    hides_usage = False
    holds_last_piece = False
    _is_open = True
    _failed_tries = 0

    def __init__(self, block: Any, route: Route, host: str) -> None:
        """`block` is a started span block, or a `Fetch`. The host may set the price, and is never recorded."""
        self.block, self._model = block, route.model
        self.read_anew(route, host)
        block._read_so_far = self._read_so_far

    def read_anew(self, route: Route, host: str) -> None:
        self._route, self._reply, self._host = route, route.reply, host
        #: False once this try's reply has ended, in whatever way.
        self.is_reading = self._is_readable = True
        #: None until the headers have come, and for a body of which nothing is kept.
        self._framing: Framing | None = None
        self._size, self._guards_tools = 0, False
        self._whole_size: int | None = None
        #: Whole events that nobody waits for, which cost far less when they are read together.
        self._unread: list[bytes] = []
        #: What marks the one event that cannot wait, and the same only while the bytes so far are whole events.
        self._last_event = self._waits_for = b""
        self._headers_cost: Any = None
        self._inflater: Any = None
        #: How this try has ended, and whether the provider may have billed it.
        self.error: BaseException | None = None
        self._may_be_billed = self._is_retry_told = False
        #: An SDK's own word for that error.
        self.retry_error: BaseException | None = None

    @property
    def is_answered(self) -> bool:
        """Whether this try has a paid reply, so that a further request is a call of its own."""
        return self._may_be_billed and (self.error is None or isinstance(self.error, ReplyFailedError))

    def tell_retry(self, wait_seconds: float | None = None) -> None:
        if not self._is_retry_told and getattr(self.error, "status_code", 0) not in (307, 308):
            self._is_retry_told, self._failed_tries = True, self._failed_tries + 1
            error = self.retry_error or self.error
            self.block.record(bus.RetryEvent, attempt=self._failed_tries, exception=error, wait_seconds=wait_seconds)

    def before_next_try(self) -> None:
        """Raises a refusal."""
        self.block.check_guards()
        self.tell_retry()
        if (self._may_be_billed or was_abandoned(self.error)) and not isinstance(self.block, Fetch):
            Context().run(report_abandoned, self.block.span, self._model)
        self.error, self._may_be_billed = None, False

    def begin_body(self, headers: Mapping[str, str], *, is_read_as_events: bool = False) -> None:
        """Take the headers of a successful response."""
        reply, content_type, block = self._reply, headers.get("content-type", ""), self.block
        is_streamed, self._may_be_billed, self.error = is_read_as_events or self._route.is_streamed, True, None
        if is_read_as_events and AwsEventStream.content_type not in content_type:
            content_type = ServerSentEvents.content_type
        framing = framing_for(content_type, reply.framing if is_streamed else None)
        self._framing = None if reply.is_opaque and not isinstance(framing, ServerSentEvents) else framing
        self.attempt(reply.read_headers, headers)
        if not is_streamed:  # a gateway sends a stream's headers before it knows the cost
            self._headers_cost = cost_in_headers(headers)
        if "content-encoding" in headers:
            self.hides_usage = False
        elif (size := headers.get("content-length", "")).isdecimal():
            self._whole_size = int(size)
        self._guards_tools = type(block) is bus.LlmSpanBlock and may_be_refused(block._turn, block._scope)
        if type(framing) is ServerSentEvents and not (self.may_hold or self._whole_size):
            self._last_event = reply.in_last_event if type(block) is bus.LlmSpanBlock else b""
        # Where tool calls show only at the end, or in a further choice, all of the reply is held.
        self._holds_all = type(framing) is Framing or self._route.body.get("n") not in (None, 1)

    @property
    def changes_body(self) -> bool:
        """Whether the application may get other pieces than the server sent, or get them later."""
        return self.hides_usage or self.may_hold

    @property
    def may_hold(self) -> bool:
        return self._guards_tools or self.holds_last_piece

    def must_hold(self) -> bool:
        """Whether the application must not see the latest bytes until the reply has ended and been judged."""
        if self.holds_last_piece and self._reply.is_complete():
            return True
        if not self._guards_tools:
            return False
        calls, turn = self._reply.draft.calls.values(), self.block._turn
        return self._holds_all or not all(call.is_hosted or will_have_span(turn, call.name) for call in calls)

    def judge(self) -> None:
        """Once the span has ended, raises a guard's refusal of a tool that the reply asks for."""
        if self._guards_tools and not self._is_open:
            self.block._judge_tools()

    async def judge_async(self) -> None:
        if self._guards_tools and not self._is_open:
            await self.block._judge_tools_async()

    def feed(self, content: bytes) -> bytes:
        """Take the body's next bytes, decompressed, and return them. Raises only what a guard raises."""
        block, mark, unread, is_whole = self.block, self._waits_for, self._unread, content[-2:] == b"\n\n"
        is_unwanted = mark and is_whole and block._unwanted_in is block._scope.later_chunks
        # `in` takes three times as long as `partition`, as it first tries the mark as a number.
        if is_unwanted and len(unread) < _BATCH and not content.partition(mark)[1]:
            unread.append(content)
            return content
        self._catch_up()
        self._size = size = self._size + len(content)
        if framing := self._framing:
            try:
                if size > SIZE_LIMIT:
                    raise OverflowError
                documents = framing.feed(content)
            except Exception as error:
                self._framing, documents = None, []
                self.give_up(error)
            for document in documents:
                self._read_document(document)
        self._waits_for = self._last_event if is_whole and self._framing else b""
        if size == self._whole_size:  # a reader that knows the size need not ask for more
            self.end_of_body()
        return content

    def feed_compressed(self, content: bytes) -> None:
        """Take the next bytes of a body that the application reads undecoded. Only gzip and zlib can be read."""
        if self._framing:
            if (inflated := self.attempt(self.inflate, content)) is None:
                self._framing = None
            self.feed(inflated or b"")

    def inflate(self, content: bytes | None) -> bytes:
        self._inflater = self._inflater or zlib.decompressobj(_GZIP_OR_ZLIB)
        return bytes(self._inflater.decompress(content or b"", max(SIZE_LIMIT - self._size, 0) + 1))

    def end_of_body(self) -> None:
        if not self.is_reading:
            return
        self._catch_up()
        reply, framing, self._framing = self._reply, self._framing, None
        if type(framing) is Framing:
            reply.is_over, [content] = True, framing.finish()
            is_read = not content.lstrip().startswith(b"{") and reply.read_plain(content)
            if not is_read and (body := self._parse(content)) is not None:
                self._read_data([body], is_body=True)
        elif framing:
            for document in framing.finish():
                self._read_document(document)
        elif reply.is_opaque:
            reply.is_over = True
            reply.read_size(self._size)
        is_cut = self._is_readable and not reply.is_complete()
        self.end(reply.failure or (ReplyCutOffError("the stream ended before the reply did") if is_cut else None))

    def _catch_up(self) -> None:
        """Read the events that were left unread. Nobody wanted their chunks, so the span only keeps the text."""
        if not self._unread:
            return
        content, self._unread = b"".join(self._unread), []
        self._size += len(content)
        documents = ServerSentEvents().feed(content)
        try:
            events = parse_json(b"[%b]" % b",".join(documents))
        except (ValueError, RecursionError):
            events = [event for event in map(self._parse, documents) if event is not None]
        self.block._chunks += self._read_data(events)

    def _read_document(self, document: bytes) -> None:
        if document.startswith(b"[DONE]"):
            self._reply.is_over = True
            self.end()
        elif (event := self._parse(document)) is not None:
            self.read_event(event)

    def read_event(self, event: Any) -> None:
        """Take a stream's next event. Raises only what a guard raises."""
        if (texts := self._read_data([event])) and self.is_reading:
            self.block.add_chunk(texts[0])
        if self._reply.is_over:
            self.end()

    def _read_data(self, events: list[Any], *, is_body: bool = False) -> list[str]:
        """Returns the texts that they add."""
        read, texts = self._reply.read_body if is_body else self._reply.read_event, []
        for event in events:
            try:
                if type(event) is dict and event.get("error"):
                    self._reply.fail(event["error"])
                if text := read(event):
                    texts.append(text)
            except Exception as error:
                self.give_up(error)
        return texts

    def _parse(self, content: bytes) -> Any:
        return self.attempt(parse_json, content)

    def attempt(self, read: Callable[..., Any], *args: object) -> Any:
        try:
            return read(*args)
        except Exception as error:
            return self.give_up(error)

    def give_up(self, error: Exception) -> None:
        """Part of the reply is lost, so the counts seen so far cannot be trusted."""
        self._is_readable = False
        if self._reply.failure is None:
            warn_unreadable("a model's reply", error)

    def end(self, error: BaseException | None = None) -> None:
        """This try is over, and so is the call, unless it is kept open."""
        if not self.is_reading:
            return
        self._catch_up()
        self.is_reading, self._framing, self._waits_for, reply = False, None, b"", self._reply
        if isinstance(error, GeneratorExit) and (reply.failure or reply.is_complete()):
            error = None
        self.error = without_url(error) or reply.failure
        if not self.is_kept_open:
            self._end_span()

    def let_end(self, error: BaseException | None) -> None:
        """The client has returned, or has raised `error`, which is then the call's outcome."""
        self.is_kept_open = False
        if error is not None:
            self.is_reading, self._framing, self.error = False, None, error
        if not self.is_reading:
            self._end_span()

    def _end_span(self) -> None:
        if not self._is_open:
            return
        error, self.error, self._is_open, reply = self.error, None, False, self._reply
        completion = read_or(bus.LlmCompletion(""), "a model's reply", self._completion, error)
        shares: list[Share] = read_or([], "a reply's usage", reply.shares) if self._is_readable else []
        if isinstance(self.block, Fetch):
            return self.block.settle(completion, shares)
        try:
            for answerer in answers.answerers.copy() if error is None and self._is_readable else ():
                answerer.hear_reply(reply, completion)  # before anything may refuse the reply
            if completion.finish_reason in UNFINISHED and completion.response_id:
                with _lock:
                    _queued.add((self._model.provider, completion.response_id), (self.block.span, self._model))
            if shares:  # in an empty context, so that they go only to the blocks that heard the start
                Context().run(report_shares, shares, self.block.span, self._model, completion)
        finally:
            reply.report(self.block, completion)
            self.block._end(error)

    def _read_so_far(self) -> bool:
        """A block is closing. A call whose usage or error has come is over. Any other ends with what there is."""
        completion = read_or(bus.LlmCompletion(""), "a model's reply", self._completion, GeneratorExit())
        is_billed = self._reply.is_complete() and completion.token_usage is not None
        is_finished = (is_billed or self._reply.failure is not None) and not self.is_kept_open
        self.end(GeneratorExit()) if is_finished else self._reply.report(self.block, completion)
        return is_finished

    def _completion(self, error: BaseException | None) -> bus.LlmCompletion:
        self._catch_up()
        completion = self._reply.completion()
        if completion.model_id and (name := model_name(completion.model_id)) != completion.model_id:
            completion = completion._with(model_id=name)
        if not self._is_readable:
            return completion._with(token_usage=None, reported_cost=None)
        if error is not None and not self._reply.is_complete():
            return cut_short(completion)
        if self.played:
            return completion._with(**{name: getattr(self.played, name) for name in _PLAYED})
        if completion.token_usage and has_regional_premium(self._host, self._model.model_id):
            completion = completion._with(token_usage=in_a_region(completion.token_usage))
        if self._headers_cost is not None and completion.reported_cost is None:
            return completion._with(reported_cost=self._headers_cost)
        return completion


class Closer:
    """Ends a try when its body is closed or dropped. A failed try's body may be collected during the next try."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._reply = exchange, exchange._reply

    def close(self) -> None:
        if self._exchange._reply is self._reply:
            self._exchange.end(GeneratorExit())
