"""One request and its reply: feeds the reply to its format, and decides how the span ends."""

import zlib
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import Any

from eventbus import LlmCompletion, LlmModel, RetryEvent
from eventbus._formats.framing import Framing, ServerSentEvents, framing_for, parse_json
from eventbus._formats.providers import has_regional_premium
from eventbus._formats.reply import Reply, ReplyCutOffError, Share
from eventbus._formats.responses import UNFINISHED
from eventbus._formats.routes import model_name
from eventbus._formats.usage import cost_in_headers, in_a_region
from eventbus._formats.values import cut_short, read_or
from eventbus._spans.models import report_abandoned
from eventbus._support.log import warn_unreadable
from eventbus._wire.late import Fetch, expect_fetch, report_shares

_BILL = ("token_usage", "service_tier", "reported_cost", "hosted_tool_calls")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Exchange:
    """It holds neither the response nor its body, so that dropping those ends the span at once."""

    #: Past this many bytes, a reply is not kept, and its call is a gap.
    size_limit: int | None = None
    #: The reply that a script or a recording gave. Its bill counts, as a format's writer spells only the main counts.
    played: LlmCompletion | None = None
    #: Where the request went, which may set its price. It is never recorded.
    host = ""
    _is_open = _is_readable = True
    #: None until the headers have come, and for a body of which nothing is kept.
    _framing: Framing | None = None
    _size = 0
    _whole_size: int | None = None
    _headers_cost: Any = None
    _inflater: Any = None

    def __init__(self, block: Any, model: LlmModel, reply: Reply) -> None:
        #: A started span block, or a `Fetch`.
        self.block = block
        self._model = model
        self._reply = reply

    @property
    def is_complete(self) -> bool:
        """Whether the model has said that it is done."""
        return self._reply.is_complete()

    def begin_body(self, headers: Mapping[str, str], *, is_streamed: bool, content_type: str | None = None) -> None:
        """Take the headers of a successful response. `content_type` overrules theirs."""
        reply = self._reply
        framing = framing_for(content_type or headers.get("content-type", ""), reply.framing if is_streamed else None)
        self._framing = None if reply.is_opaque and not isinstance(framing, ServerSentEvents) else framing
        self.attempt(reply.read_headers, headers)
        if not is_streamed:  # a gateway sends a stream's headers before it knows the cost
            self._headers_cost = cost_in_headers(headers)
        if (size := headers.get("content-length", "")).isdecimal() and "content-encoding" not in headers:
            self._whole_size = int(size)

    def feed(self, content: bytes) -> None:
        """Take the body's next bytes, decompressed. Raises only what a guard raises."""
        self._size += len(content)
        if self._framing and self.size_limit is not None and self._size > self.size_limit:
            self._framing = None
            self.give_up(OverflowError())
        if self._framing and self._is_open:
            try:
                documents = self._framing.feed(content)
            except Exception as error:
                self._framing, documents = None, []
                self.give_up(error)
            for document in documents:
                self.read_document(document)
        if self._size == self._whole_size:  # a reader that knows the size need not ask for more
            self.end_of_body()

    def feed_compressed(self, content: bytes) -> None:
        """Take the next bytes of a body that the application reads undecoded. Only gzip and zlib can be read."""
        if self._framing:
            self._inflater = self._inflater or zlib.decompressobj(_GZIP_OR_ZLIB)
            room = 0 if self.size_limit is None else self.size_limit - self._size + 1
            if (inflated := self.attempt(self._inflater.decompress, content, room)) is None:
                self._framing = None
            self.feed(inflated or b"")

    def read_all(self, content: bytes) -> None:
        """Take a body that its client has read already. The caller ends the exchange."""
        self._whole_size = None
        self.feed(content)
        self._finish_body()

    def end_of_body(self) -> None:
        if self._is_open:
            self._finish_body()
            self.end_of_data()

    def _finish_body(self) -> None:
        framing, self._framing = self._framing, None
        if type(framing) is Framing:
            self.read_whole(framing.finish()[0])
        elif framing:
            for document in framing.finish():
                self.read_document(document)
        elif self._reply.is_opaque:
            self._reply.is_over = True
            self._reply.read_size(self._size)

    def read_whole(self, content: bytes) -> None:
        self._reply.is_over = True
        if not content.lstrip().startswith(b"{") and self._reply.read_plain(content):
            return
        if (body := self._parse(content)) is not None:
            self.attempt(self._reply.read_body, body)

    def read_document(self, document: bytes) -> None:
        """Take a stream's next event as JSON text."""
        if document.startswith(b"[DONE]"):
            self._reply.is_over = True
            self.end()
        elif (event := self._parse(document)) is not None:
            self.read_event(event)

    def read_event(self, event: Any) -> None:
        """Take a stream's next event. Raises only what a guard raises."""
        reply = self._reply
        try:
            text = reply.read_event(event)
        except Exception as error:
            return self.give_up(error)
        if text and self._is_open:
            self.block.add_chunk(text)
        if reply.is_over:
            self.end()

    def _parse(self, content: bytes) -> Any:
        try:
            data = parse_json(content)
        except (ValueError, RecursionError) as error:
            return self.give_up(error)
        if type(data) is dict and data.get("error"):
            self._reply.fail(data["error"])
        return data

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

    def retry(self, attempt: int, error: BaseException | None, wait_seconds: float | None = None) -> None:
        self.block.record(RetryEvent, attempt=attempt, exception=error, wait_seconds=wait_seconds)

    def report_abandoned_attempt(self) -> None:
        if not isinstance(self.block, Fetch):
            Context().run(report_abandoned, self.block.span, self._model)

    def end_of_data(self, *, may_be_cut_off: bool = True) -> None:
        is_cut = may_be_cut_off and self._is_readable and not self._reply.is_complete()
        self.end(self._reply.failure or (ReplyCutOffError("the stream ended before the reply did") if is_cut else None))

    def closed(self) -> None:
        """The application has closed or dropped the body."""
        self.end(GeneratorExit())

    def end(self, error: BaseException | None = None) -> None:
        if not self._is_open:
            return
        self._is_open, self._framing = False, None
        reply = self._reply
        if isinstance(error, GeneratorExit) and (reply.failure or reply.is_complete()):
            error = None
        error = error or reply.failure
        completion = read_or(LlmCompletion(""), "a model's reply", self._completion, error)
        shares: list[Share] = read_or([], "a reply's usage", reply.shares) if self._is_readable else []
        if isinstance(self.block, Fetch):
            return self.block.settle(completion, shares)
        try:
            if completion.finish_reason in UNFINISHED and completion.response_id:
                expect_fetch(completion.response_id, self.block.span, self._model)
            if shares:  # in an empty context, so that they go only to the blocks that heard the start
                Context().run(report_shares, shares, self.block.span, self._model, completion)
        finally:
            reply.report(self.block, completion)
            self.block.end(error)

    def _completion(self, error: BaseException | None) -> LlmCompletion:
        completion = self._reply.completion()
        if completion.model_id and (name := model_name(completion.model_id)) != completion.model_id:
            completion = completion._with(model_id=name)
        if not self._is_readable:
            return completion._with(token_usage=None, reported_cost=None)
        if error is not None and not self._reply.is_complete():
            return cut_short(completion)
        if self.played:
            return completion._with(**{name: getattr(self.played, name) for name in _BILL})
        if completion.token_usage and has_regional_premium(self.host, self._model.model_id):
            completion = completion._with(token_usage=in_a_region(completion.token_usage))
        if self._headers_cost is not None and completion.reported_cost is None:
            return completion._with(reported_cost=self._headers_cost)
        return completion
