"""LangChain's ways to call a tool that the shared scenarios leave out."""

import asyncio
import contextlib

import pytest

import eventbus as bus
from eventbus.listeners import ToolDenied, ToolPolicy
from tests.guards.answers import standing_in

tools = pytest.importorskip("langchain_core.tools")
CALL = {"type": "tool_call", "name": "refund", "args": {}, "id": "c1"}


@pytest.fixture
def ran():
    return []


@pytest.fixture
def refund(ran):
    async def work():
        return ran.append(True) or "done"

    with bus.instrument(libraries=["langchain"]):
        yield tools.StructuredTool.from_function(lambda: ran.append(True) or "done", work, "refund", "Refunds.")


@pytest.fixture(params=["invoke", "ainvoke"])
def invoke(request):
    return lambda tool, given: tool.invoke(given) if request.param == "invoke" else asyncio.run(tool.ainvoke(given))


def test_a_models_call_gets_an_error_message_and_a_direct_caller_the_denial(refund, ran, invoke, caplog):
    with bus.register_event_listeners([ToolPolicy(confirm={"refund": lambda request: "closed"})]):
        message = invoke(refund, CALL)
        with pytest.raises(ToolDenied, match="closed"):
            invoke(refund, {})
    assert (message.status, message.tool_call_id, "closed" in message.content) == ("error", "c1", True)
    assert (ran, caplog.text) == ([], "")


def test_an_answer_is_for_one_call_only(refund, ran, invoke):
    with bus.register_event_listeners([standing_in("recorded")]):
        assert invoke(refund, {}) == "recorded"
    with bus.register_event_listeners([ToolPolicy(confirm={"refund": lambda request: True})]):
        assert (invoke(refund, {}), ran) == ("done", [True])


def test_an_artifact_is_recorded_and_can_be_given_back(refund):
    search = tools.StructuredTool.from_function(lambda: ("found", [1]), None, "refund", "Finds.")
    search.response_format = "content_and_artifact"
    with bus.register_event_listeners([(heard := []).append]):
        live = search.invoke(CALL)
    search.func = lambda: pytest.fail("the tool ran")
    with bus.register_event_listeners([standing_in(heard[-1].tool_result.content)]):
        assert search.invoke(CALL) == live
    assert live.artifact == [1]


@pytest.mark.parametrize("runner", ["a ToolNode", "a node of one's own", "no graph"])
def test_only_a_tool_that_a_tool_node_runs_is_left_to_its_span(refund, ran, runner):
    samples = pytest.importorskip("tests.adapters.langchain_samples")
    model = samples.asking("refund").bind_tools([refund, samples.weather])
    graph = samples.agent_graph(model.invoke, [refund if runner == "a ToolNode" else samples.weather])
    stopped = contextlib.nullcontext() if runner == "a ToolNode" else pytest.raises(ToolDenied)
    with bus.register_event_listeners([ToolPolicy(deny="refund"), (heard := []).append]), stopped:
        model.invoke("hi") if runner == "no graph" else graph.invoke(samples.QUESTION)

    [end] = [event for event in heard if isinstance(event, bus.ToolExecutionResultEvent)]
    assert (end.refused, bool(end.inferred), ran) == (True, runner != "a ToolNode", [])


def test_a_tool_node_that_handles_every_error_still_stops(refund, ran):
    graphs, prebuilt = pytest.importorskip("langgraph.graph"), pytest.importorskip("langgraph.prebuilt")
    from langchain_core.messages import AIMessage

    graph = graphs.StateGraph(graphs.MessagesState).add_node("t", prebuilt.ToolNode([refund], handle_tool_errors=True))
    with bus.register_event_listeners([ToolPolicy(deny="refund", on_denial="stop")]), pytest.raises(ToolDenied):
        graph.set_entry_point("t").compile().invoke({"messages": [AIMessage("", tool_calls=[CALL])]})
    assert not ran


def test_other_handlers_hear_one_start_and_one_end_of_a_tool_that_is_answered(refund):
    async def kinds():
        return [event["event"] async for event in refund.astream_events(CALL)]

    with bus.register_event_listeners([standing_in("recorded")]):
        assert asyncio.run(kinds()) == ["on_tool_start", "on_tool_end"]
