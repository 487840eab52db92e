"""Streams a run to a browser in the AG-UI protocol."""

import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from eventbus import MASKED, UNMASKED, EventStream, MaskingPolicy
from eventbus._records.masking.policy import check_masking
from eventbus._spans.block import outcome_of
from eventbus._support.log import log_failure
from eventbus._support.patches import require
from eventbus._support.waits import running_task
from eventbus._text import unless_masked
from eventbus.adapters import refusal_in
from eventbus.integrations._web import note_run_ending

require("ag_ui.core", "ag-ui-protocol", "Streaming AG-UI events")

from ag_ui import core as ag  # noqa: E402
from ag_ui.encoder import EventEncoder  # noqa: E402

from eventbus.integrations.agui._translator import Translator, describe_error  # noqa: E402
from eventbus.integrations.agui._wire import Wire  # noqa: E402

if TYPE_CHECKING:
    from starlette.responses import StreamingResponse

__all__ = ["agui_response", "agui_stream"]

# Without these, caches and nginx hold the events back.
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def agui_stream(
    stream: EventStream, *, thread_id: str | None = None, run_id: str | None = None, masking: MaskingPolicy = MASKED
) -> AsyncGenerator[str, None]:
    """Yield what `stream_events` gives as AG-UI server-sent events. Closing the generator cancels the run.

    The assistant's text is sent in clear. Tool arguments, results and error text follow `masking`.
    Ids that are left out are generated.
    """
    if not isinstance(stream, EventStream):
        raise TypeError(f"expected what stream_events(work) returns, not {type(stream).__name__}")
    check_masking(masking)
    ids = {}
    for name, given in (("thread_id", thread_id), ("run_id", run_id)):
        if not isinstance(given, str | None):
            raise TypeError(f"{name} must be a string, not {type(given).__name__}")
        ids[name] = str(uuid.uuid4()) if given is None else UNMASKED.apply(given)
    return _encode_run(stream, ids, masking)


def agui_response(
    stream: EventStream, *, thread_id: str | None = None, run_id: str | None = None, masking: MaskingPolicy = MASKED
) -> "StreamingResponse":
    """`agui_stream` as a response for FastAPI or Starlette. A client that disconnects cancels the run."""
    frames = agui_stream(stream, thread_id=thread_id, run_id=run_id, masking=masking)
    return _response_class()(frames, headers=_HEADERS, media_type="text/event-stream")


@functools.cache
def _response_class() -> "type[StreamingResponse]":
    """Under ASGI 2.4 Starlette notices a disconnect only at its next write, and it never closes a response's body."""
    base = require("starlette.responses", "starlette", "agui_response").StreamingResponse
    return type("RunResponse", (base,), {"__call__": _respond})


async def _respond(response: Any, scope: object, receive: object, send: object) -> None:
    async def send_all() -> None:
        async with contextlib.aclosing(response.body_iterator):
            with contextlib.suppress(OSError):  # the client has left
                await response.stream_response(send)

    tasks = asyncio.ensure_future(send_all()), asyncio.ensure_future(response.listen_for_disconnect(receive))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()
    if response.background is not None:
        await response.background()


async def _encode_run(stream: EventStream, ids: dict[str, str], masking: MaskingPolicy) -> AsyncGenerator[str, None]:
    """One run as server-sent events, from RUN_STARTED to RUN_FINISHED or RUN_ERROR."""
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
                if isinstance(raised, asyncio.CancelledError) and running_task().cancelling():
                    raise  # the reader is cancelled, and not the work
                outcome, error = outcome_of(raised), raised
                break
            translator.add(event)
            for translated in wire.take():
                yield encode(translated)

    stopped_by = getattr(refusal_in(error), "_stopped_by", None) if error else translator.stopped_by
    if stopped_by and outcome == "ok":
        outcome = "cancelled"
    wire.timestamp = time.time_ns() // 1_000_000
    wire.end_all_in(wire.run)
    note_run_ending(error)
    # What was dropped may have held usage.
    usage = None if stream.dropped else translator.usage.describe(masking)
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


def _ending(outcome: str, interrupts: list[ag.Interrupt]) -> object:
    if outcome == "cancelled":
        return ag.RunFinishedCancelledOutcome()
    # A framework may catch the pause itself, and return as usual.
    if outcome == "interrupted" or interrupts:
        interrupts = interrupts or [ag.Interrupt(id=str(uuid.uuid4()), reason="interrupted")]
        return ag.RunFinishedInterruptOutcome(interrupts=interrupts)
    return ag.RunFinishedSuccessOutcome()
