"""Lets code that already has an LLM span claim the SDK request behind it, so that the request counts once."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from eventbus import Event, LlmCompletion, TokenUsage

# Several, when one call starts a batch of spans before it sends their requests.
claims_var: ContextVar[tuple["Claim", ...]] = ContextVar("eventbus.claims", default=())


class Claim:
    """Stands in for the span block of one SDK request. It passes on retries and checks, and keeps the usage."""

    def __init__(self, record: Callable[..., None], check_guards: Callable[[], None]) -> None:
        self.usage: TokenUsage | None = None
        self.check_guards = check_guards
        self._record: Callable[..., None] | None = record
        # Popping this lets exactly one thread take the claim.
        self._untaken = [True]

    @property
    def is_waiting(self) -> bool:
        return bool(self._untaken) and self._record is not None

    def take(self) -> bool:
        try:
            return self._untaken.pop() and self._record is not None
        except IndexError:
            return False

    def close(self) -> None:
        """From now on, a request in this context is somebody else's."""
        self._record = None

    def record(self, event_class: type[Event], /, **fields: Any) -> None:
        if record := self._record:
            record(event_class, **fields)

    def add_chunk(self, text: str) -> None:
        """The span's owner records the chunks."""

    def set_result(self, completion: LlmCompletion) -> None:
        self.usage = completion.token_usage

    def end(self, exception: BaseException | None = None) -> None:
        if exception is not None and self.usage is None:
            self._untaken.append(True)  # the owner may try again


def take_claim() -> Claim | None:
    return next((claim for claim in claims_var.get() if claim.take()), None)
