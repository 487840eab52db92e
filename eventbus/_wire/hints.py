"""Word to the wire that several requests are tries of one call. An SDK's adapter gives it, and reads nothing itself."""

from collections.abc import Container
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from eventbus import RunStopped
from eventbus._wire.exchange import Exchange, without_url


class SdkCall(NamedTuple):
    """What an SDK knows of a call. Its requests are heard even where the rest of the wire is not."""

    #: The SDK's top module. Its own exceptions quote no URL, so a span may end with them.
    library: str
    #: The provider, unless the host is a known one's.
    provider: str
    #: The host whose API the SDK speaks, and the end of the request's path.
    home: str
    path: str
    #: The call's arguments, for a body that is a form, or that lacks the model because the URL has it.
    fields: dict[str, Any]
    #: Whether the SDK takes the reply for server-sent events, whatever the server calls it.
    is_stream: bool = False
    #: The tools that the SDK itself runs, in spans.
    spanned_tools: Container[str] = ()
    #: The piece that finishes a reply is held until the stream has ended. Usage may follow it, and the library runs
    #: tools as soon as it sees it, by when a budget must know what the reply cost.
    holds_last_piece: bool = False


class OneCall:
    """A `with` block around a client's loop of retries or redirects. The span stays open until it is left."""

    exchange: Exchange | None = None
    #: A client takes a refusal for a lost connection, and tries again. It then gets the same refusal.
    refusal: RunStopped | None = None

    def __init__(self, sdk: SdkCall | None = None) -> None:
        self.sdk = sdk

    def __enter__(self) -> Self:
        self._outer = one_call_var.get()
        one_call_var.set(self)
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (exchange := self._leave(error)) and error is None:
            exchange.judge()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (exchange := self._leave(error)) and error is None:
            await exchange.judge_async()

    def _leave(self, error: BaseException | None) -> Exchange | None:
        if one_call_var.get() is self:  # not so when an abandoned coroutine is closed in another context
            one_call_var.set(self._outer)
        exchange, self.exchange, self.refusal = self.exchange, None, None
        if exchange:
            is_the_sdks = self.sdk and type(error).__module__.partition(".")[0] == self.sdk.library
            exchange.let_end(error if is_the_sdks else without_url(error))
        return exchange


one_call_var: ContextVar[OneCall | None] = ContextVar("eventbus.one_call", default=None)
