"""The GenAI client histograms."""

from opentelemetry import metrics

from eventbus.integrations._otel.conventions import OPERATION, PROVIDER, Attributes

_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]
_DIMENSIONS = (OPERATION, PROVIDER, "gen_ai.request.model", "gen_ai.response.model")


def dimensions_of(attributes: Attributes) -> Attributes:
    return {key: attributes[key] for key in _DIMENSIONS if key in attributes}


class ModelMetrics:
    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        meter = metrics.get_meter("eventbus", meter_provider=provider)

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

    def record_chunk(self, dimensions: Attributes, seconds: float, *, is_first: bool) -> None:
        (self._first_chunk if is_first else self._later_chunk).record(seconds, dimensions)

    def record_call(self, attributes: Attributes, duration_ns: int | None) -> None:
        dimensions = dimensions_of(attributes)
        for kind in ("input", "output"):
            if isinstance(count := attributes.get(f"gen_ai.usage.{kind}_tokens"), int):
                self._tokens.record(count, {**dimensions, "gen_ai.token.type": kind})
        if isinstance(duration_ns, int):
            failure = {"error.type": attributes["error.type"]} if "error.type" in attributes else {}
            self._duration.record(duration_ns / 1e9, dimensions | failure)
