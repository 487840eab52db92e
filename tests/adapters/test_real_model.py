"""End to end on llama.cpp: a tool gets called, and our totals equal those in the bytes that the server sent."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest
from langchain_openai import ChatOpenAI

from eventbus import LlmGenerationResponseEvent, ToolExecutionResultEvent
from eventbus.agent import AgentExecutor
from eventbus.integrations import instrument
from eventbus.integrations.openai import OpenAIModel
from eventbus.listeners import RunStats
from tests.adapters.langchain_samples import agent_graph, tree, weather
from tests.adapters.sdk_samples import listening

ASK = [{"role": "user", "content": "Call weather for Paris."}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "Get the weather in a city."}


class Wire(httpx2.HTTPTransport):
    """Keeps a copy of each reply, below the SDK and the adapter."""

    def __init__(self):
        super().__init__()
        self.bodies = []

    def handle_request(self, request):
        response = super().handle_request(request)
        self.bodies.append(body := bytearray())
        response.stream = Copying(response.stream, body)
        return response

    def totals(self):
        inputs = outputs = 0
        for body in self.bodies:
            counts = {}
            for line in body.splitlines():
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    counts.update((event.get("response") or event.get("message") or event).get("usage") or {})
            inputs += sum(counts.get(key, 0) for key in ("prompt_tokens", "input_tokens", "cache_read_input_tokens"))
            outputs += counts.get("completion_tokens") or counts["output_tokens"]
        return inputs, outputs


class Copying(httpx2.SyncByteStream):
    def __init__(self, stream, copy):
        self._stream, self._copy, self.close = stream, copy, stream.close

    def __iter__(self):
        for piece in self._stream:
            self._copy += piece
            yield piece


def chat(url, http_client, tools):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http_client)
    options = {"tools": [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}], "tool_choice": "required"}
    options = {"temperature": 0, "stream_options": {"include_usage": True}, **(options if tools else {})}
    return client.chat.completions.create(
        model="m", messages=ASK, max_tokens=48 if tools else 8, stream=True, **options
    )


def responses(url, http_client, tools):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http_client)
    options = (
        {"tools": [{"type": "function", **TOOL, "parameters": SCHEMA}], "tool_choice": "required"} if tools else {}
    )
    limit = 48 if tools else 8
    return client.responses.create(model="m", input=ASK, max_output_tokens=limit, temperature=0, stream=True, **options)


def messages(url, http_client, tools):
    client = anthropic.Anthropic(base_url=url, api_key="none", http_client=http_client)
    options = {"tools": [{**TOOL, "input_schema": SCHEMA}], "tool_choice": {"type": "any"}} if tools else {}
    options["extra_body"] = {"temperature": 0}
    return client.messages.create(model="m", messages=ASK, max_tokens=48 if tools else 8, stream=True, **options)


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_an_sdk_streams_text_and_a_tool_call(llm_url, ask):
    wire, stats = Wire(), RunStats()
    with httpx2.Client(transport=wire) as http_client, instrument(), listening(stats) as heard:
        list(ask(llm_url, http_client, tools=False))
        assert len(heard.chunks) > 1 and "".join(heard.chunks) == str(heard.response.completion)
        list(ask(llm_url, http_client, tools=True))
    text, call = heard.of(LlmGenerationResponseEvent)
    assert (text.outcome, call.outcome) == ("ok", "ok")
    request = call.completion.message.tool_requests[0]
    assert (request.name, list(request.args)) == ("weather", ["city"])
    assert (stats.usage.input_tokens, stats.usage.output_tokens) == wire.totals()


def test_a_langgraph_agent_streams_and_calls_a_tool(llm_url):
    def call_model(history):
        if len(history) == 1:
            return model.bind_tools([weather], tool_choice="required").invoke(history, max_tokens=48)
        return model.invoke(history, max_tokens=8)

    wire, stats = Wire(), RunStats()
    with httpx2.Client(transport=wire) as http_client, instrument(), listening(stats) as heard:
        connection = {"base_url": f"{llm_url}/v1", "api_key": "none", "http_client": http_client}
        model = ChatOpenAI(model="m", temperature=0, stream_usage=True, **connection)
        list(agent_graph(call_model, [weather]).stream({"messages": ASK}, stream_mode="messages"))
    assert "agent/tools/weather" in tree(heard) and heard.chunks
    assert heard.of(ToolExecutionResultEvent)[0].tool_result.content == "sunny"
    assert stats.llm_calls.total == len(wire.bodies) == 2
    assert (stats.usage.input_tokens, stats.usage.output_tokens) == wire.totals()


def test_the_reference_agent_calls_a_tool(llm_url):
    model = OpenAIModel("m", base_url=f"{llm_url}/v1", temperature=0, max_tokens=48, tool_choice="required")
    with instrument(), listening() as heard:
        asyncio.run(AgentExecutor(model, [weather.func], max_iterations=1).run(ASK[0]["content"]))
    assert heard.of(ToolExecutionResultEvent)[0].tool_result.content == "sunny"
    assert heard.response.completion.token_usage.total_tokens > 0
