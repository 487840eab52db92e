"""The bill that the openai SDK was sent for a framework's call, when the SDK's own adapter is off.

Frameworks keep two or three counts of a reply's usage and drop the rest, such as the provider's own cost.
"""

import functools
import json
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import attrs

from eventbus import LlmCompletion, LlmModel, TokenUsage
from eventbus._reading.gateways import with_cost_in_doubt
from eventbus._reading.usage import field_at, openai_usage, reported_cost
from eventbus._reading.values import text_or_none
from eventbus._support.switch import libraries_on, lock
from eventbus.adapters import Patches, contained, read_or

_PARTS = ("cached_tokens", "cache_write_tokens", "reasoning_tokens")
_listening: ContextVar["Bills | None"] = ContextVar("eventbus.overheard_bills", default=None)
# Several adapters share these, so they stay, and lie idle outside an observed call.
_patches = Patches()
_is_tapped = False


class _Bill:
    """Read only if it is asked for, as a framework often keeps the provider's usage itself."""

    def __init__(self, body: object, usage: Any) -> None:
        # A copy, as a framework may change it. And a dict is far quicker than a model to ask for what it lacks.
        self.as_sent = usage.model_dump(warnings=False) if hasattr(usage, "model_dump") else usage
        self.model_id, self.service_tier = (text_or_none(field_at(body, name)) for name in ("model", "service_tier"))

    @functools.cached_property
    def usage(self) -> TokenUsage | None:
        return openai_usage(self.as_sent)

    def is_behind(self, kept: TokenUsage) -> bool:
        is_chat = field_at(self.as_sent, "prompt_tokens") is not None
        names = ("prompt_tokens", "completion_tokens") if is_chat else ("input_tokens", "output_tokens")
        as_sent = tuple(field_at(self.as_sent, name) for name in names)
        return self.usage is not None and _counts(kept) in (as_sent, _counts(self.usage))


class Bills:
    """Those of one call, or of a batch. A call knows its own by the counts that its framework kept."""

    def __init__(self, model: LlmModel) -> None:
        self._model = model
        self._open_calls = 1
        self._bills: dict[object, _Bill] = {}

    def listen(self) -> Self:
        """To the requests that are made in this context from now on."""
        if "openai" in sys.modules and "openai" not in libraries_on():
            _tap()
            _listening.set(self)
        return self

    def __enter__(self) -> Self:
        return self.listen()

    def __exit__(self, *exception: object) -> None:
        self.end_call()

    def add_call(self) -> Self:
        self._open_calls += 1
        return self

    def end_call(self) -> None:
        self._open_calls -= 1

    def _restored(self, reply: LlmCompletion) -> LlmCompletion | None:
        """The reply with what its framework dropped, or None if its bill was not heard."""
        if (own := reply.token_usage) is None:
            return None
        for key, bill in self._bills.copy().items():
            if bill.is_behind(own) and (usage := bill.usage) and self._bills.pop(key, None):
                parts = {name: getattr(usage, name) or getattr(own, name) for name in _PARTS}
                return attrs.evolve(  # type: ignore[misc]
                    reply,
                    token_usage=attrs.evolve(usage, **parts, details={**usage.details, **own.details}),  # type: ignore[misc]
                    model_id=reply.model_id or bill.model_id,
                    service_tier=reply.service_tier or bill.service_tier,
                    reported_cost=reported_cost(bill.as_sent),
                )
        return None

    def completed(self, reply: LlmCompletion) -> LlmCompletion:
        """The reply with its whole bill, or else with a gap where a cost may be lost."""
        return read_or(None, "an openai reply's bill", self._restored, reply) or with_cost_in_doubt(reply, self._model)

    def _note(self, key: object, body: object) -> None:
        body = field_at(body, "response") or body  # a Responses stream's last event
        if usage := field_at(body, "usage"):
            self._bills[key] = _Bill(body, usage)

    def _note_stream(self, decoder: Any) -> None:
        decode, key = decoder.decode, object()

        def observed(line: str) -> Any:
            event = decode(line)
            if event is not None and '_tokens"' in event.data:
                with contained("the usage in an openai stream"):
                    self._note(key, json.loads(event.data))
            return event

        decoder.decode = observed


def _counts(usage: TokenUsage) -> tuple[object, object]:
    return usage.input_tokens, usage.output_tokens


def _tap() -> None:
    global _is_tapped
    if not _is_tapped:
        with lock, contained("the replies of this version of openai"):
            _is_tapped = True
            # Not the methods that the SDK's adapter wraps, which it could then not put back.
            _patches.wrap(sys.modules["openai._response"].BaseAPIResponse, "_parse", _overhearing)
            if legacy := sys.modules.get("openai._legacy_response"):
                _patches.wrap(legacy.LegacyAPIResponse, "_parse", _overhearing)


def _overhearing(parse: Callable[..., Any]) -> Callable[..., Any]:
    def observed(*args: Any, **kwargs: Any) -> Any:
        parsed = parse(*args, **kwargs)
        if (bills := _listening.get()) and bills._open_calls > 0:
            with contained("the usage in an openai reply"):
                if decoder := getattr(parsed, "_decoder", None):
                    bills._note_stream(decoder)
                else:
                    bills._note(object(), parsed)
        return parsed

    return observed
