"""Model calls, their usage, and the parsing of their replies."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeAlias

import attrs

from eventbus._core.event import Event
from eventbus._masking.marker import Withheld
from eventbus._records.annotations import SPARSE, Accepts, Convert, Copied, Public
from eventbus._records.bundled import bundled
from eventbus._records.converters import copy_sequence
from eventbus._records.payload import Payload
from eventbus.events._base import EndSpanEvent, StartSpanEvent
from eventbus.events._messages import Message, MessageLike, MessagesField, text_of
from eventbus.events._tools import Tool


@bundled
class LlmModel(Payload):
    """A model. `provider` is a name such as "openai" or "anthropic"."""

    model_id: Public[str]
    provider: Public[str | None] = None


@bundled
class TokenUsage(Payload):
    """Input includes both cache counts, and output includes reasoning. Unknown is None, never 0."""

    input_tokens: Public[int | None] = None
    output_tokens: Public[int | None] = None
    cached_tokens: Public[int | None] = None
    cache_write_tokens: Public[int | None] = None
    reasoning_tokens: Public[int | None] = None

    _always_flat: ClassVar[bool] = True

    def _complete(self) -> None:
        for name, count in self.__dict__.items():
            if count is not None and count < 0:
                raise ValueError(f"TokenUsage.{name}: a count cannot be negative; use None for unknown")

    @property
    def total_tokens(self) -> int | None:
        """Input plus output, or None unless both are known."""
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "TokenUsage") -> "TokenUsage":
        """Sum what is known. A count stays None only if both sides lack it."""
        if not isinstance(other, TokenUsage):
            return NotImplemented
        pairs = zip(self._values().values(), other._values().values(), strict=True)
        return TokenUsage(*(ours if theirs is None else (ours or 0) + theirs for ours, theirs in pairs))


def _as_messages(value: object) -> object:
    if isinstance(value, str):
        return value  # Prompt._complete wraps it, once it has seen that this is plain text
    return copy_sequence([value] if isinstance(value, Message | Mapping) else value, Message._coerce)


@bundled
class Prompt(Payload):
    """What a model is sent. A bare string is plain text, and a list of messages is a chat."""

    messages: Annotated[Accepts[tuple[Message, ...]], Convert(_as_messages)]
    tools: Accepts[tuple[Tool, ...]] = attrs.field(default=())
    generation_config: Mapping[str, Any] | None = None
    is_chat: Public[bool] = True

    _traced_whole: ClassVar[bool] = True

    @classmethod
    def _from_mapping(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**fields) if "messages" in fields else cls([fields])

    def _complete(self) -> None:
        given: object = self.messages
        if isinstance(given, str) and not isinstance(given, Withheld):
            self.__dict__.update(messages=(Message(given),), is_chat=False)

    def __str__(self) -> str:
        return text_of(self.messages)


def _as_reply(value: Any) -> Message:
    if isinstance(value, Message):
        return value
    return (
        Message._coerce({"role": "assistant", **value}) if isinstance(value, Mapping) else Message(value, "assistant")
    )


@bundled
class LlmCompletion(Payload):
    """A model's reply. `model_id` is the model that the provider says answered; `alternatives` are further choices."""

    message: Annotated[Accepts[Message], Convert(_as_reply)]
    token_usage: Public[Accepts[TokenUsage | None]] = attrs.field(default=None)
    finish_reason: Public[str | None] = None
    model_id: Annotated[Public[str | None], SPARSE] = None
    response_id: Annotated[Public[str | None], SPARSE] = None
    alternatives: MessagesField = attrs.field(default=())

    _traced_whole: ClassVar[bool] = True

    @classmethod
    def _from_mapping(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**fields) if "message" in fields else cls(fields)

    def __str__(self) -> str:
        return str(self.message)


PromptLike: TypeAlias = Prompt | MessageLike | Sequence[MessageLike]


@bundled
class LlmGenerationRequestEvent(StartSpanEvent):
    """A model is about to be called."""

    llm: Accepts[LlmModel]
    prompt: Accepts[Prompt]


@bundled
class LlmGenerationResponseEvent(EndSpanEvent):
    """A model call ended. Usage appears here and nowhere else, so sums cannot count it twice."""

    llm: Accepts[LlmModel]
    completion: Accepts[LlmCompletion]


@bundled
class LlmOutputParsedEvent(Event):
    """What was parsed out of a model's reply."""

    output: Copied


@bundled
class LlmOutputParseErrorEvent(Event):
    """A model's reply, or a tool call's arguments, could not be parsed."""

    text: str
    exception: BaseException
