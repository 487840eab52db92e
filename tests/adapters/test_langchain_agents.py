"""Prebuilt agents, their middleware, and pauses."""

import asyncio

import pytest
from langchain.agents import create_agent, middleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent
from langgraph.types import Command, interrupt

import eventbus
from eventbus import ToolRequest
from eventbus.agent import needs_confirmation
from eventbus.integrations.agui import agui_stream
from eventbus.integrations.langchain import EventBusCallbackHandler, instrument, uninstrument
from eventbus.listeners import Budget
from tests.adapters.langchain_samples import (
    QUESTION,
    RUNS,
    THREAD,
    Scripted,
    asking,
    each_run,
    graph_of,
    outcomes,
    tree,
    weather,
)
from tests.adapters.sdk_samples import listening
from tests.web.agui_rules import parse

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent")
each_factory = pytest.mark.parametrize("make_agent", [create_agent, create_react_agent], ids=["agent", "react"])


@pytest.fixture(autouse=True)
def instrumented():
    with instrument():
        yield


def two_steps(**options):
    graph = StateGraph(MessagesState).add_sequence([("a", lambda state: None), ("b", lambda state: None)])
    return graph.add_edge(START, "a").compile(name="graph", checkpointer=InMemorySaver(), **options)


@each_run
@each_factory
def test_a_prebuilt_agent_is_an_agent_span_at_any_depth(how, make_agent):
    @tool
    def research(city: str) -> str:
        """Ask a plain graph, and an agent that has no name."""
        graph_of(agent=lambda state: None, tools=lambda state: None).invoke(QUESTION)
        return make_agent(Scripted(), []).invoke(QUESTION)["messages"][-1].content

    with listening() as heard:
        RUNS[how](make_agent(asking("research"), [research], name="main"), QUESTION)
    paths = [event.span.agent_path for event in heard.of(eventbus.LlmGenerationResponseEvent)]
    assert paths == [("main",), ("main", "LangGraph"), ("main",)]
    assert len(heard.of(eventbus.AgentExecutionStartedEvent)) == 2
    assert heard.of(eventbus.ToolExecutionStartEvent)[0].tool_request.tool_request_id == "call-Lima"


@each_run
def test_a_graph_with_an_agents_node_names_is_a_flow(how):
    with listening() as heard:
        RUNS[how](graph_of(agent=lambda state: None, tools=lambda state: None), QUESTION)
    assert type(heard[0]) is eventbus.FlowExecutionStartedEvent


@each_run
@pytest.mark.parametrize("pause", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}], ids=["before", "after"])
def test_a_breakpoint_is_a_pause(how, pause):
    graph = two_steps(**pause)
    with listening() as paused:
        RUNS[how](graph, QUESTION)
    with listening() as resumed:
        RUNS[how](graph, None)
    assert outcomes(paused) == {"a": "ok", "graph": "interrupted", "conversation": "interrupted"}
    assert [paused[-1].execution_status] == list(pause)
    assert outcomes(resumed) == dict.fromkeys(["b", "graph", "conversation"], "ok")


def test_a_handler_passed_by_hand_hears_of_a_breakpoint():
    uninstrument()
    with listening() as heard:
        two_steps().invoke(QUESTION, {**THREAD, "callbacks": [EventBusCallbackHandler()]}, interrupt_before=["b"])
    assert outcomes(heard)["graph"] == "interrupted"


@each_run
def test_a_run_whose_refusal_is_swallowed_shows_as_stopped(how):
    def forgiving(state):
        try:
            Scripted().invoke("hi")
        except Exception:
            return None

    with listening(Budget(llm_calls=0)) as heard:
        RUNS[how](graph_of(ask=forgiving), QUESTION)
    assert (heard[-1].span.name, heard[-1].outcome, heard[-1].stopped_by) == ("graph", "cancelled", "budget:llm_calls")


def reviewed(model, **options):
    review = middleware.HumanInTheLoopMiddleware({"weather": True}, **options)
    return create_agent(model, [weather], middleware=[review], checkpointer=InMemorySaver())


def answers(heard):
    ends = heard.of(eventbus.ToolConfirmationRequestEndEvent)
    assert len(ends) == len(heard.of(eventbus.ToolConfirmationRequestStartEvent))
    return {event.tool_request.tool_request_id: (event.outcome, event.tool_request) for event in ends}


@each_run
def test_a_reviewers_decisions_are_confirmations(how):
    agent = reviewed(asking("weather", "Lima", "Oslo", "Rome"))
    edit = {"type": "edit", "edited_action": {"name": "weather", "args": {"city": "Bern"}}}
    with listening() as paused:
        RUNS[how](agent, QUESTION)
    with listening() as resumed:
        RUNS[how](
            agent, Command(resume={"decisions": [{"type": "approve"}, {"type": "reject", "message": "No"}, edit]})
        )
    assert answers(paused) == {
        f"call-{city}": ("interrupted", ToolRequest("weather", {"city": city}, f"call-{city}"))
        for city in ("Lima", "Oslo", "Rome")
    }
    assert answers(resumed) == {
        "call-Lima": ("ok", ToolRequest("weather", {"city": "Lima"}, "call-Lima", True)),
        "call-Oslo": ("ok", ToolRequest("weather", {"city": "Oslo"}, "call-Oslo", False, "No")),
        "call-Rome": ("ok", ToolRequest("weather", {"city": "Bern"}, "call-Rome", True)),
    }
    assert sum(path.endswith("after_model/weather") for path in tree(resumed)) == 3


@pytest.mark.above_floor
def test_a_decision_per_call_is_a_confirmation():
    agent = reviewed(asking("weather"), interrupt_mode="per_call")
    agent.invoke(QUESTION, THREAD)
    with listening() as heard:
        agent.invoke(Command(resume={"type": "reject"}), THREAD)
    assert answers(heard) == {"call-Lima": ("ok", ToolRequest("weather", {"city": "Lima"}, "call-Lima", False))}


def interrupts_of(work, **options):
    async def read():
        return "".join([frame async for frame in agui_stream(eventbus.stream_events(work), **options)])

    return parse(asyncio.run(read()))[-1]["outcome"]["interrupts"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_parallel_interrupts_reach_agui_with_ids_that_resume_them(is_nested):
    given = {}
    graph = graph_of(
        a=lambda state: given.update(a=interrupt("A?")), b=lambda state: given.update(b=interrupt({"ask": "B?"}))
    )
    graph = (graph_of(sub=graph) if is_nested else graph).copy({"checkpointer": InMemorySaver()})
    entries = interrupts_of(graph.ainvoke(QUESTION, THREAD), masking=eventbus.UNMASKED)
    replies = {each["id"]: each.get("message") or each["metadata"]["value"]["ask"] for each in entries}
    graph.invoke(Command(resume=replies), THREAD)
    assert (len(entries), given) == (2, {"a": "A?", "b": "B?"})


def test_agui_masks_an_interrupts_question_and_names_a_breakpoint():
    (masked,) = interrupts_of(graph_of(a=lambda state: interrupt("hush")).ainvoke(QUESTION))
    (paused,) = interrupts_of(two_steps(interrupt_before=["b"]).ainvoke(QUESTION, THREAD))
    assert (sorted(masked), paused["reason"]) == (["id", "reason"], "interrupt_before")


@each_factory
@pytest.mark.parametrize(("how", "is_async"), [("invoke", False), ("ainvoke", False), ("ainvoke", True)])
def test_a_tool_that_needs_confirmation_does_not_run(make_agent, how, is_async):
    refunds = []

    def refund(city: str) -> None:
        """Pay back."""
        refunds.append(city)

    async def arefund(city: str) -> None:
        """Pay back."""
        refunds.append(city)

    uninstrument()
    marked = needs_confirmation(arefund if is_async else refund)
    try:
        told = RUNS[how](make_agent(asking(marked.__name__), [marked]), QUESTION)["messages"][2].content
    except PermissionError as error:  # some versions show a tool's error to the model instead
        told = str(error)
    assert (refunds, "needs confirmation" in told) == ([], True)


def test_a_model_called_under_detach_in_a_node_reports_only_to_the_block_there():
    def aside():
        Scripted().invoke("unheard")
        with listening() as heard:
            Scripted().invoke("hi")
        inner.extend(tree(heard))

    inner = []
    with listening() as outer:
        graph_of(node=lambda state: eventbus.detach(aside)()).invoke(QUESTION)
    assert (inner, tree(outer)) == (["scripted-1"], ["graph", "graph/node"])
