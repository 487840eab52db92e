"""What is kept of a paid call between its events, so that it and its usage are exported once."""

from eventbus import Event
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock
from eventbus.integrations._otel.conventions import MODEL, OPERATION, STREAM, USAGE, Attributes, Description
from eventbus.integrations._otel.metrics import ModelMetrics

_INPUT, _OUTPUT = USAGE + "input_tokens", USAGE + "output_tokens"


class Call:
    #: Its request has a span of its own.
    is_replaced = False
    #: Another span reports its usage: that one, or one for late usage.
    is_covered = False

    def __init__(self, first_heard: Event, started_at: int) -> None:
        self.replaces: str | None = getattr(first_heard, "replaces", None)
        self.is_afterwards: bool = getattr(first_heard, "already_spent", False)
        #: Its start, then each chunk. The metrics wait for the end, which names the provider that answered.
        self.times = [started_at]

    @property
    def is_late_usage(self) -> bool:
        return self.is_afterwards and self.replaces is not None

    def named(self, description: Description) -> Description:
        """Back ends count calls by the operation, which cannot be taken off a span once it has started."""
        role = "wrapper" if self.is_replaced else "late_usage" if self.is_late_usage else None
        if role is None:
            return description
        attributes = description.attributes
        changes = {OPERATION: role, "eventbus.operation": attributes[OPERATION]}
        return Description(f"{role} {attributes.get(MODEL, '')}".strip(), description.kind, attributes | changes)


class Settlements:
    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        #: By span id, what was exported of a usage that was not whole. Late usage must not repeat it.
        self._partial: Bounded[dict[str, int]] = Bounded(limit=1000)
        self._lock = new_lock()

    def settle(self, call: Call, span_id: str, ending: Description, duration_ns: int | None) -> Description:
        """Record an ended call's metrics, and return what its span should say."""
        attributes = ending.attributes
        is_whole = _INPUT in attributes and (_OUTPUT in attributes or attributes[OPERATION] == "embeddings")
        if call.is_covered and not (is_whole and (attributes[_INPUT] or attributes.get(_OUTPUT))):
            for key in _usage_in(attributes):
                del attributes[key]
        elif call.replaces or not is_whole:
            self._leave_out_repeats(attributes, call.replaces, None if is_whole else span_id)
        if call.is_replaced or call.is_afterwards:
            self._metrics.record_call(attributes, None, ())
            return call.named(ending)
        self._metrics.record_call(attributes, duration_ns, call.times)
        if len(call.times) > 1:
            attributes[STREAM] = True
            attributes["gen_ai.response.time_to_first_chunk"] = max(call.times[1] - call.times[0], 0) / 1e9
        return ending

    def _leave_out_repeats(self, attributes: Attributes, replaces: str | None, remember_as: str | None) -> None:
        usage = _usage_in(attributes)
        with self._lock:
            before = self._partial.pop(replaces, {})
            if remember_as and usage:
                self._partial.add(remember_as, usage)
        attributes |= {key: max(count - before.get(key, 0), 0) for key, count in usage.items()}


def _usage_in(attributes: Attributes) -> dict[str, int]:
    return {key: count for key, count in attributes.items() if key.startswith(USAGE) and isinstance(count, int)}
