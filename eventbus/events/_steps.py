"""Steps: any named piece of work, such as a function, a chain or a graph's node."""

from typing import ClassVar

from eventbus._records.annotations import Accepts, Copied, Public
from eventbus._records.bundled import bundled
from eventbus._records.payload import Payload
from eventbus.events._base import EndSpanEvent, StartSpanEvent


@bundled
class Step(Payload):
    """A named piece of work."""

    name: Public[str]


@bundled
class StepResult(Payload):
    """What a step produced, and which branch it chose."""

    outputs: Copied
    branch_name: Public[str | None] = None
    step_type: Public[str | None] = None

    _holds_mapping: ClassVar[bool] = True


@bundled
class StepInvocationStartEvent(StartSpanEvent):
    """A step is about to run."""

    step: Accepts[Step]
    inputs: Copied


@bundled
class StepInvocationResultEvent(EndSpanEvent):
    """A step has returned, failed or been cancelled."""

    step: Accepts[Step]
    step_result: Accepts[StepResult]
