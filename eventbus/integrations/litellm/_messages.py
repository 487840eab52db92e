"""A call to LiteLLM's twin of Anthropic's Messages API. Its Rust core sends these, so no tap sees them."""

from collections.abc import Mapping
from typing import Any

from eventbus import Prompt
from eventbus._formats.framing import ServerSentEvents
from eventbus._formats.messages import MessagesReply
from eventbus._formats.values import plain
from eventbus._wire.exchange import Exchange
from eventbus.integrations.litellm._call import Attempt


class MessagesAttempt(Attempt):
    """LiteLLM hands over the provider's own body, or its stream's bytes, so the format reads them."""

    def __init__(self, api: str, request: Mapping[str, Any], provider: str | None) -> None:
        self._format = MessagesReply()
        super().__init__(api, request, provider)
        self._exchange = Exchange(self._block, self._model, self._format)
        if self._model.provider == "gcp.vertex_ai":
            self._exchange.host = f"{request.get('vertex_location') or 'unknown'}-aiplatform.googleapis.com"

    def _read_prompt(self, request: Mapping[str, Any]) -> Prompt:
        return self._format.read_prompt(dict(request))

    def finish(self, reply: object) -> None:
        self._exchange.attempt(self._format.read_body, plain(reply))
        self._format.is_over = True
        self.end()

    def follow(self, stream: object) -> None:
        self._exchange.begin_body({}, is_streamed=True, content_type=ServerSentEvents.content_type)

    def read(self, item: object) -> None:
        self._exchange.feed(item) if isinstance(item, bytes) else self._exchange.read_event(plain(item))

    def end(self, error: BaseException | None = None) -> None:
        self._has_ended = True
        self._exchange.end(error) if error else self._exchange.end_of_body()
