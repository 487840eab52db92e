"""A scripted chat model, a tool, a small agent graph, and views of what a run recorded."""

import asyncio
import re
from collections.abc import Callable

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import RetryPolicy

from eventbus import EndSpanEvent, StartSpanEvent, TokenUsage
from tests.adapters.sdk_samples import read_all

USAGE = TokenUsage(7, 3, cached_tokens=2)
COUNTS = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10, "input_token_details": {"cache_read": 2}}
QUESTION = {"messages": [("user", "Lima?")]}
THREAD = {"configurable": {"thread_id": "t1"}}
RUNS = {
    "invoke": lambda graph, value: graph.invoke(value, config_of(graph)),
    "ainvoke": lambda graph, value: asyncio.run(graph.ainvoke(value, config_of(graph))),
    "stream": lambda graph, value: list(graph.stream(value, config_of(graph), stream_mode="messages")),
    "astream": lambda graph, value: asyncio.run(
        read_all(graph.astream(value, config_of(graph), stream_mode="messages"))
    ),
}
each_run = pytest.mark.parametrize("how", RUNS)


class Scripted(BaseChatModel):
    model_name: str = "scripted-1"
    reply: Callable = lambda messages: AIMessage("It is sunny", usage_metadata=COUNTS)

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self.bind(tools=[convert_to_openai_tool(each) for each in tools])

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self.reply(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self.reply(messages)
        for word in re.findall(r"\S+\s*", reply.content):
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        last = AIMessageChunk("", tool_calls=reply.tool_calls, usage_metadata=reply.usage_metadata)
        yield ChatGenerationChunk(message=last)


def chat_model(server, **options):
    clients = {"http_client": server.http_client(), "http_async_client": server.http_client(is_async=True)}
    return ChatOpenAI(**{"model": "model", "api_key": "k", "base_url": "http://127.0.0.1:9", **clients, **options})


@tool
def weather(city: str) -> str:
    """Get the weather in a city."""
    return "sunny"


def agent_graph(call_model, tools, **options):
    """`call_model` takes the messages so far, and returns the next."""
    graph = StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [call_model(state["messages"])]})
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return graph.compile(name="agent", **options)


def asking(name, *cities):
    calls = [{"name": name, "args": {"city": city}, "id": f"call-{city}"} for city in cities or ["Lima"]]

    def reply(messages):
        return AIMessage("", tool_calls=calls if len(messages) == 1 else [], usage_metadata=COUNTS)

    return Scripted(reply=reply)


def config_of(graph):
    return THREAD if graph.checkpointer else None


def graph_of(name="graph", **nodes):
    graph = StateGraph(MessagesState)
    for node, work in nodes.items():
        graph.add_node(node, work, retry_policy=RetryPolicy(initial_interval=0.001, jitter=False))
        graph.add_edge(START, node)
    return graph.compile(name=name)


def tree(heard):
    """The path of every span, sorted. Checks that each has ended exactly once."""
    paths = {None: ""}
    for event in heard.of(StartSpanEvent):
        paths[event.span.span_id] = f"{paths[event.span.parent_span_id]}/{event.span.name}".lstrip("/")
    del paths[None]
    assert sorted(event.span.span_id for event in heard.of(EndSpanEvent)) == sorted(paths)
    return sorted(paths.values())


def outcomes(heard):
    return {event.span.name: event.outcome for event in heard.of(EndSpanEvent)}
