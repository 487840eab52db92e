"""One paid request counts once, however many layers see it. `request` stands for an adapter at the wire."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eventbus as bus
from eventbus import LlmCompletion, LlmModel, TokenUsage, llm_span, model_span, register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded, Price, RunStats
from tests.support import Heard

USAGE, GUESS = TokenUsage(100, 10), TokenUsage(7, 7)
PRICES = {"wire-1": Price(1, 10)}


def begin(prompt="hi"):
    return llm_span(LlmModel("wire", "acme"), prompt).as_request().start()


def finish(block, usage=USAGE):
    block.set_result(LlmCompletion("reply", usage, "stop", "wire-1", service_tier="flex"))
    block.end()


def request():
    finish(begin())


@pytest.fixture
def heard():
    heard = Heard()
    heard.stats = RunStats(prices=PRICES)
    with register_event_listeners([heard, heard.stats], raise_errors=True):
        yield heard


def totals(stats):
    return stats.llm_calls.total, stats.usage.total_tokens, stats.calls_missing_usage, stats.calls_missing_price


def test_the_outer_layer_keeps_the_span_and_the_wire_gives_the_bill(heard):
    with llm_span("alias", "hi") as outer:
        request()
        outer.set_result(LlmCompletion("mine", GUESS))
    start, end = heard.events
    assert (start.span, end.span, end.llm) == (outer.span, outer.span, LlmModel("alias", "acme"))
    assert end.completion == LlmCompletion("mine", USAGE, "stop", "wire-1", service_tier="flex")
    assert totals(heard.stats) == (1, 110, 0, 0)


def test_a_span_with_no_result_takes_the_requests(heard):
    with llm_span("alias", "hi"):
        request()
    assert str(heard.events[-1].completion) == "reply"


def test_the_outer_usage_stands_if_the_wire_has_none(heard):
    with llm_span("alias", "hi") as outer:
        finish(begin(), usage=None)
        outer.set_result(LlmCompletion("", GUESS))
    assert totals(heard.stats) == (1, 14, 0, 0)


def test_later_requests_are_children(heard):
    outer = llm_span("alias", "hi").start()
    outer.expect_request()
    request()
    request()
    outer.set_result(LlmCompletion("", USAGE + USAGE))
    outer.end()
    assert heard.events[1].span.parent_span_id == outer.span.span_id
    assert totals(heard.stats) == (2, 220, 0, 0)


def test_a_rejected_request_leaves_its_place_to_the_next(heard):
    with llm_span("alias", "hi"):
        begin().end(ConnectionError())
        request()
    assert (heard.events[-1].outcome, totals(heard.stats)) == ("ok", (1, 110, 0, 0))


def test_a_failure_that_the_outer_layer_hides_is_the_spans_outcome(heard):
    with llm_span("alias", "hi") as outer:
        cut_off = begin()
        cut_off.add_chunk("rep")
        cut_off.end(ConnectionError())
        outer.set_result("rep")
    assert (heard.events[-1].outcome, len(heard.of(bus.ExceptionRaisedEvent))) == ("error", 1)


def test_a_stream_that_was_cut_stays_a_gap_beside_its_retry(heard):
    with llm_span("alias", "hi") as outer:
        cut_off = begin()
        cut_off.add_chunk("rep")
        cut_off.end(ConnectionError())
        request()
        outer.set_result(LlmCompletion("reply", USAGE))
    assert totals(heard.stats) == (2, 110, 1, 1)


@pytest.mark.parametrize(("cause", "expected"), [("ReadTimeout", (1, 110, 1)), ("ConnectTimeout", (1, 110, 0))])
def test_a_request_that_timed_out_stays_a_gap_beside_its_retry_unless_it_never_connected(heard, cause, expected):
    error = TimeoutError()
    error.__cause__ = type(cause, (Exception,), {})()
    with register_event_listeners([budget := Budget(tokens=10**6, reserve=True)]), llm_span("alias", "hi"):
        begin().end(error)
        request()
    assert totals(heard.stats)[:3] == expected and budget.estimated.llm_calls == expected[2]
    assert [end.operation for end in heard.of(bus.ModelCallEndEvent)] == ["abandoned_attempt"] * expected[2]


def test_a_request_of_another_operation_does_not_join(heard):
    with llm_span("alias", "hi"):
        with model_span("embeddings", "wire-1", ["a"]).as_request() as embedding:
            embedding.set_result([[0.5, 0.25]], token_usage=TokenUsage(5))
        request()
    assert heard.of(bus.ModelCallEndEvent)[0].output == {"vectors": 1, "dimensions": 2}
    assert (totals(heard.stats), heard.stats.model_calls.total) == ((1, 115, 0, 0), 1)


def test_a_block_in_between_hears_and_guards_the_request_and_it_still_counts_once(heard):
    between, one_call = RunStats(prices=PRICES), Budget(llm_calls=1)
    with register_event_listeners([one_call]), llm_span("alias", "hi") as outer:
        with register_event_listeners([between]):
            request()
        outer.set_result(LlmCompletion("", USAGE))
    with llm_span("alias", "hi"), register_event_listeners([Budget(llm_calls=0)]), pytest.raises(BudgetExceeded):
        request()
    assert totals(between) == (1, 110, 0, 0) == totals(heard.stats)
    assert one_call.spent.llm_calls.total == 1


def test_a_stream_that_outlives_the_span_closes_the_gap_that_it_left(heard, caplog):
    budget = Budget(tokens=50)
    with register_event_listeners([budget]):
        with llm_span("alias", "hi") as outer:
            stream = begin()
            outer.set_result(LlmCompletion("", GUESS))
        assert totals(heard.stats) == (1, None, 1, 1)
        request()
        with pytest.raises(BudgetExceeded):
            request()
        finish(stream)  # a tripped budget cannot refuse what is spent
    assert totals(heard.stats) == (2, 220, 0, 0)
    assert (budget.spent.usage.total_tokens, caplog.records) == (220, [])


def test_a_stream_that_outlives_the_span_and_is_cut_is_one_gap(heard):
    with llm_span("alias", "hi"):
        stream = begin()
    finish(stream, TokenUsage(100))
    assert (heard.stats.usage.input_tokens, totals(heard.stats)) == (100, (1, None, 1, 1))


def test_bind_carries_the_model_span_and_detach_clears_it(heard):
    apart = RunStats()

    def on_its_own():
        with register_event_listeners([apart]):
            request()

    with llm_span("alias", "hi"):
        bus.detach(on_its_own)()
        (thread := threading.Thread(target=bus.bind(request))).start()
        thread.join()
    assert (apart.llm_calls.total, totals(heard.stats)) == (1, (1, 110, 0, 0))


@pytest.mark.parametrize("own_chunks", [False, True])
def test_text_is_recorded_once_by_whichever_layer_has_it_first(heard, own_chunks):
    with llm_span("alias", "hi") as outer:
        outer.expect_request(own_chunks=own_chunks)
        stream = begin()
        for word in ("a ", "b"):
            stream.add_chunk(word)
            outer.add_chunk(word.upper())
        finish(stream)
        outer.add_chunk("!")
    chunks = [event.chunk for event in heard.of(bus.ConversationMessageStreamChunkEvent)]
    assert chunks == (["A ", "B", "!"] if own_chunks else ["a ", "b", "!"])


def test_a_batchs_requests_find_their_own_spans(heard):
    blocks = []
    for prompt in ("a", "cached", "b"):
        blocks.append(llm_span("alias", prompt).as_request(batched_with=blocks[0] if blocks else None).start())
        blocks[-1].expect_request()
    finish(begin("b"), GUESS)
    finish(begin("a"))
    for block in blocks:
        block.end()
    usages = [event.completion.token_usage for event in heard.of(bus.LlmGenerationResponseEvent)]
    assert usages == [USAGE, TokenUsage(0, 0), GUESS]


def test_spans_that_are_nested_by_hand_are_separate_calls(heard):
    with llm_span("wire-1", "a") as one, llm_span("wire-1", "b") as other:
        one.set_result(LlmCompletion("", USAGE))
        other.set_result(LlmCompletion("", USAGE))
    assert totals(heard.stats) == (2, 220, 0, 0)


LAYERS = st.lists(st.sampled_from(["request", "own span", "block", "step", "bind"]), max_size=4)


@given(LAYERS, st.lists(st.booleans(), min_size=1, max_size=3), st.booleans())
def test_the_outermost_totals_equal_the_ledger_under_any_layers(layers, outlives, layers_guess):
    stats, replayed, heard, streams = RunStats(prices=PRICES), RunStats(prices=PRICES), Heard(), []

    def through(layers):
        if not layers:
            for is_late in outlives:
                streams.append(begin()) if is_late else request()
        elif layers[0] == "bind":
            bus.bind(through)(layers[1:])
        elif layers[0] in ("block", "step"):
            with register_event_listeners([Heard()]) if layers[0] == "block" else bus.step_span("step"):
                through(layers[1:])
        else:
            with llm_span("alias", "hi").as_request(join=layers[0] == "request") as block:
                through(layers[1:])
                block.set_result(LlmCompletion("", GUESS if layers_guess else None))

    with register_event_listeners([stats, heard], raise_errors=True):
        with llm_span("alias", "hi") as outermost:
            through([layer for layer in layers if layer != "bind" or not any(outlives)])
            outermost.set_result(LlmCompletion("", GUESS if layers_guess else None))
        for stream in streams:
            finish(stream)
    for event in heard.events:
        replayed(bus.from_tracing_info(event.to_tracing_info()))
    assert totals(stats) == totals(replayed) == (len(outlives), 110 * len(outlives), 0, 0)
