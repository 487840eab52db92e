"""A scripted chat model, a tool, a small agent graph, and views of what a run recorded."""

import re
from collections.abc import Callable

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from eventbus import EndSpanEvent, StartSpanEvent, TokenUsage

USAGE = TokenUsage(7, 3, cached_tokens=2)
COUNTS = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10, "input_token_details": {"cache_read": 2}}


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
    return ChatOpenAI(model="model", api_key="k", base_url="http://127.0.0.1:9", **clients, **options)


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
