"""Streams a run to a browser in the AG-UI protocol."""

import uuid
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from eventbus import MASKED, UNMASKED, EventStream, MaskingPolicy
from eventbus._records.masking.policy import check_masking
from eventbus._support.optional import require

require("ag_ui.core", "ag-ui-protocol", "Streaming AG-UI events")

from eventbus.integrations.agui._run import encode_run  # noqa: E402

if TYPE_CHECKING:
    from starlette.responses import StreamingResponse

__all__ = ["agui_response", "agui_stream"]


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
    return encode_run(stream, ids, masking)


def agui_response(
    stream: EventStream, *, thread_id: str | None = None, run_id: str | None = None, masking: MaskingPolicy = MASKED
) -> "StreamingResponse":
    """`agui_stream` as a response for FastAPI or Starlette. A client that disconnects cancels the run."""
    require("starlette.responses", "starlette", "agui_response")
    from eventbus.integrations.agui._response import RunResponse

    return RunResponse(agui_stream(stream, thread_id=thread_id, run_id=run_id, masking=masking))
