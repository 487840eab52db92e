"""The retry middlewares of `create_agent`."""

import gc

import pytest
from langchain.agents import create_agent, middleware
from langchain_core.tools import tool

import eventbus
from eventbus.integrations.langchain import instrument, uninstrument
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.langchain_samples import (
    QUESTION,
    RUNS,
    Scripted,
    asking,
    each_run,
    weather,
)
from tests.adapters.sdk_samples import listening


@pytest.fixture(autouse=True)
def instrumented():
    with instrument():
        yield


@pytest.fixture
def dropped_callbacks():
    """LangChain drops the async start callbacks that follow a refusal. Collect them while that warning is ignored."""
    yield
    gc.collect()


@each_run
@pytest.mark.filterwarnings("ignore:coroutine 'ahandle_event' was never awaited")
@pytest.mark.parametrize(("kind", "limit"), [("Model", "llm_calls"), ("Tool", "tool_calls")])
def test_retry_middleware_lets_a_refusal_through(how, kind, limit, dropped_callbacks):
    uninstrument()
    retrying = getattr(middleware, f"{kind}RetryMiddleware")(initial_delay=0)
    agent = create_agent(asking("weather"), [weather], middleware=[retrying], name="main")
    with instrument(), listening(Budget(**{limit: 0})) as heard, pytest.raises(BudgetExceeded):
        RUNS[how](agent, QUESTION)
    assert (heard[-1].outcome, heard[-1].stopped_by) == ("cancelled", f"budget:{limit}")
    assert (sum(event.refused for event in heard.of(eventbus.EndSpanEvent)), heard.of(eventbus.RetryEvent)) == (1, [])


@each_run
def test_retry_middleware_reports_its_retries(how):
    failures = {kind: [ConnectionError(f"{kind} 1"), ConnectionError(f"{kind} 2")] for kind in ("model", "tool")}

    def unless_failing(kind, value):
        if failures[kind]:
            raise failures[kind].pop(0)
        return value

    @tool
    def flaky(city: str) -> str:
        """Fail twice."""
        return unless_failing("tool", "sunny")

    model = Scripted(reply=lambda messages: unless_failing("model", asking("flaky").reply(messages)))
    waits = {"initial_delay": 0.001, "jitter": False}
    retrying = [middleware.ModelRetryMiddleware(**waits), middleware.ToolRetryMiddleware(**waits)]
    with listening() as heard:
        RUNS[how](create_agent(model, [flaky], middleware=retrying), QUESTION)
    assert [(e.span.name, e.attempt, str(e.exception), e.wait_seconds) for e in heard.of(eventbus.RetryEvent)] == [
        ("model", 1, "model 1", 0.001),
        ("model", 2, "model 2", 0.002),
        ("tools", 1, "tool 1", 0.001),
        ("tools", 2, "tool 2", 0.002),
    ]
