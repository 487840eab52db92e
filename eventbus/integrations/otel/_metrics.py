"""The GenAI client histograms, and our counters of dollars, of what the dollars lack, of tool calls and of refusals."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from opentelemetry import metrics

from eventbus._spend.calls import CallCost, value_under
from eventbus._spend.stats import OTHER
from eventbus._support.fork import new_lock
from eventbus._support.log import Once, warn
from eventbus.integrations.otel._conventions import MODEL, OPERATION, PROVIDER, TOOL, USAGE, Attributes

_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]
_DIMENSIONS = (OPERATION, PROVIDER, MODEL, "gen_ai.response.model")
# A client can choose a model's name or a tag, and a back end keeps each label's value for as long as its series.
_MAX_CHARACTERS = 200


class _Instruments:
    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        meter = metrics.get_meter("eventbus", meter_provider=provider)

        def histogram(name: str, unit: str, description: str) -> metrics.Histogram:
            buckets = _SECOND_BUCKETS if unit == "s" else _TOKEN_BUCKETS
            name = f"gen_ai.client.{name}"
            return meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets)

        self.tokens = histogram("token.usage", "{token}", "Tokens that a model call used")
        self.duration = histogram("operation.duration", "s", "How long a model call took")
        self.first_chunk = histogram("operation.time_to_first_chunk", "s", "The wait for a stream's first chunk")
        self.later_chunk = histogram("operation.time_per_output_chunk", "s", "The wait for each later chunk")
        self.cost = meter.create_counter("eventbus.cost", "{USD}", "US dollars for paid calls and charges")
        self.unpriced = meter.create_counter("eventbus.unpriced_calls", "{call}", "Paid calls with a partial cost")
        self.tool_calls = meter.create_counter("eventbus.tool_calls", "{call}", "Tool calls that ended")
        self.refusals = meter.create_counter("eventbus.refusals", "{span}", "Spans that a guard refused")


# Shared, because until a global provider is set the API keeps every meter that it hands out.
_global_instruments = functools.cache(lambda: _Instruments(None))


class Metrics:
    """One listener's metrics. They are read from the attributes of spans, so that labels obey the masking policy."""

    def __init__(self, provider: metrics.MeterProvider | None, tag_prefixes: Iterable[str], max_values: int) -> None:
        prefixes = [tag_prefixes] if isinstance(tag_prefixes, str) else list(tag_prefixes)
        if not all(isinstance(prefix, str) and prefix.removesuffix(":") for prefix in prefixes):
            raise TypeError('tag_prefixes is a list of names, as in ["tenant"] for the tag "tenant:acme"')
        self._provider = provider
        self._instruments = _Instruments(provider) if provider else _global_instruments()
        self._prefixes = {f"tag.{name}": f"{name}:" for name in (prefix.removesuffix(":") for prefix in prefixes)}
        self._max_values = max_values
        self._values: dict[str, set[str]] = {}
        self._lock = new_lock()
        self._is_first = Once()

    @property
    def is_on(self) -> bool:
        """False while the provider is one of the API's own, which record nothing. A global one may be set later."""
        return not type(self._provider or metrics.get_meter_provider()).__module__.startswith("opentelemetry.metrics")

    def record_call(self, attributes: Attributes, duration_ns: int | None, times: Sequence[int]) -> None:
        """`times` are those of the call's start and of its chunks."""
        dimensions = {key: attributes[key] for key in _DIMENSIONS if key in attributes}
        for kind in ("input", "output"):
            if isinstance(count := attributes.get(f"{USAGE}{kind}_tokens"), int):
                self._instruments.tokens.record(count, {**dimensions, "gen_ai.token.type": kind})
        if isinstance(duration_ns, int):
            failure = {"error.type": attributes["error.type"]} if "error.type" in attributes else {}
            self._instruments.duration.record(duration_ns / 1e9, dimensions | failure)
        histogram = self._instruments.first_chunk
        for earlier, later in itertools.pairwise(times):
            histogram.record((later - earlier) / 1e9 if later > earlier else 0.0, dimensions)
            histogram = self._instruments.later_chunk

    def count_bill(self, bill: CallCost, attributes: Attributes) -> None:
        labels = self._labels(attributes, OPERATION, PROVIDER, MODEL)
        if bill.cost is not None:
            self._instruments.cost.add(max(float(bill.cost), 0.0), labels)  # a counter cannot go down
        if bill.is_partial:
            has_usage = bill.usage is not None and bill.usage.total_tokens is not None
            lacks = "part" if bill.cost is not None else "price" if has_usage else "usage"
            self._instruments.unpriced.add(1, labels | {"eventbus.lacks": lacks})

    def count_tool_call(self, attributes: Attributes) -> None:
        self._instruments.tool_calls.add(1, self._labels(attributes, TOOL, "eventbus.outcome"))

    def count_refusal(self, attributes: Attributes) -> None:
        self._instruments.refusals.add(1, self._labels(attributes, "eventbus.stopped_by", OPERATION, PROVIDER, MODEL))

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
