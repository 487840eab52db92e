"""Paid calls: what they use and cost, those that generate text, and those that do not."""

from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias

import attrs

from eventbus._core.by_hand import note_end, note_start
from eventbus._core.event import Event
from eventbus._records.annotations import (
    SPARSE,
    Accepts,
    Convert,
    Copied,
    Public,
    copy_container,
    copy_sequence,
    wrong_type,
)
from eventbus._records.bundled import bundled, trusted
from eventbus._records.masking.values import Withheld
from eventbus._records.record import EMPTY, FrozenDict, Payload
from eventbus.events._base import EndSpanEvent, Flag, StartSpanEvent
from eventbus.events._messages import Message, MessagesField, Tool, ToolRequest, text_of

_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")
# Far past any real amount, and it keeps a made-up exponent from costing minutes of arithmetic.
_MAX_DOLLARS = 10**15


def _as_details(value: object) -> FrozenDict:
    if not isinstance(value, Mapping | None):
        raise wrong_type("a mapping of names to counts", value)
    for name, count in (value or EMPTY).items():
        if type(name) is not str or type(count) not in (int, float) or not 0 <= count < 2**63:
            raise ValueError("expected names with counts of 0 or more, as in {'web_searches': 2}")
    return FrozenDict(value) if value else EMPTY


def _as_dollars(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, Decimal | int | float | str):
        raise wrong_type("a number of US dollars", value)
    try:
        dollars = Decimal(str(value))
        if 0 <= dollars < _MAX_DOLLARS:
            return dollars if dollars.adjusted() > -100 else Decimal(0)
    except ArithmeticError:  # not a number
        pass
    raise ValueError("expected a number of US dollars, 0 or more")


Dollars: TypeAlias = Annotated[Public[Accepts[Decimal]], Convert(_as_dollars)]
OptionalDollars: TypeAlias = Annotated[Public[Accepts[Decimal | None]], Convert(_as_dollars), SPARSE]


@bundled
class TokenUsage(Payload):
    """Input includes both cache counts, and output includes reasoning. Unknown is None, never 0.

    `details` holds further billed quantities under genai-prices' names, such as `web_searches`.
    """

    input_tokens: Public[int | None] = None
    output_tokens: Public[int | None] = None
    cached_tokens: Public[int | None] = None
    cache_write_tokens: Public[int | None] = None
    reasoning_tokens: Public[int | None] = None
    details: Annotated[Public[Accepts[Mapping[str, float]]], Convert(_as_details), SPARSE] = attrs.field(default=EMPTY)

    _always_flat: ClassVar[bool] = True

    def _complete(self) -> None:
        for name, count in self.__dict__.items():
            if type(count) is int and count < 0:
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
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _COUNTS}
        counts = {name: ours if theirs is None else (ours or 0) + theirs for name, (ours, theirs) in pairs.items()}
        details = Counter(self.details)
        details.update(other.details)
        return TokenUsage(**counts, details=details)


@bundled
class ChargeEvent(Event):
    """Any other expense, such as a search API's fee, in US dollars. `name` says what it was for."""

    cost: Dollars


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
    is_one = type(value) is not list and isinstance(value, Message | Mapping)
    return copy_sequence([value] if is_one else value, Message._coerce)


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
    return Message._coerce({"role": "assistant", **(value if isinstance(value, Mapping) else {"content": value})})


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


def _without_bulk(value: Any) -> object:
    """Vectors and media become their size."""
    kind = type(value)
    if issubclass(kind, bytes | bytearray | memoryview):
        return f"[{len(value)} bytes]"
    if kind.__module__ == "numpy" and value.ndim in (1, 2):
        return {"vectors": len(value) if value.ndim == 2 else 1, "dimensions": value.shape[-1]}
    if kind in (list, tuple) and value:
        first = value[0]
        if isinstance(first, float):
            return {"vectors": 1, "dimensions": len(value)}
        if isinstance(size := _without_bulk(first) if first is not value else None, dict) and "dimensions" in size:
            return {"vectors": len(value), "dimensions": size["dimensions"]}
        if type(first) is bytes:
            return list(map(_without_bulk, value))
    return copy_container(value)


_Content: TypeAlias = Annotated[Any, Convert(_without_bulk)]


@bundled
class ModelCallStartEvent(StartSpanEvent):
    """A model is about to do `operation`: "embeddings", "image", "speech", "transcription", or a word of your own.

    With `already_spent` it reports spend that was learned of afterwards, which no guard refuses. `replaces` is the
    id of a model span that stands for this same request.
    """

    operation: Public[str]
    model: Accepts[LlmModel]
    input: _Content = None
    input_size: Annotated[Public[int | None], SPARSE] = None
    max_output_tokens: Annotated[Public[int | None], SPARSE] = None
    replaces: Annotated[Public[str | None], SPARSE] = None
    already_spent: Public[bool] = False
    replayed: Flag = None

    _on_record: ClassVar[Any] = note_start

    @property
    def _refusable(self) -> bool:  # type: ignore[override]
        return not self.already_spent


@bundled
class ModelCallEndEvent(EndSpanEvent):
    """A call that generates no text ended. `model_id` is the model that the provider says answered."""

    operation: Public[str]
    model: Accepts[LlmModel]
    output: _Content = None
    token_usage: Public[Accepts[TokenUsage | None]] = attrs.field(default=None)
    model_id: Annotated[Public[str | None], SPARSE] = None
    service_tier: Annotated[Public[str | None], SPARSE] = None
    reported_cost: OptionalDollars = attrs.field(default=None)
    replayed: Flag = None

    _on_record: ClassVar[Any] = note_end

    def _complete(self) -> None:
        usage = self.token_usage
        if self.operation == "embeddings" and usage and usage.input_tokens is not None and usage.output_tokens is None:
            object.__setattr__(self, "token_usage", usage._with(output_tokens=0))


class PaidCall(NamedTuple):
    """A paid call, of either pair of events. Its start has only the first two fields."""

    #: "chat" for a call that generates text.
    operation: str
    model: LlmModel
    token_usage: TokenUsage | None = None
    #: The model that the provider says answered.
    model_id: str | None = None
    service_tier: str | None = None
    reported_cost: Decimal | None = None


def paid_call(event: Event) -> PaidCall | None:
    """The call that this event starts or ends, or None if it is not a paid call's."""
    if isinstance(event, LlmGenerationResponseEvent):
        bill = event.completion
        return PaidCall("chat", event.llm, bill.token_usage, bill.model_id, bill.service_tier, bill.reported_cost)
    if isinstance(event, LlmGenerationRequestEvent):
        return PaidCall("chat", event.llm)
    if isinstance(event, ModelCallEndEvent):
        return PaidCall(
            event.operation, event.model, event.token_usage, event.model_id, event.service_tier, event.reported_cost
        )
    return PaidCall(event.operation, event.model) if isinstance(event, ModelCallStartEvent) else None
