"""A run's token usage by model. The protocol cannot say "at least", so a count is exact or left out."""

from ag_ui import core as ag

from eventbus import UNMASKED, LlmGenerationRequestEvent, LlmGenerationResponseEvent, LlmModel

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
        self._exact: dict[LlmModel, dict[str, int]] = {}
        self._unfinished: dict[str | None, LlmModel] = {}

    def start(self, event: LlmGenerationRequestEvent) -> None:
        if event.owns_span and event.span:
            self._unfinished[event.span.span_id] = event.llm

    def end(self, event: LlmGenerationResponseEvent) -> None:
        if event.owns_span and event.span:
            self._unfinished.pop(event.span.span_id, None)
        if not event.refused:
            so_far = self._exact.get(event.llm, dict.fromkeys(_COUNTS, 0))
            self._exact[event.llm] = {
                name: total + count
                for name, total in so_far.items()
                if isinstance(count := getattr(event.completion.token_usage, _COUNTS[name], None), int)
            }

    def describe(self) -> list[ag.TokenUsage] | None:
        unknown: dict[LlmModel, dict[str, int]] = {llm: {} for llm in self._unfinished.values()}
        described = [
            ag.TokenUsage(
                provider=UNMASKED.apply(llm.provider),
                model=UNMASKED.apply(llm.model_id),
                # The protocol refuses what JavaScript cannot count, and a bad figure must not end the stream.
                **{name: count for name, count in counts.items() if 0 <= count < 2**53},
            )
            for llm, counts in (self._exact | unknown).items()
        ]
        return described or None
