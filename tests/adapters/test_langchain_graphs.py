"""LangGraph: nodes, interrupts, retries and guards."""

import asyncio
import dataclasses

import pytest
from langchain_core.callbacks import CallbackManager
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.prebuilt import ToolNode, create_react_agent
from langgraph.types import Command, interrupt

import eventbus
from eventbus import span, traced
from eventbus._support import log
from eventbus.integrations.langchain import EventBusCallbackHandler, instrument, uninstrument
from eventbus.listeners import Budget, BudgetExceeded, RunStats, Scratchpad
from tests.adapters.langchain_samples import (
    COUNTS,
    QUESTION,
    RUNS,
    THREAD,
    Scripted,
    agent_graph,
    each_run,
    graph_of,
    outcomes,
    tree,
    weather,
)
from tests.adapters.sdk_samples import listening


@pytest.fixture(autouse=True)
def instrumented():
    with instrument():
        yield


def calling(name, times=1):
    def reply(messages):
        if len(messages) > 2 * times:
            return AIMessage("It is sunny", usage_metadata=COUNTS)
        call = {"name": name, "args": {"city": "Lima"}, "id": f"call-{len(messages)}"}
        return AIMessage("", tool_calls=[call], usage_metadata=COUNTS)

    return Scripted(reply=reply).invoke


@each_run
def test_a_graph_is_a_flow_and_its_nodes_are_steps(how):
    with listening() as heard:
        RUNS[how](agent_graph(calling("weather"), [weather]), QUESTION)
    think = ["agent/think", "agent/think/scripted-1", "agent/think/tools_condition"]
    assert tree(heard) == sorted(["agent", *think * 2, "agent/tools", "agent/tools/weather"])
    assert set(outcomes(heard).values()) == {"ok"}
    assert type(heard[0]) is eventbus.FlowExecutionStartedEvent
    assert len(heard.of(eventbus.FlowExecutionStartedEvent)) == 1
    assert heard.chunks == (["It ", "is ", "sunny"] if "stream" in how else [])
    (called,) = heard.of(eventbus.ToolExecutionStartEvent)
    assert (called.span.metadata["langgraph_node"], called.span.tags) == ("tools", ())
    if "invoke" in how:
        assert heard[-1].output["messages"][-1] == eventbus.Message("It is sunny", "assistant")


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.above_floor
def test_the_content_block_protocol_gives_each_chunk_once():
    with listening() as heard:
        list(agent_graph(Scripted().invoke, [weather]).stream_events(QUESTION, version="v3"))
    assert heard.chunks == ["It ", "is ", "sunny"]
    assert (str(heard.response.completion), heard.response.completion.token_usage.total_tokens) == ("It is sunny", 10)


@each_run
def test_parallel_nodes_keep_their_own_children(how):
    def node(name):
        return lambda state: traced(lambda: None, name=name)()

    with listening() as heard:
        RUNS[how](graph_of(a=node("in a"), b=node("in b"), c=graph_of("inner", d=node("in d"))), QUESTION)
    paths = ["a", "a/in a", "b", "b/in b", "c", "c/inner", "c/inner/d", "c/inner/d/in d"]
    assert tree(heard) == ["graph", *(f"graph/{path}" for path in paths)]


def test_a_streams_consumer_is_not_inside_the_graph():
    with listening() as heard:
        for _ in graph_of(a=lambda state: None).stream(QUESTION):
            with span("consumer"):
                pass
    assert tree(heard) == ["consumer", "graph", "graph/a"]


@each_run
def test_an_interrupt_is_not_an_error(how):
    @traced(name="confirm")
    def confirm():
        return interrupt("May I?")

    @tool
    def book(city: str) -> str:
        """Book a trip."""
        return confirm()

    graph = agent_graph(calling("book"), [book], checkpointer=InMemorySaver())
    with listening() as paused:
        RUNS[how](graph, QUESTION)
    with listening() as resumed:
        RUNS[how](graph, Command(resume="yes"))
    interrupted = {name for name, outcome in outcomes(paused).items() if outcome != "ok"}
    assert (interrupted, set(outcomes(paused).values())) == (
        {"conversation", "agent", "tools", "book", "confirm"},
        {"ok", "interrupted"},
    )
    assert paused.of(eventbus.ExceptionRaisedEvent) == []
    assert set(outcomes(resumed).values()) == {"ok"}


def test_a_hand_over_to_the_parent_graph_is_ok():
    inner = graph_of("inner", hand_over=lambda state: Command(graph=Command.PARENT, update={"messages": []}))
    with listening() as heard:
        graph_of(sub=inner).invoke(QUESTION)
    assert outcomes(heard) == dict.fromkeys(["graph", "sub", "inner", "hand_over"], "ok")


@each_run
def test_a_nodes_retries_are_reported(how):
    failures = [ConnectionError("first"), ConnectionError("second")]

    def flaky(state):
        if failures:
            raise failures.pop(0)

    with listening() as heard:
        RUNS[how](graph_of(flaky=flaky), QUESTION)
    retries = [(event.attempt, str(event.exception), event.span.name) for event in heard.of(eventbus.RetryEvent)]
    assert retries == [(1, "first", "graph"), (2, "second", "graph")]


@each_run
@pytest.mark.parametrize("limit", [{"llm_calls": 3}, {"tokens": 30}, {"tool_calls": 2}], ids=str)
def test_a_budget_stops_a_graph_that_would_never_end(how, limit):
    with listening(Budget(**limit)) as heard, pytest.raises(BudgetExceeded):
        RUNS[how](agent_graph(calling("weather", times=100), [weather]), QUESTION)
    assert sum(not event.refused for event in heard.of(eventbus.LlmGenerationResponseEvent)) == 3
    assert ("agent" in tree(heard), outcomes(heard)["agent"]) == (True, "cancelled")


def test_the_recursion_limit_is_an_error():
    with listening() as heard, pytest.raises(GraphRecursionError):
        agent_graph(calling("weather", times=100), [weather]).invoke(QUESTION, {"recursion_limit": 3})
    assert outcomes(heard)["agent"] == "error"


def test_cancelling_the_task_cancels_every_open_run():
    async def hang(state):
        started.set()
        await asyncio.Future()

    async def main():
        task = asyncio.create_task(graph_of(hang=hang).ainvoke(QUESTION))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    started = asyncio.Event()
    with listening() as heard:
        asyncio.run(main())
    assert (tree(heard), set(outcomes(heard).values())) == (["graph", "graph/hang"], {"cancelled"})


@each_run
def test_a_retry_policy_does_not_retry_a_refusal(how):
    with listening(Budget(llm_calls=0)) as heard, pytest.raises(BudgetExceeded):
        RUNS[how](graph_of(ask=lambda state: Scripted().invoke("hi")), QUESTION)
    assert (heard.of(eventbus.RetryEvent), len(heard.of(eventbus.LlmGenerationRequestEvent))) == ([], 1)


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "batch"])
def test_with_retry_does_not_retry_a_refusal(how):
    call = getattr(Scripted().with_retry(wait_exponential_jitter=False), how)
    with listening(Budget(llm_calls=0)) as heard, pytest.raises(BudgetExceeded):
        asyncio.run(call("hi")) if how == "ainvoke" else call(["hi"] if how == "batch" else "hi")
    assert (heard.of(eventbus.RetryEvent), len(heard.of(eventbus.LlmGenerationRequestEvent))) == ([], 1)


def test_attempts_that_a_guard_refuses_are_numbered_when_only_the_handler_is_passed():
    uninstrument()
    graph, model = (
        graph_of(ask=lambda state: Scripted().invoke("hi")),
        Scripted().with_retry(wait_exponential_jitter=False),
    )
    for runnable, value in [(graph, QUESTION), (model, "hi")]:
        with listening(Budget(llm_calls=0)) as heard, pytest.raises(BudgetExceeded):
            runnable.invoke(value, {"callbacks": [EventBusCallbackHandler()]})
        assert [event.attempt for event in heard.of(eventbus.RetryEvent)] == [1, 2]


@each_run
def test_a_thread_is_a_conversation(how):
    reports = []
    with listening(Scratchpad(on_end=reports.append)) as heard:
        RUNS[how](agent_graph(calling("weather"), [weather], checkpointer=InMemorySaver()), QUESTION)
    assert {event.span.conversation_id for event in heard} == {"t1"}
    assert tree(heard)[:2] == ["conversation", "conversation/agent"]
    assert [(report.conversation_id, report.stats.llm_calls.total) for report in reports] == [("t1", 2)]


def test_the_callers_own_conversation_comes_before_the_thread():
    with listening() as heard, eventbus.conversation_span("mine"):
        graph_of(a=lambda state: None).invoke(QUESTION, THREAD)
    assert {event.span.conversation_id for event in heard} == {"mine"}


def test_the_conversation_of_a_refused_agent_ends():
    config = {"configurable": {"thread_id": 7}, "metadata": {"lc_agent_name": "main"}}
    with listening(Budget(tokens=0)) as heard, pytest.raises(BudgetExceeded):
        graph_of(a=lambda state: None).invoke(QUESTION, config)
    assert (outcomes(heard), heard[0].span.conversation_id) == ({"main": "cancelled", "conversation": "cancelled"}, "7")


def marked_agent(name, called, tools):
    """With the metadata that `create_agent(name=...)` sets."""
    agent = create_react_agent(lambda state, runtime: RunnableLambda(calling(called, len(tools))), tools, name=name)
    return agent.with_config(metadata={"lc_agent_name": name})


@each_run
@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("inner", ["researcher", "main", "agent"], ids=["own name", "callers name", "a nodes name"])
def test_named_agents_are_agent_spans_at_any_depth(how, inner):
    @tool
    def research(city: str) -> str:
        """Ask another agent, and a plain graph."""
        graph_of(a=lambda state: None).invoke(QUESTION)
        return marked_agent(inner, "", []).invoke(QUESTION)["messages"][-1].text

    with listening(stats := RunStats(prices=False)) as heard:
        RUNS[how](marked_agent("main", "research", [research]), QUESTION)
    paths = [event.span.agent_path for event in heard.of(eventbus.LlmGenerationResponseEvent)]
    assert (paths, stats.agent_calls.succeeded) == ([("main",), ("main", inner), ("main",)], 2)


@each_run
def test_an_unknown_tool_is_reported_once_and_not_again_from_history(how):
    graph = agent_graph(calling("nope"), [weather], checkpointer=InMemorySaver())
    with listening() as heard:
        RUNS[how](graph, QUESTION)
        RUNS[how](graph, QUESTION)
        RUNS[how](graph, graph.get_state(THREAD).values)
    missing = [(event.tool_request, event.span.name) for event in heard.of(eventbus.ToolNotFoundEvent)]
    assert missing == [(eventbus.ToolRequest("nope", {"city": "Lima"}, "call-1"), "tools")]


@dataclasses.dataclass
class State:
    messages: list


@pytest.mark.parametrize(
    "shape",
    [lambda asked: [asked], lambda asked: State([asked]), lambda asked: asked.tool_calls],
    ids=["messages", "dataclass", "calls"],
)
def test_an_unknown_tool_is_told_from_bad_arguments_in_any_input(shape):
    asked = AIMessage("", tool_calls=[{"name": name, "args": {}, "id": name} for name in ("nope", "weather")])
    inner = RunnableLambda(lambda value: ToolNode([weather]).invoke(value), name="inner")

    def wrapper(state):
        answers = inner.invoke(shape(asked))
        return {"messages": answers} if isinstance(answers, list) else answers

    with listening() as heard:
        graph_of(wrapper=wrapper).invoke({"messages": [asked]})
        graph_of(tools=ToolNode([weather])).invoke({"messages": [asked]})
    missing = [(event.tool_request.name, event.span.name) for event in heard.of(eventbus.ToolNotFoundEvent)]
    assert missing == [("nope", "inner"), ("nope", "tools")]


@pytest.mark.above_floor  # LangGraph 1.0 does not mark a graph's run in its metadata
def test_a_graph_that_is_hidden_from_its_callback_is_logged_once(monkeypatch, caplog):
    original = CallbackManager.on_chain_start
    monkeypatch.setattr(log, "_logged", {})
    monkeypatch.setattr(CallbackManager, "on_chain_start", lambda *args, **kwargs: original(*args, **kwargs))
    graph = create_react_agent(Scripted(reply=lambda messages: AIMessage("Sunny")), [])
    with listening():
        for _ in range(2):
            graph.invoke({"messages": [("user", "hi")]})
    [message] = [record.getMessage() for record in caplog.records if record.name == "eventbus"]
    assert message.startswith("Could not find LangGraph among a callback's callers")
