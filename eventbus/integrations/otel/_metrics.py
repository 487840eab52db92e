"""The GenAI client histograms, and the meter that they share with our counters."""

import itertools
from collections.abc import Iterable, Sequence

from opentelemetry import metrics

from eventbus import EndSpanEvent, StartSpanEvent
from eventbus._spend.calls import BilledCall, Biller, CallCost, CallState, value_under
from eventbus._spend.prices import Prices
from eventbus._spend.stats import OTHER
from eventbus._support.fork import new_lock
from eventbus._support.log import Once, warn
from eventbus.integrations.otel._conventions import (
    COUNTS,
    MODEL,
    OPERATION,
    PROVIDER,
    STREAM,
    TOOL,
    USAGE,
    Attributes,
    Description,
)

_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]
_DIMENSIONS = (OPERATION, PROVIDER, MODEL, "gen_ai.response.model")
_TOKEN_TYPES = (("input", USAGE + "input_tokens"), ("output", USAGE + "output_tokens"))


class ModelMetrics:
    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        meter = metrics.get_meter("eventbus", meter_provider=provider)
        self._provider = provider
        self.counters = Counters(meter)

        def seconds(name: str, description: str) -> metrics.Histogram:
            return meter.create_histogram(
                f"gen_ai.client.operation.{name}", "s", description, explicit_bucket_boundaries_advisory=_SECOND_BUCKETS
            )

        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Tokens that a model call used",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self._duration = seconds("duration", "How long a model call took")
        self._first_chunk = seconds("time_to_first_chunk", "The wait for a streamed reply's first chunk")
        self._later_chunk = seconds("time_per_output_chunk", "The wait for each later chunk")

    @property
    def is_on(self) -> bool:
        """False while the provider is one of the API's own, which record nothing. A global one may be set later."""
        return not type(self._provider or metrics.get_meter_provider()).__module__.startswith("opentelemetry.metrics")

    def record_call(self, attributes: Attributes, duration_ns: int | None, times: Sequence[int]) -> None:
        """`times` are those of the call's start and of its chunks."""
        dimensions = {key: attributes[key] for key in _DIMENSIONS if key in attributes}
        for kind, key in _TOKEN_TYPES:
            if isinstance(count := attributes.get(key), int):
                self._tokens.record(count, {**dimensions, "gen_ai.token.type": kind})
        if isinstance(duration_ns, int):
            failure = {"error.type": attributes["error.type"]} if "error.type" in attributes else {}
            self._duration.record(duration_ns / 1e9, dimensions | failure)
        histogram = self._first_chunk
        for earlier, later in itertools.pairwise(times):
            histogram.record((later - earlier) / 1e9 if later > earlier else 0.0, dimensions)
            histogram = self._later_chunk


# A client can choose a model's name or a tag, and a back end keeps each label's value for as long as its series.
_MAX_CHARACTERS = 200


class Counters:
    def __init__(self, meter: metrics.Meter) -> None:
        self.cost = meter.create_counter("eventbus.cost", "{USD}", "US dollars for paid calls and charges")
        self.unpriced = meter.create_counter(
            "eventbus.unpriced_calls", "{call}", "Paid calls that eventbus.cost lacks, in whole or in part"
        )
        self.tool_calls = meter.create_counter("eventbus.tool_calls", "{call}", "Tool calls that ended")
        self.refusals = meter.create_counter("eventbus.refusals", "{span}", "Spans that a guard refused")


class Counting:
    """One listener's counts. It reads the attributes of spans, so that labels obey the masking policy."""

    def __init__(self, counters: Counters, tag_prefixes: Iterable[str], max_values: int) -> None:
        prefixes = [tag_prefixes] if isinstance(tag_prefixes, str) else list(tag_prefixes)
        if not all(isinstance(prefix, str) and prefix.removesuffix(":") for prefix in prefixes):
            raise TypeError('tag_prefixes is a list of names, as in ["tenant"] for the tag "tenant:acme"')
        self._counters = counters
        self._prefixes = {f"tag.{name}": f"{name}:" for name in (prefix.removesuffix(":") for prefix in prefixes)}
        self._max_values = max_values
        self._values: dict[str, set[str]] = {}
        self._lock = new_lock()
        self._is_first = Once()

    def count_bill(self, bill: CallCost, attributes: Attributes) -> None:
        labels = self._labels(attributes, OPERATION, PROVIDER, MODEL)
        if bill.cost is not None:
            self._counters.cost.add(max(float(bill.cost), 0.0), labels)  # a counter cannot go down
        if bill.is_partial:
            has_usage = bill.usage is not None and bill.usage.total_tokens is not None
            lacks = "part" if bill.cost is not None else "price" if has_usage else "usage"
            self._counters.unpriced.add(1, labels | {"eventbus.lacks": lacks})

    def count_tool_call(self, attributes: Attributes) -> None:
        self._counters.tool_calls.add(1, self._labels(attributes, TOOL, "eventbus.outcome"))

    def count_refusal(self, attributes: Attributes) -> None:
        self._counters.refusals.add(1, self._labels(attributes, "eventbus.stopped_by", OPERATION, PROVIDER, MODEL))

    def _labels(self, attributes: Attributes, *keys: str) -> dict[str, str]:
        """An absent label is empty, since Prometheus wants all of a metric's series to have the same ones."""
        tags = given if isinstance(given := attributes.get("eventbus.tags"), list) else ()
        labels = {key: attributes.get(key) for key in keys}
        labels |= {key: value_under(prefix, tags, ()) for key, prefix in self._prefixes.items()}
        return {key: self._capped(key, str(value)[:_MAX_CHARACTERS]) if value else "" for key, value in labels.items()}

    def _capped(self, key: str, value: str) -> str:
        with self._lock:
            known = self._values.setdefault(key, set())
            if value in known or len(known) < self._max_values:
                known.add(value)
                return value
        if self._is_first(key):
            warn("The label %s has reached max_label_values, so further values are counted as %s.", key, OTHER)
        return OTHER


class Settlements:
    def __init__(self, metrics: ModelMetrics, counting: Counting, prices: Prices) -> None:
        self._metrics, self._counting = metrics, counting
        self._biller = Biller(prices)

    def open(self, start: StartSpanEvent, description: Description) -> Description:
        """Return what the call's span should say at its start."""
        return _named(self._biller.open(start), description)

    def close(self, end: EndSpanEvent, ending: Description, times: Sequence[int]) -> tuple[BilledCall, Description]:
        """Record the call's metrics, and return what its span should say. `times` are those of its start and chunks."""
        attributes = ending.attributes
        call, bill = self._biller.close(end)
        if call.state is CallState.REFUSED:
            return call, ending
        if call.state is CallState.COVERED or call.corrects:
            _keep_only_the_usage_of(bill, attributes)
        if bill:
            _add_cost(bill, attributes)
        is_timed = not (call.is_withdrawn or call.is_afterwards)
        if self._metrics.is_on:
            self._metrics.record_call(attributes, end.duration_ns if is_timed else None, times if is_timed else ())
            if bill:
                self._counting.count_bill(bill, attributes)
        if not is_timed:
            return call, _named(call, ending)
        if len(times) > 1:
            attributes[STREAM] = True
            attributes["gen_ai.response.time_to_first_chunk"] = max(times[1] - times[0], 0) / 1e9
        return call, ending


def _named(call: BilledCall, description: Description) -> Description:
    """Back ends count calls by the operation, which cannot be taken off a span once it has started."""
    role = "wrapper" if call.is_withdrawn else "late_usage" if call.completes else None
    if role is None:
        return description
    attributes = description.attributes
    changes = {OPERATION: role, "eventbus.operation": attributes[OPERATION]}
    return Description(f"{role} {attributes.get(MODEL, '')}".strip(), description.kind, attributes | changes)


def _keep_only_the_usage_of(bill: CallCost | None, attributes: Attributes) -> None:
    """Another span has the rest."""
    for ours, theirs in COUNTS.items():
        if attributes.pop(USAGE + theirs, None) is not None and bill and bill.usage:
            attributes[USAGE + theirs] = getattr(bill.usage, ours)


def _add_cost(bill: CallCost, attributes: Attributes) -> None:
    if bill.cost is not None:
        attributes["eventbus.cost"] = float(bill.cost)
    if bill.is_partial:
        attributes["eventbus.cost_is_partial"] = True
