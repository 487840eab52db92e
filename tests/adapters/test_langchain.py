"""LangChain's runs become spans with the right parents, in every way of running them."""

import asyncio
import threading
import uuid

import pytest
from langchain_core.callbacks import CallbackManager, dispatch_custom_event
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM
from langchain_core.language_models.llms import create_base_retry_decorator
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool, ToolException

import eventbus
from eventbus import CancellationToken, RetryEvent, RunCancelled, TokenUsage, ToolRequest, span, traced
from eventbus.integrations.langchain import EventBusCallbackHandler, instrument, uninstrument
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.langchain_samples import USAGE, Scripted, outcomes, tree, weather
from tests.adapters.sdk_samples import listening, read_all

RUNS = {
    "invoke": lambda runnable, value: runnable.invoke(value),
    "ainvoke": lambda runnable, value: asyncio.run(runnable.ainvoke(value)),
    "stream": lambda runnable, value: list(runnable.stream(value)),
    "astream": lambda runnable, value: asyncio.run(read_all(runnable.astream(value))),
    "batch": lambda runnable, value: runnable.batch([value] * 3),
    "abatch": lambda runnable, value: asyncio.run(runnable.abatch([value] * 3)),
}
each_run = pytest.mark.parametrize("how", RUNS)


@pytest.fixture(autouse=True)
def instrumented():
    with instrument():
        yield


def chain():
    steps = ChatPromptTemplate([("system", "Be brief."), ("user", "{city}?")]) | Scripted() | StrOutputParser()
    return steps.with_config(run_name="forecast", tags=["beta"], metadata={"user": "u1"})


@each_run
@pytest.mark.parametrize("outer", [False, True], ids=["at the root", "in a span"])
def test_a_chain_and_its_steps(how, outer):
    run = traced(RUNS[how], name="request") if outer else RUNS[how]
    with listening() as heard:
        run(chain(), {"city": "Lima"})
        assert eventbus.get_current_span() is None
    prefix = "request/" * outer
    paths = [f"{prefix}forecast{step}" for step in ("", "/ChatPromptTemplate", "/scripted-1", "/StrOutputParser")]
    assert tree(heard) == sorted(["request"] * outer + paths * (3 if "batch" in how else 1))
    assert set(outcomes(heard).values()) == {"ok"}
    for end in heard.of(eventbus.LlmGenerationResponseEvent):
        assert (str(end.completion), end.completion.token_usage) == ("It is sunny", USAGE)
        assert (end.llm.provider, end.span.tags, end.span.metadata["user"]) == ("scripted", ("beta",), "u1")
    prompt = heard.of(eventbus.LlmGenerationRequestEvent)[0].prompt
    assert [(message.role, str(message)) for message in prompt.messages] == [("system", "Be brief."), ("user", "Lima?")]
    assert heard.chunks == (["It ", "is ", "sunny"] if "stream" in how else [])


@each_run
def test_traced_code_and_further_runs_nest_inside_a_tool(how):
    @traced(name="lookup")
    def lookup():
        return Scripted().invoke("hi").text

    def ask(city: str) -> str:
        """Ask about a city."""
        return lookup()

    call = {"type": "tool_call", "name": "ask", "args": {"city": "Lima"}, "id": "call-7"}
    with listening() as heard:
        RUNS[how](StructuredTool.from_function(ask), call)
    assert set(tree(heard)) == {"ask", "ask/lookup", "ask/lookup/scripted-1"}
    start, end = heard.of(eventbus.ToolExecutionStartEvent)[0], heard.of(eventbus.ToolExecutionResultEvent)[0]
    assert start.tool_request == ToolRequest("ask", {"city": "Lima"}, "call-7")
    assert start.tool.description == "Ask about a city."
    assert end.tool_result == eventbus.ToolResult("It is sunny", "call-7")


def test_interleaved_streams_are_siblings():
    with listening() as heard:
        first, second = chain().stream({"city": "Lima"}), chain().stream({"city": "Oslo"})
        assert len(list(zip(first, second, strict=True))) > 1
    assert tree(heard).count("forecast") == tree(heard).count("forecast/scripted-1") == 2


def test_a_run_with_callbacks_of_its_own_still_nests():
    inner = RunnableLambda(lambda value: value, name="inner")
    with listening() as heard:
        RunnableLambda(lambda value: inner.invoke(value, {"callbacks": []}), name="outer").invoke(1)
    assert tree(heard) == ["outer", "outer/inner"]


def test_a_run_id_may_be_given_as_text():
    with listening() as heard:
        chain().invoke({"city": "Lima"}, {"run_id": str(uuid.uuid4())})
    assert "forecast/scripted-1" in tree(heard)


def test_a_retriever_reports_its_documents():
    class Shelf(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            run_manager.on_text("searching")
            return [Document("Rain", metadata={"page": 3})]

    with listening() as heard:
        Shelf().invoke("weather")
    start, text, end = heard
    assert (start.retriever.name, start.query, text.text, text.span) == ("Shelf", "weather", "searching", start.span)
    assert list(end.documents) == [{"id": None, "page_content": "Rain", "metadata": {"page": 3}}]


def test_a_custom_event_lands_in_its_run():
    with listening() as heard:
        RunnableLambda(lambda value: dispatch_custom_event("found", {"n": value}), name="step").invoke(2)
    (event,) = heard.of(eventbus.CustomEvent)
    assert (event.name, event.data, event.span.name) == ("found", {"n": 2}, "step")


def test_messages_tools_and_settings_are_recorded_but_not_keys():
    call = {"name": "weather", "args": {"city": "Lima"}, "id": "call-1"}
    history = [HumanMessage("Lima?"), AIMessage("", tool_calls=[call]), ToolMessage("sunny", tool_call_id="call-1")]
    with listening() as heard:
        Scripted().bind_tools([weather]).invoke(history, temperature=0.5, api_key="secret")
    prompt = heard[0].prompt
    assert [message.role for message in prompt.messages] == ["user", "assistant", "tool"]
    assert prompt.messages[1].tool_requests == (ToolRequest("weather", {"city": "Lima"}, "call-1"),)
    assert prompt.messages[2].tool_result == eventbus.ToolResult("sunny", "call-1")
    assert ([tool.name for tool in prompt.tools], prompt.generation_config) == (["weather"], {"temperature": 0.5})


def test_a_plain_text_model():
    with listening() as heard:
        FakeListLLM(responses=["sunny"]).invoke("Lima?")
    assert (str(heard[0].prompt), heard[0].prompt.is_chat, str(heard.response.completion)) == ("Lima?", False, "sunny")
    assert heard.response.completion.token_usage is None


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ({"cache_creation": 0, "ephemeral_5m_input_tokens": 3, "ephemeral_1h_input_tokens": 4}, {}, (None, 7, None)),
        ({"cache_creation": 7, "ephemeral_5m_input_tokens": 7}, {}, (None, 7, None)),
        ({"priority_cache_read": 5}, {"priority_reasoning": 1}, (5, None, 1)),
    ],
)
def test_the_providers_ways_of_giving_usage_details(inputs, outputs, expected):
    counts = {"input_tokens": 20, "output_tokens": 2, "total_tokens": 22}
    reply = AIMessage("Hi", usage_metadata={**counts, "input_token_details": inputs, "output_token_details": outputs})
    with listening() as heard:
        Scripted(reply=lambda messages: reply).invoke("hi")
    details = {"cache_write_1h_tokens": count} if (count := inputs.get("ephemeral_1h_input_tokens")) else {}
    assert heard.response.completion.token_usage == TokenUsage(20, 2, *expected, details=details)


def failing(times):
    attempts = iter(range(times))

    def flaky(value):
        if next(attempts, None) is not None:
            raise ConnectionError("flaky")
        return value

    return flaky


@pytest.mark.parametrize("how", ["invoke", "ainvoke"])
def test_with_retry_gives_retry_events(how):
    with listening() as heard:
        RUNS[how](RunnableLambda(failing(2)).with_retry(wait_exponential_jitter=False), 1)
    retries = [(event.attempt, type(event.exception), event.span) for event in heard.of(RetryEvent)]
    assert retries == [(1, ConnectionError, heard[0].span), (2, ConnectionError, heard[0].span)]


def test_a_models_own_retries_are_reported():
    class Retrying(FakeListLLM):
        def _call(self, prompt, stop=None, run_manager=None, **options):
            retrying = create_base_retry_decorator([ConnectionError], 2, run_manager)(failing(1))
            retrying.retry.sleep = lambda seconds: None
            return retrying(prompt)

    with listening() as heard:
        Retrying(responses=[]).invoke("hi")
    (retry,) = heard.of(RetryEvent)
    assert (retry.attempt, type(retry.exception), retry.span) == (1, ConnectionError, heard.response.span)
    assert retry.wait_seconds > 0


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "stream", "astream"])
def test_an_error_is_reported_once_and_ends_every_run_that_it_crosses(how):
    with listening() as heard, pytest.raises(ConnectionError):
        RUNS[how](RunnableLambda(lambda value: RunnableLambda(failing(1)).invoke(value), name="outer"), 1)
    assert outcomes(heard) == {"outer": "error", "flaky": "error"}
    assert [event.span.name for event in heard.of(eventbus.ExceptionRaisedEvent)] == ["flaky"]


def test_a_tool_that_handles_its_own_error_ends_as_an_error():
    def broken() -> str:
        """Fail."""
        raise ToolException("no data")

    tool = StructuredTool.from_function(broken, handle_tool_error=True)
    with listening() as heard:
        tool.invoke({"type": "tool_call", "name": "broken", "args": {}, "id": "1"})
    assert (heard[-1].outcome, heard[-1].tool_result.content) == ("error", "no data")


def test_a_stream_that_is_closed_early_keeps_what_had_arrived():
    with listening() as heard:
        stream = Scripted().stream("hi")
        next(stream)
        with span("consumer") as consumer:
            stream.close()
    assert (heard.response.outcome, str(heard.response.completion)) == ("cancelled", "It ")
    assert consumer.span.parent_span_id is None


@pytest.mark.parametrize(
    ("is_async", "expected"), [(False, ["cancelled", "cancelled", "error"]), (True, ["error", "ok", "ok"])]
)
def test_every_run_of_a_failed_batch_ends(is_async, expected):
    model = Scripted(reply=lambda messages: AIMessage(str(1 / int(messages[0].text))))
    prompts = [[HumanMessage(text)] for text in "101"]
    with listening() as heard, pytest.raises(ZeroDivisionError):
        asyncio.run(model.agenerate(prompts)) if is_async else model.generate(prompts)
    assert sorted(event.outcome for event in heard.of(eventbus.LlmGenerationResponseEvent)) == expected


def test_every_run_of_a_refused_batch_ends():
    with listening(Budget(llm_calls=1)) as heard, pytest.raises(BudgetExceeded):
        Scripted().generate([[HumanMessage("a")], [HumanMessage("b")]])
    assert tree(heard) == ["scripted-1"] * 2


def test_a_run_that_langchain_lets_go_of_ends():
    with listening() as heard:
        manager = CallbackManager.configure().on_chain_start(None, {}, name="forgotten")
        assert outcomes(heard) == {}
        del manager
    assert outcomes(heard) == {"forgotten": "cancelled"}


@each_run
def test_a_budget_refuses_a_model(how):
    with listening(Budget(llm_calls=0)) as heard, pytest.raises(BudgetExceeded):
        RUNS[how](chain(), {"city": "Lima"})
    assert all(event.refused for event in heard.of(eventbus.LlmGenerationResponseEvent))
    assert "error" not in outcomes(heard).values()


def test_a_token_stops_a_stream():
    token = CancellationToken()
    with listening(token) as heard, pytest.raises(RunCancelled):
        for _ in Scripted().stream("hi"):
            token.cancel()
    assert (heard.response.outcome, str(heard.response.completion)) == ("cancelled", "It ")


@pytest.mark.parametrize("is_instrumented", [False, True])
def test_the_handler_passed_by_hand_reports_each_run_once(is_instrumented):
    if not is_instrumented:
        uninstrument()
    model = Scripted(callbacks=[EventBusCallbackHandler()])
    with listening() as heard:
        list((model | StrOutputParser()).stream("hi", {"callbacks": [EventBusCallbackHandler()]}))
    assert tree(heard) == ["RunnableSequence", "RunnableSequence/StrOutputParser", "RunnableSequence/scripted-1"]
    assert heard.chunks == ["It ", "is ", "sunny"]


def test_requests_in_other_threads_each_hear_their_own_runs():
    def request(city):
        with listening() as heard:
            chain().batch([{"city": city}] * 4)
        prompts[city] = [str(event.prompt.messages[1]) for event in heard.of(eventbus.LlmGenerationRequestEvent)]

    prompts = {}
    threads = [threading.Thread(target=request, args=[city]) for city in "ABC"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert prompts == {city: [f"{city}?"] * 4 for city in "ABC"}
