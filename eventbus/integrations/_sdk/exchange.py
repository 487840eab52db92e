"""One request and its reply: the span, and the rules for how it ends."""

import json
import weakref
from collections.abc import Callable
from contextvars import Context
from typing import Any

import attrs

from eventbus import LlmCompletion, LlmModel
from eventbus._reading.values import input_only
from eventbus._support.log import warn_unreadable
from eventbus.adapters import read_or
from eventbus.integrations._sdk.late import Fetch, expect_fetch, report_abandoned, report_shares
from eventbus.integrations._sdk.reply import Reply, ReplyCutOffError, Share
from eventbus.integrations._sdk.responses import UNFINISHED

# The SDK's classes must keep their hooks while any of these is open.
open_exchanges: "weakref.WeakSet[Exchange]" = weakref.WeakSet()


class Exchange:
    """Holds neither the response nor the stream, so that dropping those ends it at once."""

    def __init__(self, block: Any, model: LlmModel, reply: Reply) -> None:
        #: A started span block, or a `Fetch`.
        self.block = block
        self._model = model
        self._reply = reply
        self._is_readable = True
        self._is_open = True
        #: The SDK's Stream decodes the body, so its events come to `read_event` already parsed.
        self.is_parsed_by_sdk = False
        #: The SDK's Stream is running. It closes the response before it raises, and its error is the real outcome.
        self.is_inside_stream = False
        #: The SDK keeps the `[DONE]` marker to itself, but has seen it if it stops before the body runs out.
        self.may_be_cut_off = not reply.has_done_marker
        open_exchanges.add(self)

    def read_event(self, event: Any) -> None:
        """Raises only what a guard raises."""
        reply = self._reply
        try:
            text = reply.read_event(event)
        except Exception as error:
            return self.give_up(error)
        if text and self._is_open:
            self.block.add_chunk(text)
        elif reply.is_over:
            self.end()

    def read_event_text(self, data: bytes) -> None:
        """Read the data of a server-sent event that the SDK does not look at."""
        if data.startswith(b"[DONE]"):
            self._reply.is_over = True
            self.end()
        elif (event := self._parse(data)) is not None:
            self.read_event(event)

    @property
    def is_opaque(self) -> bool:
        return self._reply.is_opaque

    def read_size(self, size: int) -> None:
        self._reply.is_over = True
        self._reply.read_size(size)

    def read_body(self, content: bytes) -> None:
        self._reply.is_over = True
        if not content.lstrip().startswith(b"{") and self._reply.read_plain(content):
            return
        if (body := self._parse(content)) is not None:
            self.attempt(self._reply.read_body, body)

    def _parse(self, content: bytes) -> Any:
        data = self.attempt(json.loads, content)
        if isinstance(data, dict) and data.get("error"):
            self._reply.fail(data["error"])
        return data

    def attempt(self, read: Callable[..., Any], *args: object) -> Any:
        try:
            return read(*args)
        except Exception as error:
            self.give_up(error)
            return None

    def give_up(self, error: Exception) -> None:
        """Part of the reply is lost, so the counts seen so far cannot be trusted."""
        self._is_readable = False
        if self._reply.failure is None:
            warn_unreadable("a model's reply", error)

    def report_abandoned_attempt(self) -> None:
        if not isinstance(self.block, Fetch):
            Context().run(report_abandoned, self.block.span, self._model)

    def end_of_data(self) -> None:
        is_cut = self.may_be_cut_off and self._is_readable and not self._reply.is_complete()
        self.end(self._reply.failure or (ReplyCutOffError("the stream ended before the reply did") if is_cut else None))

    def closed(self) -> None:
        if not self.is_inside_stream:
            self.end(GeneratorExit())

    def end(self, error: BaseException | None = None) -> None:
        if not self._is_open:
            return
        self._is_open = False
        open_exchanges.discard(self)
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
            if shares:  # with no blocks here, they go only to those that heard the start
                Context().run(report_shares, shares, self.block.span, self._model, completion)
        finally:
            reply.report(self.block, completion)
            self.block.end(error)

    def _completion(self, error: BaseException | None) -> LlmCompletion:
        completion = self._reply.completion()
        if self._is_readable and (error is None or self._reply.is_complete()):
            return completion
        usage = input_only(completion.token_usage) if self._is_readable else None
        return attrs.evolve(completion, token_usage=usage, reported_cost=None)  # type: ignore[misc]
