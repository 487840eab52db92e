"""The WSGI middleware against the protocol itself."""

import contextvars
import gc
import io
import sys
from wsgiref.util import FileWrapper, setup_testing_defaults
from wsgiref.validate import validator

import pytest

import eventbus
from eventbus import EndSpanEvent, RunCancelled, get_current_span, has_listeners, register_event_listeners, tool_span
from eventbus.integrations import asgi
from eventbus.integrations.wsgi import EventBusMiddleware, HttpResponseEvent
from tests.support import Heard, say

HEADERS = [("Content-Type", "text/plain")]
TRACE = "0af7651916cd43dd8448eb211c80319c"
TRACEPARENT = f"00-{TRACE}-b7ad6b7169203331-01"


def call(app, statuses=None, **environ):
    def start_response(status, headers, exc_info=None):
        if statuses is not None:
            statuses.append(status)
        return lambda chunk: None

    setup_testing_defaults(environ)
    return app({"QUERY_STRING": ""} | environ, start_response)


def read(body):
    try:
        return b"".join(body)
    finally:
        getattr(body, "close", tuple)()


def story(heard):
    return [event.status_code for event in heard.of(HttpResponseEvent)], heard.of(EndSpanEvent)[-1].outcome


def streaming(environ, start_response):
    start_response("200 OK", HEADERS)
    with tool_span("step"):
        for _ in range(2):
            say(environ.get("who"))
            yield b"x"


def test_it_keeps_to_the_protocol():
    assert read(call(validator(EventBusMiddleware(validator(streaming), [heard := Heard()])))) == b"xx"
    assert story(heard) == ([200], "ok")


def test_its_event_is_the_asgi_one_under_the_recorded_path():
    assert HttpResponseEvent is asgi.HttpResponseEvent
    info = HttpResponseEvent(status_code=200).to_tracing_info()
    assert info["event_class"] == "eventbus.integrations.asgi.HttpResponseEvent"


def test_bodies_that_one_thread_reads_in_turn_stay_apart():
    heard = {"a": Heard(), "b": Heard()}
    app = EventBusMiddleware(streaming, lambda environ: [heard[environ["who"]]])
    with register_event_listeners([outer := Heard()]):
        bodies = [call(app, who=who) for who in heard]
        for body in bodies * 2:
            next(body)
            assert get_current_span() is None
            say("server")
        list(map(read, bodies))
    assert (heard["a"].texts, heard["b"].texts, outer.texts) == (["a"] * 2, ["b"] * 2, ["server"] * 4)
    assert not has_listeners()


def test_the_applications_context_variables_outlast_a_request():
    connection = contextvars.ContextVar("connection")

    def app(environ, start_response):
        connection.set("kept")
        return streaming(environ, start_response)

    read(call(EventBusMiddleware(app, [Heard()])))
    assert connection.get() == "kept"


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_a_body_that_is_not_read_to_its_end_is_cancelled(ending):
    body = call(EventBusMiddleware(streaming, [heard := Heard()]))
    next(body)
    if ending == "close":
        body.close()
    del body
    gc.collect()
    assert [end.outcome for end in heard.of(EndSpanEvent)] == ["cancelled", "cancelled"]


def test_a_server_may_stop_at_the_content_length():
    def app(environ, start_response):
        start_response("200 OK", [("Content-Length", "2")])
        yield b"ok"

    body = call(EventBusMiddleware(app, [heard := Heard()]))
    next(body)
    body.close()
    assert story(heard) == ([200], "ok")


@pytest.mark.parametrize(("chunks", "status"), [(None, 500), (0, 500), (1, 200)])
def test_an_exception_passes_and_ends_the_root_span(chunks, status):
    def body():
        yield from [b"x"] * chunks
        raise KeyError

    def app(environ, start_response):
        start_response("200 OK", HEADERS)
        return {}["missing"] if chunks is None else body()

    with pytest.raises(KeyError):
        read(call(EventBusMiddleware(app, [heard := Heard()])))
    assert story(heard) == ([status], "error")
    assert isinstance(heard.of(EndSpanEvent)[-1].exception, KeyError)


def test_a_replaced_status_is_the_one_recorded():
    def app(environ, start_response):
        start_response("200 OK", HEADERS)
        start_response("503 Busy", HEADERS, sys.exc_info())(b"sorry")
        return []

    read(call(EventBusMiddleware(app, [heard := Heard()])))
    assert story(heard) == ([503], "error")


def test_lists_and_files_reach_the_server_as_they_are_and_other_readers_are_heard():
    class Speech(io.RawIOBase):
        def read(self, size):
            say("speaking")
            return b""

    def app(environ, start_response):
        start_response("200 OK", HEADERS)
        return environ["body"]

    observed = EventBusMiddleware(app, [heard := Heard()])
    with open(__file__, "rb") as file:
        for body in ([b"ok"], FileWrapper(file)):
            assert call(observed, body=body) is body
    read(call(observed, body=FileWrapper(Speech())))
    assert (story(heard), heard.texts) == (([200] * 3, "ok"), ["speaking"])


@pytest.mark.parametrize(("header", "continues"), [(TRACEPARENT, True), (f"{TRACEPARENT},{TRACEPARENT}", False)])
def test_the_root_span_takes_the_arguments(header, continues):
    options = {"tags": lambda environ: [environ["who"]], "metadata": {"a": 1}, "span_name": lambda environ: "page"}
    app = EventBusMiddleware(streaming, [heard := Heard()], **options)
    read(call(app, who="tenant:acme", HTTP_TRACEPARENT=header, REMOTE_ADDR="127.0.0.1"))
    root = heard.events[0].span
    assert (root.name, root.tags, dict(root.metadata)) == ("page", ("tenant:acme",), {"a": 1})
    assert (root.trace_id == TRACE) is continues


async def async_function(argument):
    return []


@pytest.mark.parametrize("listeners", [lambda environ: environ["missing"], lambda environ: [async_function]])
@pytest.mark.parametrize(
    ("choice", "status"), [({"on_listeners_error": "serve"}, "200 OK"), ({}, "500 Internal Server Error")]
)
def test_a_failing_listeners_function(listeners, choice, status, caplog):
    read(call(EventBusMiddleware(streaming, listeners, **choice), statuses := []))
    assert statuses == [status]
    assert "listeners function failed" in caplog.text


@pytest.mark.parametrize("listeners", [async_function, [async_function]])
def test_what_is_async_is_refused_at_once(listeners):
    with pytest.raises(TypeError, match="WSGI has no event loop"):
        EventBusMiddleware(streaming, listeners)


def test_a_tripped_guard_refuses_its_request_and_no_later_one():
    (token := eventbus.CancellationToken()).cancel()
    with pytest.raises(RunCancelled):
        call(EventBusMiddleware(streaming, [token]))
    with tool_span("afterwards"):
        assert not has_listeners()


def test_flask_keeps_its_request_in_a_stream_and_its_callbacks_in_the_block():
    flask = pytest.importorskip("flask")
    from werkzeug.middleware.dispatcher import DispatcherMiddleware

    site, shop = flask.Flask("site"), flask.Flask("shop")

    @shop.get("/orders/<int:number>")
    def order(number):
        response = flask.Response(flask.stream_with_context(flask.request.path for _ in range(1)))
        response.call_on_close(lambda: say("closing"))
        return response

    site.wsgi_app = EventBusMiddleware(DispatcherMiddleware(site.wsgi_app, {"/shop": shop}), [heard := Heard()])
    with site.test_client().get("/shop/orders/7") as response:
        assert response.text == "/orders/7"
    assert (story(heard), heard.texts) == (([200], "ok"), ["closing"])
    assert heard.of(HttpResponseEvent)[0].route == "/.../orders/<int:number>"
