"""What the shared scenarios leave out of DSPy: its cache, its threads, its other engines and its embeddings."""

import asyncio
import contextlib

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.drivers.dspy import ReAct, model
from tests.adapters.run import Run
from tests.ledger import Reply

dspy = pytest.importorskip("dspy")
ANSWER = "[[ ## answer ## ]]\nsunny\n\n[[ ## completed ## ]]"


@pytest.fixture(autouse=True)
def observed(ledger, monkeypatch, caplog):
    from dspy.clients.cache import Cache

    monkeypatch.setattr(dspy, "cache", Cache(False, True, None), raising=False)
    ledger.script = lambda request: ANSWER
    with bus.instrument(libraries=["dspy"]), dspy.context(lm=model(ledger.url), adapter=dspy.ChatAdapter()):
        yield
    assert not [record for record in caplog.get_records("call") if record.name == "eventbus"]


def test_a_cache_hit_is_free_and_no_limit_refuses_it(ledger):
    predict = dspy.Predict("question -> answer")
    with dspy.context(lm=model(ledger.url, cache=True)), Run().listening(Budget(llm_calls=1)) as run:
        assert [predict(question="Weather?").answer for _ in range(3)] == ["sunny"] * 3

    assert run.totals == ledger.totals == (1, 10, 100)
    assert len(run.of(bus.StartSpanEvent)) == 4


def test_modules_nest_and_the_users_code_can_catch_a_refusal(ledger):
    class Forecast(dspy.Module):
        def __init__(self):
            self.predict = dspy.Predict("question -> answer")

        def forward(self, question):
            first = self.predict(question=question)
            with pytest.raises(BudgetExceeded):
                self.predict(question=question)
            return first

    with Run().listening(Budget(llm_calls=1)) as run:
        assert Forecast()("Weather?").answer == "sunny"

    call = run.of(bus.LlmGenerationRequestEvent)[0]
    assert [start.span.name for start in (call, *run.around(call))] == ["gpt-4o", "Predict", "Forecast"]
    assert run.of(bus.EndSpanEvent)[-1].step_result.outputs == {"answer": "sunny"}


def test_the_model_reads_the_same_traceback_of_a_failed_tool(ledger):
    def lookup(city: str) -> str:
        """Look up the weather."""
        raise LookupError(city)

    def requests():
        ledger.reset()
        with Run().listening():
            driver.tell(ledger.url, lookup=lookup)
        return [request.text for request in ledger.requests]

    with contextlib.closing(ReAct()) as driver:
        ledger.script = driver.story
        observed = requests()
        bus.uninstrument()
        assert observed == requests()
    assert "raise LookupError(city)" in observed[1]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_is_heard_and_stopped(ledger, threads):
    examples = [dspy.Example(question=str(number)).with_inputs("question") for number in range(4)]
    predict = dspy.Predict("question -> answer")
    with Run().listening(Budget(llm_calls=6)) as run:
        assert len(predict.batch(examples, num_threads=threads, disable_progress_bar=True)) == 4
        assert run.totals == ledger.totals
        with pytest.raises(BudgetExceeded):
            predict.batch(examples, num_threads=threads, disable_progress_bar=True)

    assert len(ledger.requests) <= 6


@pytest.mark.parametrize("libraries", [["dspy"], "all"])
@pytest.mark.parametrize(
    "options", [{"model_type": "responses"}, {"name": "anthropic/claude-haiku-4-5"}, {"engine": "litellm"}]
)
def test_each_engine_and_format_counts_once(ledger, options, libraries):
    if "engine" in options:
        pytest.importorskip("litellm")
    ledger.script = lambda request: Reply("sunny", cached_tokens=4)
    with bus.instrument(libraries=libraries), Run().listening() as run:
        assert model(ledger.url, **options)("Weather?") in (["sunny"], [{"text": "sunny"}])

    assert (run.totals, run.stats.usage.cached_tokens) == (ledger.totals, 4)


def test_an_engine_of_the_users_own_is_counted_by_its_word():
    class Engine:
        def complete(self, request):
            usage = dspy.lm15.Usage(input_tokens=3, output_tokens=2)
            return dspy.lm15.Response(None, "house", dspy.lm15.Message.assistant("sunny"), "stop", usage)

    with Run().listening() as run:
        assert dspy.LM("house", engine=Engine(), cache=False)("Weather?") == ["sunny"]

    assert (str(run.of(bus.LlmGenerationResponseEvent)[0].completion), run.totals) == ("sunny", (1, 3, 2))


@pytest.mark.parametrize("is_async", [False, True])
def test_embeddings_are_counted_once_and_stopped(ledger, is_async):
    embedder = dspy.Embedder("openai/text-embedding-3-small", api_base=f"{ledger.url}/v1", api_key="none")

    def embed(text):
        return asyncio.run(embedder.acall(text)) if is_async else embedder(text)

    with Run().listening(Budget(tokens=10)) as run:
        assert list(embed("a")) == list(embed("a")) == [0.25, 0.5, 0.75]
        with pytest.raises(BudgetExceeded):
            embed("b")

    assert (run.stats.model_calls.total, *run.totals[1:]) == ledger.totals == (1, 10, 0)
