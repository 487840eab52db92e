"""The base of every format: it reads a request, assembles the reply from a body or from events, and writes one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eventbus import LlmCompletion, LlmModel, Message, Prompt, TokenUsage, Tool, ToolRequest, llm_span
from eventbus._formats.framing import Framing, ServerSentEvents
from eventbus._formats.values import joined, read_or, settings_of, text_or_none, tool_request, tools_of
from eventbus._formats.writing import as_provider_said, provider_reply

Json = dict[str, Any]
# The finish reasons that mean a failure at Mistral, OpenRouter, Cohere, DeepSeek and Z.ai.
_FAILURES = ("error", "ERROR", "TIMEOUT", "insufficient_system_resource", "network_error")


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
    #: What else the provider said of it, such as a signature.
    others: Json = field(default_factory=dict)

    @property
    def arguments(self) -> object:
        return "".join(self.fragments) or self.whole

    def request(self) -> ToolRequest:
        return tool_request(self.name, self.arguments, self.request_id)


@dataclass
class MessageDraft:
    texts: list[str] = field(default_factory=list)
    calls: dict[object, ToolCallDraft] = field(default_factory=dict)
    refusal: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    #: By a part's place in the reply, what a stream has said of it. Text comes here only when its part ends.
    pieces: dict[object, list[Json]] = field(default_factory=dict)
    _texts_placed: int = 0

    def add_piece(self, place: object, piece: Json) -> None:
        self.pieces.setdefault(place, []).append(piece)

    def end_part(self, place: object) -> None:
        if texts := self.texts[self._texts_placed :]:
            self.add_piece(place, {"text": "".join(texts)})
            self._texts_placed = len(self.texts)

    def parts(self) -> dict[object, Json]:
        """Empty if the stream never said where some text belongs."""
        is_placed = not any(self.texts[self._texts_placed :])
        return {place: joined([{}, *pieces]) for place, pieces in self.pieces.items()} if is_placed else {}

    def message(self) -> Message:
        extra = {"refusal": "".join(self.refusal)} if self.refusal else None
        return Message("".join(self.texts), "assistant", self.requests(hosted=False), extra=extra)

    def requests(self, *, hosted: bool) -> list[ToolRequest]:
        return [call.request() for call in self.calls.values() if call.is_hosted == hosted]


class Reply(ABC):
    """One request's reply. The data that it is given may be an SDK's own, so it changes none of it."""

    #: The word for the call in its events.
    operation = "chat"
    #: The format's name in a `provider_reply`.
    format_name = ""
    #: How a stream of this format divides into events.
    framing: type[Framing] = ServerSentEvents
    #: Bytes that the event which ends a stream has, and its pieces of text have not.
    in_last_event = b""
    #: Whether a body that is not a stream of events is wanted only for its size.
    is_opaque = False
    _usage: TokenUsage | None = None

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

    def read_headers(self, headers: Mapping[str, str]) -> None:
        """Take what a response's headers say of the bill."""

    def read_plain(self, content: bytes) -> bool:
        """Read a body that is not JSON, or return False if this API gives none."""
        return False

    def read_size(self, size: int) -> None:
        """Take the size of an opaque body."""

    def read_body(self, body: Json) -> None:
        """By default, a whole reply has the shape of a stream's last event."""
        self.read_event(body)

    @abstractmethod
    def read_event(self, event: Json) -> str | None:
        """Return the text that the event adds to the message, if any."""

    def completion(self) -> LlmCompletion:
        """The reply, as far as it has arrived."""
        return self._drafted(self._usage)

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

    def _check_ending(self, finish_reason: object, error: object = None) -> None:
        if error or (finish_reason in _FAILURES and not self.failure):
            self.fail(error or f"the reply's finish reason is {finish_reason!r}")

    def _said(self) -> Any:
        """What the provider said that a later request takes back, in the form of a whole reply."""

    def _spell(self, reply: LlmCompletion) -> Any:
        """The same, made from a completion's plain fields."""

    def _to_write(self, reply: LlmCompletion) -> Any:
        return as_provider_said(reply, self.format_name) or self._spell(reply)

    def _with_provider_reply(self, reply: LlmCompletion) -> LlmCompletion:
        def keep() -> LlmCompletion:
            if not (said := self._said()) or said == (spelled := self._spell(reply)) or _is_alike(said, spelled):
                return reply
            return reply._with(provider_reply=provider_reply(reply, self.format_name, said))

        return read_or(reply, "a reply's parts", keep) if self.format_name else reply

    def _add_call(self, place: object, name: Any, call_id: Any, arguments: object, is_hosted: bool = False) -> None:
        self.draft.calls[place] = ToolCallDraft(name, call_id, whole=arguments, is_hosted=is_hosted)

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
        return self._with_provider_reply(LlmCompletion(self.draft.message(), usage, **drafted | fields))


def _is_alike(one: Any, other: Any) -> bool:
    """But for the fields that are null or empty, which some providers send and others leave out."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_is_alike(one.get(name), other.get(name)) for name in one | other)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_alike, one, other))
    return bool(one == other) or (one in (None, []) and other in (None, []))


def read_each(read: Callable[[Any], list[Message]], items: Iterable[object]) -> list[Message]:
    """An item of a prompt that cannot be read costs only itself."""
    unreadable: list[Message] = []
    return [message for item in items for message in read_or(unreadable, "a request's message", read, item)]
