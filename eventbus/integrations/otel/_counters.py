"""Counters of dollars, of what the dollars lack, of tool calls and of refusals."""

from collections.abc import Iterable

from opentelemetry import metrics

from eventbus._spend.calls import CallCost, value_under
from eventbus._spend.stats import OTHER
from eventbus._support.fork import new_lock
from eventbus._support.log import Once, warn
from eventbus.integrations.otel._conventions import MODEL, OPERATION, PROVIDER, TOOL, Attributes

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
