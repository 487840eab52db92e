"""Calls that generate text, and the parsing of their replies."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import attrs

from eventbus._core.by_hand import note_end, note_start
from eventbus._core.event import Event
from eventbus._records.annotations import SPARSE, Accepts, Convert, Copied, Public, copy_sequence
from eventbus._records.bundled import bundled, trusted
from eventbus._records.masking.policy import Withheld
from eventbus._records.record import Payload
from eventbus.events._base import EndSpanEvent, Flag, StartSpanEvent
from eventbus.events._messages import Message, MessagesField, text_of
from eventbus.events._tools import Tool, ToolRequest
from eventbus.events._usage import OptionalDollars, TokenUsage


def _as_tuples(value: object) -> object:
    """JSON has only lists, and an event that is read back must equal the one that was written."""
    return tuple(tuple(item) if type(item) is list else item for item in value) if type(value) is list else value


@bundled
class LlmModel(Payload):
    """A model. `provider` is a name such as "openai" or "anthropic"."""

    model_id: Public[str]
    provider: Public[str | None] = None


def _as_messages(value: object) -> object:
    if isinstance(value, str):
        return value  # Prompt._complete wraps it, once it has seen that this is plain text
    return copy_sequence(
        [value] if type(value) is not list and isinstance(value, Message | Mapping) else value, Message._coerce
    )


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
    if type(value) is str:
        return trusted(Message, {"content": value, "role": "assistant"})
    if isinstance(value, Message):
        return value
    return (
        Message._coerce({"role": "assistant", **value}) if isinstance(value, Mapping) else Message(value, "assistant")
    )


@bundled
class LlmCompletion(Payload):
    """A model's reply. `model_id` is the model that the provider says answered; `alternatives` are further choices.

    `reported_cost` is the provider's own figure, and `hosted_tool_calls` are those that the provider ran itself.
    `provider_reply` is what the provider needs to take the reply again, such as its signatures.
    """

    message: Annotated[Accepts[Message], Convert(_as_reply)]
    token_usage: Public[Accepts[TokenUsage | None]] = attrs.field(default=None)
    finish_reason: Public[str | None] = None
    model_id: Annotated[Public[str | None], SPARSE] = None
    response_id: Annotated[Public[str | None], SPARSE] = None
    alternatives: MessagesField = attrs.field(default=())
    service_tier: Annotated[Public[str | None], SPARSE] = None
    reported_cost: OptionalDollars = attrs.field(default=None)
    reasoning: Annotated[str | None, SPARSE] = None
    hosted_tool_calls: Annotated[Accepts[tuple[ToolRequest, ...] | None], SPARSE] = attrs.field(default=None)
    alternative_finish_reasons: Annotated[Public[Accepts[tuple[str, ...] | None]], SPARSE] = attrs.field(default=None)
    cache_miss_reason: Annotated[Public[str | None], SPARSE] = None
    provider_reply: Annotated[Mapping[str, Any] | None, SPARSE] = None

    _traced_whole: ClassVar[bool] = True

    @classmethod
    def _from_mapping(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**fields) if "message" in fields else cls(fields)

    def __str__(self) -> str:
        return str(self.message)


@bundled
class LlmGenerationRequestEvent(StartSpanEvent):
    """A model is about to be called. A span fills in the prompt's size in bytes and the request's output cap.

    `replaces` is the id of an enclosing model span that stands for this same request, and so is no call of its own.
    `continues` is the span id of the call whose reply this request carries. The first `kept_messages` messages are
    that call's too, and `new_parts` has the part, the bytes of text and the number of media of each later one.
    """

    llm: Accepts[LlmModel]
    prompt: Accepts[Prompt]
    input_size: Annotated[Public[int | None], SPARSE] = None
    max_output_tokens: Annotated[Public[int | None], SPARSE] = None
    replaces: Annotated[Public[str | None], SPARSE] = None
    continues: Annotated[Public[str | None], SPARSE] = None
    differs_in: Annotated[Public[str | None], SPARSE] = None
    kept_messages: Annotated[Public[int | None], SPARSE] = None
    new_parts: Annotated[Public[Any], SPARSE, Convert(_as_tuples)] = None
    tools_size: Annotated[Public[int | None], SPARSE] = None
    asks_for_cache: Flag = None
    replayed: Flag = None

    _on_record: ClassVar[Any] = note_start


@bundled
class LlmGenerationResponseEvent(EndSpanEvent):
    """A model call ended. Its usage appears on no other event, so sums cannot count it twice.

    `chunk_count` is how many chunks its span had, heard or not, and None if it had none.
    """

    llm: Accepts[LlmModel]
    completion: Accepts[LlmCompletion]
    chunk_count: Annotated[Public[int | None], SPARSE] = None
    replayed: Flag = None

    _on_record: ClassVar[Any] = note_end


@bundled
class LlmOutputParsedEvent(Event):
    """What was parsed out of a model's reply."""

    output: Copied


@bundled
class LlmOutputParseErrorEvent(Event):
    """A model's reply, or a tool call's arguments, could not be parsed."""

    text: str
    exception: BaseException
