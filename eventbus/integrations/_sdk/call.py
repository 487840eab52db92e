"""One call of an SDK method, over all of its attempts."""

import json
from typing import Any

from eventbus import LlmModel, RetryEvent, RunStopped
from eventbus._reading.values import text_or_none
from eventbus.adapters import read_or
from eventbus.integrations._sdk.body import BodyReader, watch_body
from eventbus.integrations._sdk.exchange import Exchange
from eventbus.integrations._sdk.late import Fetch
from eventbus.integrations._sdk.reply import Json, Reply

# Where a response's extensions hold its exchange.
EXCHANGE = "eventbus.exchange"


class Call:
    def __init__(
        self, client: object, provider: str, reply_class: type[Reply], options: Any, fetched_id: str | None = None
    ) -> None:
        """`fetched_id` is that of a queued response, if the call only asks after it."""
        self.client = client
        self._provider = provider
        self._reply_class = reply_class
        self._fetched_id = fetched_id
        self._fields: Json = options.json_data if isinstance(options.json_data, dict) else {}
        # Cloud clients move the model from the body to the URL.
        self._model_id = self._fields.get("model")
        self._exchange: Exchange | None = None
        self._is_answered = False
        self._is_still_arriving = False
        self._was_abandoned = False
        self._failed_attempt: tuple[int, BaseException | None] | None = None

    def sending(self, request: Any) -> None:
        """An attempt is about to be sent. Raises what a guard raises, where the SDK does not wrap or retry it."""
        self.waiting(None)
        if self._exchange and not self._is_answered:
            self._check_guards()
            if self._was_abandoned:
                self._was_abandoned = False
                self._exchange.report_abandoned_attempt()
            return
        self.returned()  # middleware may follow a reply with a further request, which is billed too
        self._exchange, self._is_answered, self._is_still_arriving = None, False, False
        try:
            self._exchange = self._open(request)
        except RunStopped as stop:
            raise stop from None  # the SDK may be handling an error that quotes the URL

    def _check_guards(self) -> None:
        try:
            if self._exchange:
                self._exchange.block.check_guards()
        except RunStopped as stop:
            raise stop from None  # the SDK may be handling an error that quotes the URL

    def _open(self, request: Any) -> Exchange:
        reply = self._reply_class()
        if self._fetched_id:
            return Exchange(Fetch(self._provider, self._fetched_id), LlmModel("unknown", self._provider), reply)
        body: Json = read_or({}, "a request's body", self._body_of, request)
        model = LlmModel(text_or_none(body.get("model")) or text_or_none(self._model_id) or "unknown", self._provider)
        block = read_or(None, "a request", reply.open_block, model, body) or reply.open_block(model, {})
        return Exchange(block.as_request().start(), model, reply)

    def _body_of(self, request: Any) -> Json:
        if request.headers.get("content-type", "").startswith("multipart/"):
            return {**self._fields, "file": f"[{request.headers.get('content-length', 'unknown')} bytes]"}
        # From the bytes, as the arguments can hold iterators that only the SDK may consume.
        return dict(json.loads(request.content))

    def attempt_failed(self, attempt: int, error: BaseException | None, *, was_abandoned: bool) -> None:
        """The SDK is about to wait and retry. Raises what a guard raises, which spares that wait."""
        self._check_guards()
        self._failed_attempt, self._was_abandoned = (attempt, error), was_abandoned

    def waiting(self, seconds: float | None) -> None:
        failed, self._failed_attempt = self._failed_attempt, None
        if failed and self._exchange:
            self._exchange.block.record(RetryEvent, attempt=failed[0], exception=failed[1], wait_seconds=seconds)

    def answered(self, response: Any, *, is_stream: bool) -> None:
        """The headers of a successful response have arrived, and perhaps its body."""
        exchange = self._exchange
        if exchange is None or self._is_answered:
            return
        self._is_answered = True
        reader = BodyReader(exchange, response.headers.get("content-type", ""), is_stream=is_stream)
        if response.is_closed:
            reader.feed(exchange.attempt(lambda: bytes(response.content)) or b"")
            reader.finish()
        else:
            exchange.attempt(self._watch, response, exchange, reader)

    def _watch(self, response: Any, exchange: Exchange, reader: BodyReader) -> None:
        watch_body(response, exchange, reader)
        response.extensions[EXCHANGE] = exchange
        self._is_still_arriving = True

    def returned(self) -> None:
        if self._exchange and not self._is_still_arriving:
            self._exchange.end_of_data()

    def raised(self, error: BaseException) -> None:
        if self._exchange:
            self._exchange.end(error)
