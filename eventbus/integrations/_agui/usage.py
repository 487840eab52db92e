"""A run's token usage by model. The protocol cannot say "at least", so a count is exact or left out."""

from ag_ui import core as ag

from eventbus import UNMASKED, EndSpanEvent, Event, LlmModel, PaidCall, TokenUsage

# The protocol's name for each count, and ours.
_COUNTS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "total_tokens": "total_tokens",
    "reasoning_tokens": "reasoning_tokens",
    "cached_input_tokens": "cached_tokens",
    "cache_write_input_tokens": "cache_write_tokens",
}


class Usage:
    def __init__(self) -> None:
        #: Each paid call as last heard of, so that an unfinished one has no usage.
        self._calls: dict[str, PaidCall] = {}
        #: The spans whose request has a span of its own, or whose usage came later, by the id of that other span.
        self._replaced: dict[str, str] = {}
        self._late: dict[str, str] = {}

    def add(self, event: Event, call: PaidCall) -> None:
        span = event.span if getattr(event, "owns_span", False) else None
        key = span.span_id if span else event.event_id
        if isinstance(event, EndSpanEvent) and event.refused:
            self._calls.pop(key, None)
        elif span or isinstance(event, EndSpanEvent):
            self._calls[key] = call
        if replaces := getattr(event, "replaces", None):
            (self._late if getattr(event, "already_spent", False) else self._replaced)[key] = replaces

    def describe(self) -> list[ag.TokenUsage] | None:
        exact: dict[LlmModel, dict[str, int]] = {}
        for call in self._counted():
            so_far = exact.get(call.model, dict.fromkeys(_COUNTS, 0))
            exact[call.model] = {
                name: total + count
                for name, total in so_far.items()
                if isinstance(count := getattr(call.token_usage, _COUNTS[name], None), int)
            }
        described = [
            ag.TokenUsage(
                provider=UNMASKED.apply(llm.provider),
                model=UNMASKED.apply(llm.model_id),
                # The protocol refuses what JavaScript cannot count, and a bad figure must not end the stream.
                **{name: count for name, count in counts.items() if 0 <= count < 2**53},
            )
            for llm, counts in exact.items()
        ]
        return described or None

    def _counted(self) -> list[PaidCall]:
        """Without the spans that stand for a request which another span reports."""
        totals = {key: _total(call.token_usage) for key, call in self._calls.items()}
        left_out = {key for key in self._replaced.values() if not totals.get(key)}
        left_out |= {
            key for late, key in self._late.items() if totals.get(key) is None and totals.get(late) is not None
        }
        calls = [call for key, call in self._calls.items() if key not in left_out]
        # A call that used nothing names no parts, which must not make those of the model's other calls unknown.
        in_use = {call.model for call in calls if _total(call.token_usage) != 0}
        return [call for call in calls if _total(call.token_usage) != 0 or call.model not in in_use]


def _total(usage: TokenUsage | None) -> int | None:
    return getattr(usage, "total_tokens", None)
