"""One paid request counts once, and each attempt that may have been billed is a call or a gap."""

import asyncio
import contextlib
import json

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.drivers import bedrock
from tests.adapters.run import Run
from tests.wire.canned import ASK, ASK_STREAM, CHAT, Response, scripted
from tests.wire.readers import for_each_library, httpx_whole, read

httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.usefixtures("wire")


def ask(ledger):
    read(httpx_whole, ledger.url + CHAT, ASK)


def start_by_hand():
    bus.record_event(bus.LlmGenerationRequestEvent(llm="gpt-4o", prompt="Hi"))


def end_by_hand():
    completion = bus.LlmCompletion("", bus.TokenUsage(10, 100))
    bus.record_event(bus.LlmGenerationResponseEvent(llm="gpt-4o", completion=completion))


@for_each_library
def test_a_request_in_an_llm_span_counts_once(reader, ledger):
    with Run().listening() as run, bus.llm_span("gpt-4o", "Hi") as call:
        read(reader, ledger.url + CHAT, ASK)
        call.set_result(bus.LlmCompletion("", bus.TokenUsage(1, 1)))

    assert run.totals == ledger.totals


@for_each_library
def test_a_request_between_events_recorded_by_hand_counts_once(reader, ledger):
    with Run().listening() as run:
        for _ in range(2):
            start_by_hand()
            read(reader, ledger.url + CHAT, ASK)
            end_by_hand()
        ask(ledger)

    assert run.totals == ledger.totals == (3, 30, 300)


def span_by_hand(model="gpt-4o", text="", output_tokens=100):
    with bus.llm_span(model, "Hi") as call:
        call.set_result(bus.LlmCompletion(text, bus.TokenUsage(10, output_tokens)))


@pytest.mark.parametrize("records", [[end_by_hand], [start_by_hand, end_by_hand], [span_by_hand]])
def test_a_call_that_is_recorded_by_hand_after_its_request_is_billed_once(ledger, records):
    with Run().listening() as run:
        for _ in range(2):
            ask(ledger)
            for record in records:
                record()

    assert run.totals[1:] == ledger.totals[1:] == (20, 200)


@pytest.mark.parametrize("difference", [{"model": "other"}, {"text": "Another reply."}, {"output_tokens": 99}])
def test_another_call_by_hand_after_a_request_is_billed(ledger, difference):
    with Run().listening() as run:
        ask(ledger)
        span_by_hand(**difference)
        ask(ledger)
        with Run().listening() as inner:  # which has not heard that request
            span_by_hand()

    assert (run.totals[1], inner.totals[1]) == (40, 10)


def test_a_request_that_is_like_the_one_before_is_billed_in_its_span(ledger):
    with Run().listening() as run:
        ask(ledger)
        with bus.llm_span("gpt-4o", "Hi") as call:
            ask(ledger)
            call.set_result(bus.LlmCompletion("", bus.TokenUsage(10, 100)))
        ask(ledger)
        start_by_hand()
        ask(ledger)
        end_by_hand()

    assert run.totals == ledger.totals == (4, 40, 400)


def test_a_start_by_hand_stands_for_one_request_also_of_several_at_once(ledger):
    async def ask_three():
        async with httpx.AsyncClient(timeout=60) as client:
            await asyncio.gather(*(client.post(ledger.url + CHAT, json=ASK) for _ in range(3)))

    with Run().listening() as run:
        start_by_hand()
        asyncio.run(ask_three())
        end_by_hand()

    assert run.totals == ledger.totals == (3, 30, 300)


@pytest.mark.parametrize(("first_try", "gaps"), [(Response([b""], status=429), 0), (None, 1)])
def test_a_start_by_hand_covers_a_retry_and_a_lost_try_is_a_gap(canned, first_try, gaps):
    canned.responses = [first_try, scripted(ASK)]
    with Run().listening() as run:
        start_by_hand()
        with contextlib.suppress(httpx.TransportError):
            ask(canned)
        ask(canned)
        end_by_hand()

    assert (run.totals, run.stats.calls_missing_usage) == ((1, 10, 100), gaps)


def test_a_start_by_hand_hides_nothing_from_a_block_that_did_not_hear_it(ledger):
    with Run().listening():
        start_by_hand()
    with Run().listening() as run:
        ask(ledger)

    assert run.totals == ledger.totals


def test_a_refused_start_by_hand_lets_no_request_through(ledger):
    with Run().listening(Budget(llm_calls=0)):
        with pytest.raises(BudgetExceeded):
            start_by_hand()
        with pytest.raises(BudgetExceeded):
            ask(ledger)

    assert ledger.requests == []


def retrying_session():
    requests = pytest.importorskip("requests")
    retry = requests.adapters.Retry(total=3, allowed_methods=None, status_forcelist=[503])
    session = requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    return session


class RetryingTransport(httpx.HTTPTransport):
    def handle_request(self, request):
        while True:
            with contextlib.suppress(httpx.TransportError):
                if (response := super().handle_request(request)).status_code == 200:
                    return response
                response.close()


@pytest.mark.parametrize("make", [retrying_session, lambda: httpx.Client(transport=RetryingTransport(), timeout=60)])
def test_of_a_transports_own_retries_only_the_lost_one_is_a_gap(canned, make):
    canned.responses = [Response([b""], status=503), None, scripted(ASK)]
    with make() as client, Run().listening() as run:
        assert client.post(canned.url + CHAT, json=ASK).status_code == 200

    assert (run.totals, run.stats.calls_missing_usage, run.stats.retries) == ((1, 10, 100), 1, 2)


def test_each_of_botocores_attempts_is_a_call(canned, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("botocore.endpoint").time, "sleep", lambda seconds: None)
    canned.responses = [Response([b"{}"], status=503), None, scripted(ASK, api="converse")]
    with contextlib.closing(bedrock.client(canned.url)) as client, Run().listening() as run:
        client.converse(**bedrock.conversation("Hi"))

    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["error", "error", "ok"]
    assert (run.totals, run.stats.calls_missing_usage) == ((3, 10, 100), 2)


@for_each_library
@pytest.mark.parametrize("body", [ASK, ASK_STREAM])
def test_a_redirected_request_is_billed_once(reader, canned, body):
    if reader is httpx_whole:
        reader = lambda url, body, got: httpx.post(url, json=body, follow_redirects=True, timeout=60)  # noqa: E731
    canned.responses = [Response([b""], {"location": f"/moved{CHAT}"}, 307), scripted(body)]
    with Run().listening() as run:
        read(reader, canned.url + CHAT, body)

    assert (run.totals[1:], run.outcomes(bus.LlmGenerationResponseEvent).count("ok")) == ((10, 100), 1)
    run.assert_each_span_ended_once()


def own_application(work):
    def application(environ, start_response):
        body = work()
        start_response("200 OK", [("content-type", "application/json")])
        return [body]

    return httpx.Client(transport=httpx.WSGITransport(application))


@pytest.mark.parametrize("host", ["127.0.0.1", "testserver"])
def test_a_request_to_the_programs_own_application_counts_once(ledger, host):
    with own_application(lambda: read(httpx_whole, ledger.url + CHAT, ASK)) as client, Run().listening() as run:
        client.post(f"http://{host}{CHAT}", json=ASK)

    assert (run.totals, run.stats.calls_missing_usage) == (ledger.totals, 0)


def test_that_applications_other_traffic_is_not_taken_for_the_reply(ledger, canned):
    queue = pytest.importorskip("boto3").client("sqs", endpoint_url=canned.url, **bedrock.KEYS)
    canned.responses = [Response([b"{}"]), Response([b""], status=503), Response([b""])]

    def work():
        queue.list_queues()
        with retrying_session() as session:
            session.post(f"{canned.url}/audit", data=b"x")
        return b"".join(scripted(ASK).pieces)

    with contextlib.closing(queue), own_application(work) as client, Run().listening() as run:
        assert json.loads(client.post(f"http://testserver{CHAT}", json=ASK).content)["usage"]

    assert (run.totals, run.stats.retries) == ((1, 10, 100), 0)
