"""One call of an SDK method, over all of its attempts."""

import json
import sys
from contextlib import nullcontext
from typing import Any

from eventbus import LlmModel, RunStopped
from eventbus._formats.framing import AwsEventStream, ServerSentEvents
from eventbus._formats.reply import Json, Reply
from eventbus._formats.routes import model_name
from eventbus._formats.values import text_or_none
from eventbus._wire.late import Fetch
from eventbus._wire.sending import Claim, claim_var
from eventbus._wire.taps.httpx import address_of
from eventbus._wire.taps.httpx_body import watch_body
from eventbus.adapters import AwaitedStarts, deferrable, read_or, refusal_in
from eventbus.integrations._sdk.streams import SdkBody, SdkExchange

# Where a response's extensions hold its exchange.
EXCHANGE = "eventbus.exchange"


class SdkCall:
    def __init__(
        self, client: object, provider: str, reply_class: type[Reply], options: Any, fetch: Fetch | None = None
    ) -> None:
        """`fetch` is for a call that only asks after a queued response."""
        self.client = client
        self._provider = provider
        self._reply_class = reply_class
        self._fetch = fetch
        #: Set for an async client, which awaits its guards' answers before it sends.
        self.starts: AwaitedStarts | None = None
        #: A refusal that the caller is handling is behind every error in this call, and is not this call's.
        self.handled_refusal = refusal_in(sys.exception())
        self._claim: Claim | None = None
        self._fields: Json = options.json_data if isinstance(options.json_data, dict) else {}
        # Cloud clients move the model from the body to the URL.
        self._model_id = self._fields.get("model")
        self._exchange: SdkExchange | None = None
        self._is_answered = self._is_still_arriving = False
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
            with self.starts or nullcontext():
                self._exchange = self._open(request)
            self._claim = Claim(*address_of(request), self._exchange)
            self._exchange.host = self._claim.address[0]
            claim_var.set(self._claim)
        except RunStopped as stop:
            raise stop from None  # the SDK may be handling an error that quotes the URL

    def _check_guards(self) -> None:
        try:
            if self._exchange:
                self._exchange.block.check_guards()
        except RunStopped as stop:
            raise stop from None  # the SDK may be handling an error that quotes the URL

    def _open(self, request: Any) -> SdkExchange:
        reply = self._reply_class()
        if self._fetch:
            return SdkExchange(self._fetch, self._fetch.model, reply)
        body: Json = read_or({}, "a request's body", self._body_of, request)
        name = text_or_none(body.get("model")) or text_or_none(self._model_id) or "unknown"
        model = LlmModel(model_name(name), self._provider)
        block = read_or(None, "a request", reply.open_block, model, body) or reply.open_block(model, {})
        return SdkExchange(deferrable(block.as_request()).start(), model, reply)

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
            self._exchange.retry(*failed, seconds)

    def answered(self, response: Any, *, is_stream: bool) -> None:
        """The headers of a successful response have arrived, and perhaps its body."""
        exchange = self._exchange
        if exchange is None or self._is_answered:
            return
        self._is_answered = True
        # The SDK takes any stream for server-sent events, unless it is Bedrock's.
        is_sse = is_stream and AwsEventStream.content_type not in response.headers.get("content-type", "")
        content_type = ServerSentEvents.content_type if is_sse else None
        exchange.begin_body(response.headers, is_streamed=is_stream, content_type=content_type)
        if response.is_closed:  # the span stays open, as the SDK may yet reject the reply
            exchange.read_all(exchange.attempt(lambda: bytes(response.content)) or b"")
        else:
            watch_body(response, exchange, SdkBody)
            response.extensions[EXCHANGE], self._is_still_arriving = exchange, True

    def returned(self) -> None:
        self._release_claim()
        if self._exchange and not self._is_still_arriving:
            self._exchange.end_of_data(may_be_cut_off=self._is_answered)

    def raised(self, error: BaseException) -> None:
        self._release_claim()
        if self._exchange:
            self._exchange.end(error)

    def _release_claim(self) -> None:
        if self._claim:  # the context keeps the claim, and must not keep the exchange
            self._claim.is_active, self._claim.exchange = False, None
