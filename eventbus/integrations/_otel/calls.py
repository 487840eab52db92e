"""Exports each paid call, and its usage, once."""

from collections.abc import Sequence

from eventbus import EndSpanEvent, StartSpanEvent
from eventbus._spend.calls import CallEntry, CallReader, CallState
from eventbus._support.fork import new_lock
from eventbus.integrations._otel.conventions import MODEL, OPERATION, STREAM, USAGE, Attributes, Description
from eventbus.integrations._otel.metrics import ModelMetrics

#: A call's note is the usage that was exported for it, which late usage must not repeat.
ExportedCall = CallEntry[dict[str, int]]


class Settlements:
    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        self._reader: CallReader[dict[str, int]] = CallReader()
        self._lock = new_lock()

    def open(self, start: StartSpanEvent, description: Description) -> Description:
        """Return what the call's span should say at its start."""
        with self._lock:
            return _named(self._reader.open(start), description)

    def close(self, end: EndSpanEvent, ending: Description, times: Sequence[int]) -> tuple[ExportedCall, Description]:
        """Record the call's metrics, and return what its span should say. `times` are those of its start and chunks."""
        attributes = ending.attributes
        with self._lock:
            call = self._reader.close(end)
            call.note = usage = _usage_in(attributes)
        if call.state is CallState.REFUSED:
            return call, ending
        if call.state is CallState.COVERED:
            for key in usage:
                del attributes[key]
        elif call.corrects and (before := call.corrects.note):
            attributes |= {key: max(count - before.get(key, 0), 0) for key, count in usage.items()}
        if call.is_withdrawn or call.is_afterwards:
            self._metrics.record_call(attributes, None, ())
            return call, _named(call, ending)
        self._metrics.record_call(attributes, end.duration_ns, times)
        if len(times) > 1:
            attributes[STREAM] = True
            attributes["gen_ai.response.time_to_first_chunk"] = max(times[1] - times[0], 0) / 1e9
        return call, ending


def _named(call: ExportedCall, description: Description) -> Description:
    """Back ends count calls by the operation, which cannot be taken off a span once it has started."""
    role = "wrapper" if call.is_withdrawn else "late_usage" if call.completes else None
    if role is None:
        return description
    attributes = description.attributes
    changes = {OPERATION: role, "eventbus.operation": attributes[OPERATION]}
    return Description(f"{role} {attributes.get(MODEL, '')}".strip(), description.kind, attributes | changes)


def _usage_in(attributes: Attributes) -> dict[str, int]:
    return {key: count for key, count in attributes.items() if key.startswith(USAGE) and isinstance(count, int)}
