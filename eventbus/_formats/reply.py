"""The base of every format: it reads a request, assembles the reply from a body or from events, and writes one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eventbus import LlmCompletion, LlmModel, Message, Prompt, TokenUsage, Tool, ToolRequest, llm_span
from eventbus._formats.framing import Framing, ServerSentEvents
from eventbus._formats.values import read_or, settings_of, text_or_none, tool_request, tools_of

Json = dict[str, Any]


class ReplyFailedError(Exception):
    """The server reported a failure after status 200, and the SDK raised nothing for it."""


class ReplyCutOffError(ConnectionError):
    """The body ended before the reply did, and the SDK raised nothing for it."""


class Share(NamedTuple):
    """Another model's part in a reply, which the reply's own usage leaves out."""

    operation: str
    model_id: object
    usage: TokenUsage | None


@dataclass
class ToolCallDraft:
    name: str | None = None
    request_id: str | None = None
    fragments: list[str] = field(default_factory=list)
    # The arguments, where they come as an object rather than as fragments of JSON text.
    whole: object = None
    #: The provider runs it, not the client.
    is_hosted: bool = False

    @property
    def arguments(self) -> object:
        return "".join(self.fragments) or self.whole


@dataclass
class MessageDraft:
    texts: list[str] = field(default_factory=list)
    calls: dict[object, ToolCallDraft] = field(default_factory=dict)
    refusal: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    finish_reason: str | None = None

    def message(self) -> Message:
        extra = {"refusal": "".join(self.refusal)} if self.refusal else None
        return Message("".join(self.texts), "assistant", self.requests(hosted=False), extra=extra)

    def requests(self, *, hosted: bool) -> list[ToolRequest]:
        calls = [call for call in self.calls.values() if call.is_hosted == hosted]
        return [tool_request(call.name, call.arguments, call.request_id) for call in calls]


class Reply(ABC):
    """One request's reply. The data that it is given may be an SDK's own, so it changes none of it."""

    #: The word for the call in its events.
    operation = "chat"
    #: How a stream of this format divides into events.
    framing: type[Framing] = ServerSentEvents
    #: Whether `[DONE]`, rather than an event, ends a stream.
    has_done_marker = False
    #: Whether a body that is not a stream of events is wanted only for its size.
    is_opaque = False

    def __init__(self) -> None:
        self.draft = MessageDraft()
        self.model_id: object = None
        self.response_id: object = None
        self.failure: ReplyFailedError | None = None
        #: The stream's last event has arrived.
        self.is_over = False

    def open_block(self, model: LlmModel, request: Json) -> Any:
        """The span block for this request, not yet started."""
        return llm_span(model, self.read_prompt(request))

    def read_prompt(self, request: Json) -> Prompt:
        messages: list[Message] = read_or([], "a request's messages", self.read_messages, request)
        tools: list[Tool] = read_or([], "a request's tools", self.read_tools, request)
        return Prompt(messages, tools, read_or(None, "a request's settings", self.read_settings, request))

    def read_tools(self, request: Json) -> list[Tool]:
        return tools_of(request)

    def read_settings(self, request: Json) -> Json | None:
        return settings_of(request)

    def read_messages(self, request: Json) -> list[Message]:
        """The prompt's messages, from a request's body."""
        return []

    def read_headers(self, headers: Mapping[str, str]) -> None:  # noqa: B027
        """Take what a response's headers say of the bill."""

    def read_plain(self, content: bytes) -> bool:
        """Read a body that is not JSON, or return False if this API gives none."""
        return False

    def read_size(self, size: int) -> None:  # noqa: B027
        """Take the size of an opaque body."""

    @abstractmethod
    def read_body(self, body: Json) -> None: ...

    @abstractmethod
    def read_event(self, event: Json) -> str | None:
        """Return the text that the event adds to the message, if any."""

    @abstractmethod
    def completion(self) -> LlmCompletion:
        """The reply, as far as it has arrived."""

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        """The whole body that answers a request. Raises `NotImplementedError` in a format that has no writer."""
        raise NotImplementedError

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        """The same answer as the documents of a stream."""
        raise NotImplementedError

    def write_headers(self, reply: LlmCompletion) -> dict[str, str]:
        return {}

    def shares(self) -> list[Share]:
        return []

    def report(self, block: Any, completion: LlmCompletion) -> None:
        """Give the block its result, just before it ends."""
        block.set_result(completion)

    def is_complete(self) -> bool:
        return self.is_over or self.draft.finish_reason is not None

    def fail(self, error: object) -> None:
        details = [error.get(key) for key in ("code", "type", "message")] if isinstance(error, dict) else [error]
        self.failure = ReplyFailedError(": ".join(str(detail) for detail in details if detail) or "the reply failed")

    def _add_text(self, text: str | None) -> str | None:
        if text:
            self.draft.texts.append("" + text)  # which raises now for what is no text, rather than at the end
        return text

    def _drafted(self, usage: TokenUsage | None, **fields: Any) -> LlmCompletion:
        drafted: dict[str, Any] = {
            "finish_reason": text_or_none(self.draft.finish_reason),
            "model_id": text_or_none(self.model_id),
            "response_id": text_or_none(self.response_id),
            "reasoning": "".join(filter(text_or_none, self.draft.reasoning)) or None,
            "hosted_tool_calls": self.draft.requests(hosted=True) or None,
        }
        return LlmCompletion(self.draft.message(), usage, **drafted | fields)


def read_each(read: Callable[[Any], list[Message]], items: Iterable[object]) -> list[Message]:
    """An item of a prompt that cannot be read costs only itself."""
    unreadable: list[Message] = []
    return [message for item in items for message in read_or(unreadable, "a request's message", read, item)]
