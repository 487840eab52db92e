"""Assembles a reply from a whole body or from stream events. Each API has a subclass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage
from eventbus.adapters import text_or_none, tool_request

Json = dict[str, Any]


class ReplyFailedError(Exception):
    """The server reported a failure after status 200, and the SDK raised nothing for it."""


class ReplyCutOffError(ConnectionError):
    """The body ended before the reply did, and the SDK raised nothing for it."""


@dataclass
class ToolCallDraft:
    name: str | None = None
    request_id: str | None = None
    fragments: list[str] = field(default_factory=list)
    # The arguments, where they come as an object rather than as fragments of JSON text.
    whole: object = None


@dataclass
class MessageDraft:
    texts: list[str] = field(default_factory=list)
    calls: dict[object, ToolCallDraft] = field(default_factory=dict)
    refusal: list[str] = field(default_factory=list)
    finish_reason: str | None = None

    def message(self) -> Message:
        requests = [
            tool_request(call.name, "".join(call.fragments) or call.whole, call.request_id)
            for call in self.calls.values()
        ]
        extra = {"refusal": "".join(self.refusal)} if self.refusal else None
        return Message("".join(self.texts), "assistant", requests, extra=extra)


class Reply(ABC):
    """The data that it is given is shared with the SDK, and must not be changed."""

    #: Whether `[DONE]`, rather than an event, ends a stream.
    has_done_marker = False

    def __init__(self) -> None:
        self.draft = MessageDraft()
        self.model_id: object = None
        self.response_id: object = None
        self.failure: ReplyFailedError | None = None
        #: The stream's last event has arrived.
        self.is_over = False

    @staticmethod
    @abstractmethod
    def read_messages(request: Json) -> list[Message]:
        """The prompt's messages, from a request's body."""

    @abstractmethod
    def read_body(self, body: Json) -> None: ...

    @abstractmethod
    def read_event(self, event: Json) -> str | None:
        """Return the text that the event adds to the message, if any."""

    @abstractmethod
    def usage(self) -> TokenUsage | None: ...

    def alternatives(self) -> list[MessageDraft]:
        return []

    def is_complete(self) -> bool:
        return self.is_over or self.draft.finish_reason is not None

    def fail(self, error: object) -> None:
        details = [error.get(key) for key in ("code", "type", "message")] if isinstance(error, dict) else [error]
        self.failure = ReplyFailedError(": ".join(str(detail) for detail in details if detail) or "the reply failed")

    def completion(self, usage: TokenUsage | None) -> LlmCompletion:
        others = self.alternatives()
        return LlmCompletion(
            self.draft.message(),
            usage,
            text_or_none(self.draft.finish_reason),
            text_or_none(self.model_id),
            text_or_none(self.response_id),
            [draft.message() for draft in others],
            alternative_finish_reasons=[text_or_none(draft.finish_reason) or "unknown" for draft in others] or None,
        )
