"""One run as server-sent events, from RUN_STARTED to RUN_FINISHED or RUN_ERROR."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from eventbus import UNMASKED, EventStream, MaskingPolicy
from eventbus._support.log import log_failure
from eventbus._text.describe import unless_masked
from eventbus.integrations._web.watch import note_run_ending
from eventbus.integrations.agui._endings import describe_error, outcome_of, stop_in
from eventbus.integrations.agui._translator import Translator
from eventbus.integrations.agui._wire import Wire


async def encode_run(stream: EventStream, ids: dict[str, str], masking: MaskingPolicy) -> AsyncGenerator[str, None]:
    wire, encode = Wire(), EventEncoder().encode
    translator = Translator(wire, masking)
    outcome, error = "ok", None
    async with stream:
        wire.timestamp = time.time_ns() // 1_000_000
        wire.write(ag.RunStartedEvent, None, protocol_version=ag.PROTOCOL_VERSION, **ids)
        yield encode(*wire.take())
        while True:
            try:
                event = await anext(stream)
            except StopAsyncIteration:
                break
            # A tool's sys.exit() is the run's failure. Raised in a task, it would stop the server's loop.
            except (Exception, BaseExceptionGroup, SystemExit, asyncio.CancelledError) as raised:
                if isinstance(raised, asyncio.CancelledError) and _reader_is_cancelled():
                    raise
                outcome, error = outcome_of(raised), raised
                break
            translator.add(event)
            for translated in wire.take():
                yield encode(translated)

    stopped_by = stop_in(error) if error else translator.stopped_by
    if stopped_by and outcome == "ok":
        outcome = "cancelled"
    wire.timestamp = time.time_ns() // 1_000_000
    wire.end_all_in(wire.run)
    note_run_ending(error)
    # What was dropped may have held usage.
    usage = None if stream.dropped else translator.usage.describe()
    # The protocol's cancelled outcome has no field for a reason.
    last = {"usage": usage, "metadata": {"stopped_by": UNMASKED.apply(stopped_by)} if stopped_by else None}
    if stream.dropped:
        wire.write(ag.CustomEvent, name="events_dropped", value={"count": stream.dropped})
    if outcome == "error":
        # The response goes on to end normally, so the server's own log would never show this.
        log_failure("An AG-UI run failed.", error=error)
        wire.write(ag.RunErrorEvent, None, **last, **describe_error(error, outcome, masking))
    else:
        result = None if outcome == "cancelled" else unless_masked(masking.apply(stream.output, "output"))
        ending = _ending(outcome, translator.interrupts)
        wire.write(ag.RunFinishedEvent, None, result=result, outcome=ending, **last, **ids)
    for translated in wire.take():
        yield encode(translated)


def _reader_is_cancelled() -> bool:
    """As opposed to the work, whose cancellation the stream raises like any other failure."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _ending(outcome: str, interrupts: list[ag.Interrupt]) -> object:
    if outcome == "cancelled":
        return ag.RunFinishedCancelledOutcome()
    # A framework may catch the pause itself, and return as usual.
    if outcome == "interrupted" or interrupts:
        return ag.RunFinishedInterruptOutcome(
            interrupts=interrupts or [ag.Interrupt(id=str(uuid.uuid4()), reason="interrupted")]
        )
    return ag.RunFinishedSuccessOutcome()
