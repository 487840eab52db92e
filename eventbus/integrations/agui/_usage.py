"""A run's token usage by model. The protocol cannot say "at least", so a count is exact or left out."""

from ag_ui import core as ag

from eventbus import UNMASKED, EndSpanEvent, Event, LlmModel, PaidCall, TokenUsage
from eventbus._spend.calls import CallEntry, CallReader, CallState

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
        self._reader: CallReader[None] = CallReader()
        self._calls: dict[str, CallEntry[None]] = {}

    def add(self, event: Event) -> CallEntry[None]:
        """Takes the start or the end of a paid call."""
        call = self._reader.close(event) if isinstance(event, EndSpanEvent) else self._reader.open(event)
        if isinstance(event, EndSpanEvent) or getattr(event, "owns_span", False):  # a start by hand never ends
            self._calls[call.id] = call
        return call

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
        calls = [
            call.bill
            for call in self._calls.values()
            if call.state in (CallState.SETTLED, CallState.UNBILLED)
            or (call.state is CallState.OPEN and not call.is_covered)
        ]
        # A call that used nothing names no parts, which must not make those of the model's other calls unknown.
        in_use = {call.model for call in calls if _total(call.token_usage) != 0}
        return [call for call in calls if _total(call.token_usage) != 0 or call.model not in in_use]


def _total(usage: TokenUsage | None) -> int | None:
    return getattr(usage, "total_tokens", None)
