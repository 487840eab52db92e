"""Runs in which several layers see one paid request. Each is one call to "wire", of 100 tokens in and 10 out."""

import eventbus
from eventbus import LlmCompletion, LlmModel, TokenUsage, llm_span, model_span

USAGE, GUESS = TokenUsage(100, 10, cached_tokens=40), TokenUsage(7, 7)
WIRE = LlmModel("wire", "acme")


def begin():
    """What an adapter does at the wire."""
    request = llm_span(WIRE, "hi").as_request().start()
    request.add_chunk("one ")
    return request


def finish(request):
    request.add_chunk("reply")
    request.set_result(LlmCompletion("one reply", USAGE, "stop", reasoning="a thought"))
    request.end()


def joined():
    with llm_span("wire", "hi") as outer:
        finish(begin())
        outer.set_result(LlmCompletion("one reply", GUESS))


def with_a_block_in_between():
    with llm_span("wire", "hi") as outer:
        with eventbus.register_event_listeners([lambda event: None]):
            finish(begin())
        outer.set_result(LlmCompletion("one reply", GUESS, reasoning="a thought"))


def stream_outlives_its_span():
    with llm_span("wire", "hi"):
        request = begin()
    finish(request)


def partial_usage_is_completed_later():
    with llm_span(WIRE, "hi") as call:
        call.set_result(LlmCompletion("one reply", TokenUsage(100, cached_tokens=40), "in_progress"))
    with model_span("chat", WIRE, already_spent=True, replaces=call.span.span_id) as late:
        late.set_result(USAGE)


LAYERED = [joined, with_a_block_in_between, stream_outlives_its_span, partial_usage_is_completed_later]
