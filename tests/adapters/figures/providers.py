"""Every provider on one mock transport, which speaks the ledger's formats."""

import contextlib
import json
import re

import pytest

import eventbus as bus
from eventbus.listeners import RunStats
from tests.ledger import Reply, Request
from tests.ledger_formats import FORMATS

_APIS = {
    "chat/completions": "chat",
    "/responses": "responses",
    "/messages|awPredict|/invoke": "messages",
    "enerateContent": "gemini",
    "mbedContent": "gemini-embeddings",
}


class Providers:
    def __init__(self):
        self.requests = []
        self.reply = Reply(input_tokens=100_000, output_tokens=10_000)
        self.headers = {}
        #: Changes a body, or a stream's list of events, in place.
        self.edit = lambda data: None
        #: Gives the body for a path that the ledger's formats do not cover, or None.
        self.other = lambda request: None
        #: How the first requests fail: "timeout", or "cut" for a body that breaks after status 200.
        self.accidents = []

    def stand_in_for(self, httpx, monkeypatch):
        async def answer_async(transport, request):
            await request.aread()
            return self._answer(httpx, request)

        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda _, request: self._answer(httpx, request))
        monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", answer_async)

    def _answer(self, httpx, sent):
        api = next((api for pattern, api in _APIS.items() if re.search(pattern, sent.url.path)), "other")
        self.requests.append(request := Request(api, sent.url.path, sent.read(), {}))
        accident = self.accidents.pop(0) if self.accidents else None
        if accident == "timeout":
            raise httpx.ReadTimeout("no answer", request=sent)
        if (data := self.other(request)) is None:
            data = FORMATS[api](request, self.reply)[request.is_streamed]
            self.edit(data)
        kind = "text/event-stream" if isinstance(data, list) else "application/json"
        content = b"".join(map(_event, data)) if isinstance(data, list) else data
        content = content if isinstance(content, bytes) else json.dumps(content).encode()

        class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
            def __iter__(self):
                yield content[:20]
                if accident == "cut":
                    raise httpx.RemoteProtocolError("the peer closed the connection", request=sent)
                yield content[20:]

            async def __aiter__(self):
                for piece in self:
                    yield piece

        return httpx.Response(200, headers={"content-type": kind, **self.headers}, stream=Body())

    @contextlib.contextmanager
    def observing(self, stack, *listeners, prices=None):
        """Gives the totals."""
        for module in stack.needs:
            pytest.importorskip(module)
        with (
            bus.instrument(libraries="all"),
            bus.register_event_listeners([stats := RunStats(prices=prices), *listeners]),
        ):
            yield stats

    def bill(self, stack, *args, prices=None, **options):
        with self.observing(stack, prices=prices) as stats:
            stack(*args, **options)
        return stats


def _event(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
