"""The requests that go through a provider's batch API.

Each is a call that ends as "queued" when it is encoded, which is while its own run can still refuse it. Its usage
follows as late spend when its result is decoded.
"""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any

from eventbus import LlmCompletion, Prompt, Span, llm_span, model_span
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock
from eventbus.adapters import contained, deferrable, read_or
from eventbus.integrations.pydantic_ai import _payloads

_lock = new_lock()
#: The spans of the requests whose results have yet to be read. Equal requests share a key.
_queued: Bounded[list[Span]] = Bounded()
after_fork(_queued.clear)


def _key(model: Any, request: Any) -> Hashable:
    """A request gets its id only after it is encoded, so it is known by its last message, whose parts have times."""
    last = next(message for message in reversed(request.messages) if message.kind == "request")
    return model.system, model.model_name, hashlib.sha256(repr(last.parts).encode(errors="replace")).digest()


def encoding(model: Any, request: Any) -> Iterator[Any]:
    given = model, request.messages, request.model_settings, request.model_request_parameters, False
    prompt = read_or(Prompt([]), "a request's prompt", _payloads.prompt_of, *given)
    with deferrable(llm_span(_payloads.model_of(model), prompt).as_request()) as block:
        yield None
        block.set_result(LlmCompletion("", finish_reason="queued"))
    with contained("a pydantic-ai batch"):
        key = _key(model, request)
        with _lock:
            _queued.add(key, [*_queued.get(key, ()), block.span])


def decoding(model: Any, result: Any, request: Any) -> Iterator[Any]:
    @contained("the result of a pydantic-ai batch")
    def report(response: Any) -> None:
        key = _key(model, request)
        with _lock:
            spans = _queued.pop(key, None)
            if not spans:  # it was read before, or another process queued it
                return
            if spans[:-1]:
                _queued.add(key, spans[:-1])
        late = model_span(
            "chat", _payloads.model_of(model), already_spent=True, replaces=spans[-1].span_id, parent=spans[-1]
        )
        reply = _payloads.completion_of(response)
        late.set_result(token_usage=reply.token_usage, model_id=reply.model_id, service_tier="batch")
        late.start().end()

    yield report
