"""Beside other libraries that patch the same clients, whichever comes first."""

import contextlib

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.driver import all_drivers
from tests.adapters.run import Run
from tests.ledger import Reply
from tests.wire.canned import ASK, ASK_STREAM, CHAT, scripted

in_either_order = pytest.mark.parametrize("first", ["ours", "theirs"])


@contextlib.contextmanager
def beside(theirs, first, name):
    kind = all_drivers()[name]
    for module in kind.needs:
        pytest.importorskip(module)
    with contextlib.ExitStack() as stack:
        for make in [lambda: bus.instrument(libraries=["http"]), lambda: theirs][:: 1 if first == "ours" else -1]:
            stack.enter_context(make())
        yield stack.enter_context(contextlib.closing(kind()))


def assert_heard_and_stopped(driver, url):
    with Run().listening(Budget(llm_calls=2)) as run:
        assert driver.tell(url) == "".join(driver.read(url)) == Reply().content
        with pytest.raises(BudgetExceeded):
            driver.tell(url)
    assert run.totals == (2, 20, 200)
    run.assert_each_span_ended_once()


@in_either_order
@pytest.mark.parametrize("name", ["plain.Httpx", "plain.AsyncHttpx"])
@pytest.mark.parametrize("using", ["httpcore", "httpx"])
def test_respx(first, name, using, ledger):
    import httpx

    router = pytest.importorskip("respx").mock(using=using)
    replies = [
        httpx.Response(200, headers=each.headers, content=b"".join(each.pieces))
        for each in map(scripted, (ASK, ASK_STREAM))
    ]
    router.post(path=CHAT).mock(side_effect=replies)
    with beside(router, first, name) as driver:
        assert_heard_and_stopped(driver, ledger.url)

    assert ledger.requests == []


@in_either_order
@pytest.mark.parametrize(
    "name", ["plain.Httpx", "plain.AsyncHttpx", "plain.Requests", "plain.Aiohttp", "bedrock.Invoke"]
)
def test_vcrpy(first, name, ledger, tmp_path):
    vcr = pytest.importorskip("vcr")
    for mode in ("all", "none"):  # it records, and then plays
        with beside(vcr.use_cassette(str(tmp_path / "tape.yaml"), record_mode=mode), first, name) as driver:
            assert_heard_and_stopped(driver, ledger.url)

    assert ledger.calls == 2


@in_either_order
@pytest.mark.parametrize(
    ("library", "instrumentor", "name"),
    [
        ("httpx", "HTTPXClientInstrumentor", "plain.Httpx"),
        ("httpx", "HTTPXClientInstrumentor", "plain.AsyncHttpx"),
        ("requests", "RequestsInstrumentor", "plain.Requests"),
        ("botocore", "BotocoreInstrumentor", "bedrock.Converse"),
        ("botocore", "BotocoreInstrumentor", "bedrock.Invoke"),
    ],
)
def test_opentelemetrys_instrumentation(first, library, instrumentor, name, ledger):
    theirs = getattr(pytest.importorskip(f"opentelemetry.instrumentation.{library}"), instrumentor)()
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @contextlib.contextmanager
    def instrumented():
        theirs.instrument(tracer_provider=provider)
        try:
            yield
        finally:
            theirs.uninstrument()

    with beside(instrumented(), first, name) as driver:
        assert_heard_and_stopped(driver, ledger.url)

    assert len([span for span in exporter.get_finished_spans() if span.status.is_ok]) == ledger.calls == 2
