"""No log line of the middleware or of AG-UI carries an exception's message, cause or notes."""

import asyncio
import logging

import pytest
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from starlette.requests import ClientDisconnect

import eventbus
from eventbus.integrations.agui import agui_response
from eventbus.integrations.asgi import EventBusMiddleware
from tests.web.test_asgi import Site


def fail(*ignored):
    try:
        raise KeyError("hush-cause")
    except KeyError as cause:
        error = ValueError("hush-message")
        error.add_note("hush-note")
        raise error from cause


def fail_as_a_group():
    try:
        fail()
    except ValueError as error:
        raise ExceptionGroup("hush-group", [error]) from error


@pytest.fixture(autouse=True)
def check_the_log(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    records = caplog.get_records("call")
    text = "\n".join(map(logging.Formatter().format, records))
    assert "ValueError" in text and "in fail" in text
    # A handler such as Sentry's reads the record's own attributes too.
    assert "hush" not in text + repr([vars(record) for record in records])


@pytest.mark.parametrize("on_listeners_error", ["serve", "refuse"])
@pytest.mark.parametrize("argument", ["listeners", "span_name", "tags", "metadata"])
def test_a_function_of_the_scope_that_fails(argument, on_listeners_error):
    response = TestClient(Site(**{argument: fail}, on_listeners_error=on_listeners_error).app).get("/")
    assert "hush" not in response.text


def test_a_listener_that_fails_in_a_request():
    assert TestClient(Site(listeners=[fail]).app).get("/").status_code == 200


@pytest.mark.parametrize("work", [fail, fail_as_a_group])
def test_a_failed_agui_run(work):
    site = Site()

    @site.app.get("/run")
    async def run():
        return agui_response(eventbus.stream_events(work))

    text = TestClient(site.app).get("/run").text
    assert "RUN_ERROR" in text and "hush" not in text


def test_a_generator_that_fails_as_it_is_closed():
    async def body():
        try:
            yield "first"
        finally:
            fail()

    async def send(message):
        if message.get("more_body"):
            raise OSError

    scope = {"type": "http", "method": "GET", "asgi": {"spec_version": "2.4"}}
    with pytest.raises(ClientDisconnect):
        asyncio.run(EventBusMiddleware(StreamingResponse(body()), [])(scope, asyncio.Event().wait, send))
