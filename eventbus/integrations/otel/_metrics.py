"""The GenAI client histograms, and the meter that they share with our counters."""

import itertools
from collections.abc import Sequence

from opentelemetry import metrics

from eventbus.integrations.otel._conventions import MODEL, OPERATION, PROVIDER, USAGE, Attributes
from eventbus.integrations.otel._counters import Counters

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
