"""The two ends of every span."""

from typing import Annotated, ClassVar, TypeAlias

from eventbus._core.errors import Outcome
from eventbus._core.event import Event
from eventbus._records.annotations import SPARSE, Public
from eventbus._records.bundled import bundled

#: True or None, so that tracing dicts have the key only where it holds.
Flag: TypeAlias = Annotated[Public[bool | None], SPARSE]


@bundled
class StartSpanEvent(Event):
    """Some work began. `owns_span` is false when it was recorded by hand: `span` then only encloses it."""

    owns_span: Public[bool] = False

    _refusable: ClassVar[bool] = True


@bundled
class EndSpanEvent(Event):
    """Some work ended. `refused` means that a guard stopped it before it began, and `stopped_by` names the guard."""

    outcome: Public[Outcome] = "ok"
    exception: BaseException | None = None
    duration_ns: Public[int | None] = None
    refused: Public[bool] = False
    owns_span: Public[bool] = False
    stopped_by: Annotated[Public[str | None], SPARSE] = None
