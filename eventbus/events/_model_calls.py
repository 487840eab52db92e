"""Paid calls that generate no text, and one view of every paid call."""

from decimal import Decimal
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

import attrs

from eventbus._core.by_hand import note_end, note_start
from eventbus._core.event import Event
from eventbus._records.annotations import SPARSE, Accepts, Convert, Public, copy_container
from eventbus._records.bundled import bundled
from eventbus.events._base import EndSpanEvent, Flag, StartSpanEvent
from eventbus.events._llm import LlmGenerationRequestEvent, LlmGenerationResponseEvent, LlmModel
from eventbus.events._usage import OptionalDollars, TokenUsage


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
