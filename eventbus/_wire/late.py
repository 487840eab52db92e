"""Spend that is learned of afterwards: another model's share of a reply, and a background response."""

import re
from contextvars import Context, copy_context
from typing import Any, Self

from eventbus import LlmCompletion, LlmModel, Span, TokenUsage, model_span
from eventbus._formats.reply import Share
from eventbus._formats.values import text_or_none
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock

_FETCH = re.compile(r"/responses/([^/]+)(/cancel)?$")
_lock = new_lock()
#: The background responses that this process has queued and not yet fetched finished, by provider and id.
_queued: Bounded[tuple[Span, LlmModel]] = Bounded()
after_fork(_queued.clear)


def report_shares(shares: list[Share], parent: Span, model: LlmModel, whole: LlmCompletion) -> None:
    for share in shares:
        other = LlmModel(text_or_none(share.model_id) or "unknown", model.provider)
        block = model_span(share.operation, other, already_spent=True, parent=parent)
        # A provider's own figure is for the whole reply.
        cost = None if whole.reported_cost is None else 0
        tier = whole.service_tier if share.operation == "fallback" else None
        block.set_result(token_usage=share.usage, service_tier=tier, reported_cost=cost)
        block.start().end()


def expect_fetch(response_id: str, span: Span, model: LlmModel) -> None:
    with _lock:
        _queued.add((model.provider, response_id), (span, model))


def fetch_at(provider: str | None, path: str) -> "Fetch | None":
    """The stand-in for a request that asks after a queued response, or None for any other request."""
    asked = _FETCH.search(path) if _queued else None
    return Fetch(provider, asked[1], queued[1]) if asked and (queued := _queued.get((provider, asked[1]))) else None


class Fetch:
    """Stands in for a span block while a queued response is fetched, which is no call of its own."""

    def __init__(self, provider: str | None, response_id: str, model: LlmModel) -> None:
        self.model = model
        self._key = provider, response_id
        self._context: Context = copy_context()  # a stream may end anywhere

    def settle(self, completion: LlmCompletion, shares: list[Share]) -> None:
        if (completion.token_usage or TokenUsage()).total_tokens is None:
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


def _report_fetched(span: Span, model: LlmModel, completion: LlmCompletion, shares: list[Share]) -> None:
    block = model_span("chat", model, already_spent=True, replaces=span.span_id, parent=span)
    block.set_result(completion)
    block.start()
    try:
        report_shares(shares, block.span, model, completion)
    finally:
        block.end()
