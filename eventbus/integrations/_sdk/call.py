"""One call of an SDK method, over all of its attempts."""

import json
from typing import Any

from eventbus import LlmModel, LlmSpanBlock, Message, Prompt, RetryEvent, RunStopped, Tool, llm_span
from eventbus.adapters import read_or, settings_of, text_or_none, tools_of
from eventbus.integrations._sdk.body import BodyReader, watch_body
from eventbus.integrations._sdk.exchange import Exchange
from eventbus.integrations._sdk.reply import Reply

# Where a response's extensions hold its exchange.
EXCHANGE = "eventbus.exchange"


class Call:
    def __init__(self, client: object, provider: str, reply_class: type[Reply], options: Any) -> None:
        self.client = client
        self._provider = provider
        self._reply_class = reply_class
        # Cloud clients move the model from the body to the URL.
        self._model_id = options.json_data.get("model") if isinstance(options.json_data, dict) else None
        self._exchange: Exchange | None = None
        self._is_answered = False
        self._is_still_arriving = False
        self._failed_attempt: tuple[int, BaseException | None] | None = None

    def sending(self, request: Any) -> None:
        """An attempt is about to be sent. Raises what a guard raises, where the SDK does not wrap or retry it."""
        self.waiting(None)
        if self._exchange and not self._is_answered:
            return self._check_guards()
        self.returned()  # middleware may follow a reply with a further request, which is billed too
        self._exchange, self._is_answered, self._is_still_arriving = None, False, False
        try:
            self._exchange = Exchange(self._span(request).as_request().start(), self._reply_class())
        except RunStopped as stop:
            raise stop from None  # the SDK may be handling an error that quotes the URL

    def _check_guards(self) -> None:
        try:
            if self._exchange:
                self._exchange.block.check_guards()
        except RunStopped as stop:
            raise stop from None  # the SDK may be handling an error that quotes the URL

    def _span(self, request: Any) -> LlmSpanBlock:
        # From the bytes, as the arguments can hold iterators that only the SDK may consume.
        body: dict[str, Any] = read_or({}, "a request's body", lambda: dict(json.loads(request.content)))
        model_id = text_or_none(body.get("model")) or text_or_none(self._model_id) or "unknown"
        messages: list[Message] = read_or([], "a request's messages", self._reply_class.read_messages, body)
        tools: list[Tool] = read_or([], "a request's tools", tools_of, body)
        return llm_span(LlmModel(model_id, self._provider), Prompt(messages, tools, settings_of(body)))

    def attempt_failed(self, attempt: int, error: BaseException | None) -> None:
        """The SDK is about to wait and retry. Raises what a guard raises, which spares that wait."""
        self._check_guards()
        self._failed_attempt = attempt, error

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
