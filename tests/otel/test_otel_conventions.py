"""Cost, feedback and the form of a reply, as they arrive at a receiver."""

import pytest

import eventbus
from eventbus import MASKED, REDACTED, FeedbackEvent, Prompt, llm_span, model_span
from eventbus.listeners import Price
from tests.otel.test_otel_export import exporting
from tests.spend import paid_runs
from tests.web.servers import attributes_of


@pytest.mark.parametrize("work", paid_runs.LAYERED)
def test_one_span_of_a_request_has_its_cost(work):
    with exporting(prices={"wire": Price(2, 8, cached=1)}) as receiver:
        work()
    assert list(filter(None, (attributes_of(span).get("eventbus.cost") for span in receiver.spans))) == [0.00024]


def test_a_span_without_a_price_says_so():
    with exporting() as receiver:
        paid_runs.joined()
    attributes = attributes_of(receiver.spans[0])
    assert (attributes.get("eventbus.cost"), attributes["eventbus.cost_is_partial"]) == (None, True)


@pytest.mark.parametrize(("masking", "comment"), [(MASKED, None), (REDACTED, "hush")])
def test_feedback_is_an_evaluation_result(masking, comment):
    with exporting(masking=masking) as receiver:
        with eventbus.span("run") as run:
            eventbus.record_event(FeedbackEvent(name="helpful", score=0.5, comment="hush"))
        eventbus.record_event(FeedbackEvent(score=0, traceparent=run.span.traceparent))
    (inside,), later = receiver.spans[0].events, receiver.spans[1]
    assert inside.name == later.name == "gen_ai.evaluation.result"
    keys = [*(f"gen_ai.evaluation.{key}" for key in ("name", "score.value", "explanation")), "eventbus.score"]
    assert list(map(attributes_of(inside).get, keys)) == ["helpful", 0.5, comment, 0.5]
    assert list(map(attributes_of(later).get, keys)) == ["feedback", 0, None, 0]


@pytest.mark.parametrize(
    ("settings", "masking", "expected"),
    [
        ({"n": 3, "stop": "hush", "response_format": {"type": "json_object"}}, MASKED, [3, None, "json"]),
        ({"n": 1, "stop": "END", "response_format": {"type": "text"}}, REDACTED, [None, ["END"], "text"]),
        ({"stop_sequences": ("a", "b"), "output_config": {"effort": "low"}}, REDACTED, [None, ["a", "b"], None]),
        ({"text": {"format": {"type": "json_schema"}}}, MASKED, [None, None, "json"]),
        ({"output_config": {"format": {"type": "json_schema"}}}, MASKED, [None, None, "json"]),
    ],
)
def test_the_settings_that_shape_a_reply(settings, masking, expected):
    with exporting(masking=masking) as receiver:
        llm_span("m", Prompt("hi", generation_config=settings)).start().end()
    keys = ("gen_ai.request.choice.count", "gen_ai.request.stop_sequences", "gen_ai.output.type")
    assert list(map(attributes_of(receiver.spans[0]).get, keys)) == expected


def test_the_form_of_other_output():
    with exporting() as receiver:
        with model_span("embeddings", "m") as call:
            call.set_result([[0.5, 0.25, 0.1]] * 2)
        model_span("image", "m").start().end()
    embedding, image = map(attributes_of, receiver.spans)
    assert (embedding["gen_ai.embeddings.dimension.count"], image["gen_ai.output.type"]) == (3, "image")
