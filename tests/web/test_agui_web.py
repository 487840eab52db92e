"""AG-UI behind a real server."""

import asyncio
import subprocess
import sys
import threading
import time

import httpx
import pytest
from ag_ui.core import RunAgentInput
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import eventbus
from eventbus import ToolRequest
from eventbus.agent import AgentExecutor, ScriptedModel
from eventbus.integrations import instrument
from eventbus.integrations.agui import agui_response, agui_stream
from eventbus.integrations.asgi import EventBusMiddleware
from eventbus.listeners import Budget
from eventbus.recording import Recorder
from tests.web.agui_rules import of_type, parse, texts
from tests.web.servers import serving, wait_until


def test_an_endpoint_streams_a_run():
    app = FastAPI()

    @app.post("/")
    async def chat(request: RunAgentInput):
        stream = AgentExecutor(ScriptedModel(["héllo there"])).stream_events(request.messages[-1].content)
        return agui_response(stream, thread_id=request.thread_id, run_id=request.run_id)

    with serving(app) as url:
        body = {"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": "hi"}]}
        response = httpx.post(url, json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["x-accel-buffering"] == "no"
    events = parse(response.text)
    assert (events[0]["runId"], texts(events)) == ("r", ["héllo there"])
    assert len(of_type(events, "TEXT_MESSAGE_CONTENT")) == 2


def plain_response(stream):
    return StreamingResponse(agui_stream(stream), media_type="text/event-stream")


@pytest.mark.parametrize("respond", [agui_response, plain_response])
def test_a_disconnect_stops_the_run_and_its_subagent_in_a_thread(respond):
    heard, stopped_by, app = [], [], FastAPI()

    def think():
        time.sleep(0.05)

    def research():
        """Would go on for 50 seconds, in a thread with an event loop of its own."""
        model = ScriptedModel([ToolRequest("think")] * 1000)
        try:
            asyncio.run(AgentExecutor(model, [think], name="researcher", max_iterations=1000).run("?"))
        except BaseException as error:
            stopped_by.append((type(error), threading.current_thread().name))
            raise

    @app.get("/")
    async def chat():
        return respond(AgentExecutor(ScriptedModel([ToolRequest("research")]), [research]).stream_events("?"))

    with serving(EventBusMiddleware(app, [heard.append])) as url:
        with httpx.stream("GET", url) as response:
            next(line for line in response.iter_lines() if '"think"' in line)
        wait_until(lambda: stopped_by)
    assert stopped_by == [(eventbus.RunCancelled, "eventbus tool")]
    started = {event.span.span_id for event in heard if isinstance(event, eventbus.StartSpanEvent)}
    ends = [event for event in heard if isinstance(event, eventbus.EndSpanEvent)]
    assert {event.span.span_id for event in ends} == started
    outcomes = {event.span.name: event.outcome for event in ends}
    assert [outcomes[name] for name in ("HTTP GET", "agent", "researcher")] == ["cancelled"] * 3


def test_a_silent_run_is_cancelled_under_a_server_that_expects_writes_to_fail():
    async def main():
        began, outcomes = asyncio.Event(), []

        async def hang():
            began.set()
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                outcomes.append("cancelled")
                raise

        async def receive():
            await began.wait()
            return {"type": "http.disconnect"}

        scope = {"type": "http", "asgi": {"spec_version": "2.4"}}
        await agui_response(eventbus.stream_events(hang))(scope, receive, lambda message: asyncio.sleep(0))
        return outcomes

    assert asyncio.run(asyncio.wait_for(main(), 30)) == ["cancelled"]


@pytest.mark.parametrize("streams", [True, False])
def test_an_instrumented_sdk_call_reaches_the_browser_once(llm_url, streams):
    import openai

    app, replies = FastAPI(), []
    client = openai.OpenAI(base_url=f"{llm_url}/v1", api_key="unused")

    def ask():
        messages = [{"role": "user", "content": "Say hello."}]
        reply = client.chat.completions.create(model="local", messages=messages, max_tokens=6, stream=streams)
        if streams:
            replies.extend(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
        else:
            replies.append(reply.choices[0].message.content)

    app.get("/")(lambda: agui_response(eventbus.stream_events(ask)))
    with instrument(client), serving(app) as url:
        events = parse(httpx.get(url, timeout=100).text)
    assert texts(events) == ["".join(replies)]


@pytest.mark.parametrize("respond", [agui_response, plain_response])
def test_a_request_ends_as_its_run_did_and_show_names_its_route_and_the_cause(respond, tmp_path):
    app, path = FastAPI(), tmp_path / "run.jsonl"

    async def work(how):
        with eventbus.agent_span("a"), eventbus.llm_span("m", "hi") if how == "stop" else eventbus.tool_span("t"):
            if how != "succeed":
                raise ConnectionError if how == "fail" else eventbus.RunInterrupted

    @app.get("/{how}")
    async def chat(how: str):
        return respond(eventbus.stream_events(work(how)))

    with Recorder(path) as file, serving(EventBusMiddleware(app, lambda scope: [file, Budget(llm_calls=0)])) as url:
        for how in ("fail", "stop", "pause", "succeed"):
            parse(httpx.get(f"{url}/{how}").text)
    # In a process of its own, where nothing else has imported the middleware's event.
    shown = subprocess.check_output([sys.executable, "-X", "utf8", "-m", "eventbus", "show", path], encoding="utf-8")
    failed, stopped, paused, succeeded = shown.split("\n\n")
    assert "✗ HTTP GET /{how} (200)  failed: ConnectionError" in failed
    assert "root cause: ConnectionError in tool t" in failed
    assert "stopped: BudgetExceeded in llm m" in stopped
    assert "- HTTP GET /{how} (200)  interrupted" in paused
    assert "✓ HTTP GET /{how} (200)" in succeeded
    assert "status_code=200 · route=/{how}" in succeeded
