"""What the middleware says of a request: whose it is, its route and its status; and when it refuses one."""

import asyncio
import copy
import pickle

import httpx
import pytest
from fastapi import APIRouter, FastAPI, Request, WebSocket
from fastapi.responses import PlainTextResponse
from fastapi.testclient import TestClient
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Host, Mount, Route
from starlette.websockets import WebSocketDisconnect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import eventbus
from eventbus.integrations.asgi import EventBusMiddleware, HttpResponseEvent
from eventbus.listeners import Budget, BudgetExceeded
from eventbus.recording import Recorder, read_events
from tests.web.servers import serving
from tests.web.test_asgi import HEADER, Site


def tenant(scope):
    return Request({**scope, "type": "http"}).headers["x-tenant"]


def responses(events):
    return [(event.status_code, event.route) for event in events if isinstance(event, HttpResponseEvent)]


def handshake(url, **options):
    try:
        with connect(f"ws{url[4:]}", proxy=None, **options):
            return 101
    except InvalidStatus as denial:
        return denial.response.status_code


def test_the_tenant_is_on_every_event_of_its_request():
    async def metadata(scope):
        return {"user": f"{tenant(scope)}'s user"}

    site = Site(tags=lambda scope: [f"tenant:{tenant(scope)}"], metadata=metadata)
    site.app.get("/tool")(eventbus.traced(lambda: None))
    for name in ("acme", "globex"):
        TestClient(site.app).get("/tool", headers={"x-tenant": name})
        events = site.requests[-1]
        assert len(events) == 5 and responses(events) == [(200, "/tool")]
        for event in events:
            assert (event.span.tags, event.span.metadata) == ((f"tenant:{name}",), {"user": f"{name}'s user"})
            info = event.to_tracing_info()
            assert (info["tags"], info["metadata.user"]) == ([f"tenant:{name}"], eventbus.MASK)


@pytest.mark.parametrize("tags", ["eu", ["eu"], iter(["eu"])])
def test_tags_and_metadata_may_be_values(tags):
    site = Site(tags=tags, metadata={"release": 7})
    client = TestClient(site.app)
    assert [client.get("/").status_code for _ in range(2)] == [200, 200]
    assert [(events[0].span.tags, events[0].span.metadata) for events in site.requests] == [
        (("eu",), {"release": 7})
    ] * 2


@pytest.mark.parametrize("broken", [tenant, lambda scope: [7], lambda scope: 7])
def test_a_broken_tags_function_costs_only_the_tags(broken, caplog):
    site = Site(tags=broken, metadata={"release": 7})
    client = TestClient(site.app)
    assert [client.get("/").status_code for _ in range(2)] == [200, 200]
    assert (site.requests[0][0].span.tags, site.requests[0][0].span.metadata) == ((), {"release": 7})
    assert caplog.text.count("tags function failed") == 1


@pytest.mark.parametrize("bad", [{"tags": 7}, {"tags": [7]}, {"metadata": ["a"]}, {"on_listeners_error": "raise"}])
def test_a_bad_argument_is_named_at_once(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        EventBusMiddleware(FastAPI(), [], **bad)


def test_a_run_that_is_stopped_and_answered_with_429_is_recorded_as_stopped(tmp_path):
    with Recorder(tmp_path / "run.jsonl") as recorder:
        site = Site(listeners=lambda scope: [recorder, Budget(llm_calls=0)], tags=["tenant:acme"])
        site.app.exception_handler(BudgetExceeded)(lambda request, error: PlainTextResponse("later", 429))

        @site.app.get("/ask")
        async def ask():
            with eventbus.agent_span("helper"), eventbus.llm_span("m", "hi"):
                pass

        assert TestClient(site.app).get("/ask").status_code == 429
    events = list(read_events(tmp_path / "run.jsonl"))
    stops = [(event.span.name, event.stopped_by) for event in events if getattr(event, "outcome", "") == "cancelled"]
    assert stops == [("m", "budget:llm_calls"), ("helper", "budget:llm_calls")]
    assert responses(events) == [(429, "/ask")] and {event.span.tags for event in events} == {("tenant:acme",)}


def test_a_client_cannot_switch_off_its_budget_by_leaving_out_a_header(drops, caplog):
    calls, limits = [], {"acme": 3}
    site = Site(listeners=lambda scope: [Budget(llm_calls=limits[tenant(scope)])])

    @site.app.get("/ask")
    async def ask():
        for _ in range(30):
            with eventbus.llm_span("m", "hi"):
                calls.append("model")

    @site.app.websocket("/socket")
    async def socket(socket: WebSocket):
        await socket.accept()

    with serving(site.app) as url, httpx.Client(base_url=url) as client:
        assert [client.get("/ask").status_code for _ in range(2)] == [500, 500]
        assert (handshake(f"{url}/socket"), calls) == (500, [])
        assert handshake(f"{url}/socket", additional_headers={"x-tenant": "acme"}) == 101
        client.get("/ask", headers={"x-tenant": "acme"})
    assert len(calls) == 3
    assert drops == [(1, "its listeners function failed, so a request was refused")] * 3
    assert caplog.text.count("Requests are refused") == 1


def test_a_websocket_is_closed_where_the_server_cannot_deny_it_with_a_status():
    middleware = EventBusMiddleware(FastAPI(), tenant)

    async def plain_server(scope, receive, send):
        await middleware({**scope, "extensions": None}, receive, send)

    with pytest.raises(WebSocketDisconnect) as closed, TestClient(plain_server).websocket_connect("/"):
        pass
    assert closed.value.code == 1011


@pytest.mark.parametrize("wraps", [False, True])
def test_an_endpoint_that_raises_has_its_route_once(wraps):
    app, router, heard = FastAPI(), APIRouter(), []
    router.get("/items/{id}")(lambda id: 1 / 0)
    app.include_router(router, prefix="/api")
    if wraps:
        app = EventBusMiddleware(app, [heard.append])
    else:
        app.add_middleware(EventBusMiddleware, listeners=[heard.append])
    assert TestClient(app, raise_server_exceptions=False).get("/api/items/7").status_code == 500
    assert (responses(heard), type(heard[-1].exception)) == ([(500, "/api/items/{id}")], ZeroDivisionError)


def test_an_application_that_never_answers_has_failed():
    async def silent(scope, receive, send):
        pass

    heard = []
    with serving(EventBusMiddleware(silent, [heard.append])) as url:
        assert httpx.get(url).status_code == 500
    assert (responses(heard), heard[-1].outcome) == ([(500, None)], "error")


def routed_app():
    def plain(request):
        return PlainTextResponse("ok")

    items, outer, app, inner = APIRouter(), APIRouter(), FastAPI(), FastAPI()
    items.get("/items/{id}")(lambda id: id)
    items.add_route("/plain/{id}", plain)
    inner.include_router(items, prefix="/in")
    inner.get("/own/{id}")(lambda id: id)
    outer.include_router(items, prefix="/{shop}")
    outer.mount("/mounted/{key}", inner)
    nested = Starlette(routes=[Mount("/{key}/deep", routes=[Route("/{id}", plain)])])
    app.routes.append(Host("other.test", Starlette(routes=[Mount("/hosted/{key}", inner)])))
    for prefix, router in (("/api/v1", items), ("/api/v2", items), ("/shops", outer)):
        app.include_router(router, prefix=prefix)
    app.mount("/static", PlainTextResponse("file"))
    app.mount("/t/{key}", nested)
    app.mount("/wrapped", GZipMiddleware(nested))
    app.mount("/sub", inner)
    return app


@pytest.mark.parametrize("root_path", ["", "/proxy"])
@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/api/v1/items/hush", "/api/v1/items/{id}"),
        ("/api/v2/items/hush", "/api/v2/items/{id}"),
        ("/api/v2/plain/hush", "/api/v2/plain/{id}"),
        ("/shops/hush/items/hush", "/shops/{shop}/items/{id}"),
        ("/shops/mounted/hush/own/hush", "/shops/mounted/{key}/own/{id}"),
        ("/shops/mounted/hush/in/items/hush", "/shops/mounted/{key}/in/items/{id}"),
        ("/sub/in/items/hush", "/sub/in/items/{id}"),
        ("/sub/hush", "/sub"),
        ("/static/hush.txt", "/static"),
        ("/t/hush/hush/deep/hush", "/t/{key}/{key}/deep/{id}"),
        ("/wrapped/hush/deep/hush", "/wrapped/.../{id}"),
        ("/hosted/hush/own/hush", "/hosted/{key}/own/{id}"),
        ("/hush", None),
    ],
)
def test_the_route_has_the_patterns_of_its_routers_and_mounts(path, route, root_path):
    heard = []
    client = TestClient(EventBusMiddleware(routed_app(), [heard.append]), root_path=root_path)
    status = client.get(root_path + path, headers={"host": "other.test"} if "hosted" in path else {}).status_code
    assert responses(heard) == [(status, route)]


@pytest.mark.parametrize(
    ("answer", "status", "outcome"),
    [("accept", 101, "ok"), ("close", 403, "ok"), ("401", 401, "ok"), ("503", 503, "error"), ("raise", 500, "error")],
)
def test_a_websocket_reports_its_handshake(answer, status, outcome):
    site, router = Site(), APIRouter()

    @router.websocket("/{answer}")
    async def socket(socket: WebSocket, answer: str):
        if answer == "accept":
            await socket.accept()
        if answer in ("accept", "close"):
            await socket.close()
        else:
            await socket.send_denial_response(PlainTextResponse("no", int(answer)))

    site.app.include_router(router, prefix="/ws")
    with serving(site.app) as url:
        assert handshake(f"{url}/ws/{answer}") == status
    assert (responses(site.requests[0]), site.requests[0][-1].outcome) == ([(status, "/ws/{answer}")], outcome)


@pytest.mark.parametrize(("given", "sent"), [("00", "00"), ("01", "01"), ("02", "02"), ("03", "03"), ("ff", "03")])
def test_the_trace_flags_go_out_as_they_came_in(given, sent):
    site = Site(trust_traceparent=True)

    @site.app.get("/call")
    def call():
        with eventbus.agent_span("a"), eventbus.tool_span("t") as tool:
            with eventbus.span("other", traceparent=HEADER) as other:
                assert other.span.traceparent.endswith("-01")
            return [
                span.traceparent for span in (tool.span, pickle.loads(pickle.dumps(tool.span)), copy.copy(tool.span))
            ]

    client = TestClient(site.app)
    assert [header[-2:] for header in client.get("/call", headers={"traceparent": HEADER[:-2] + given}).json()] == [
        sent
    ] * 3
    client.get("/call")
    with_flags, without = ([list(event.to_tracing_info()) for event in events] for events in site.requests)
    assert with_flags == without


def test_a_tripped_budget_stops_neither_the_next_request_in_its_task_nor_the_caller():
    site = Site(listeners=lambda scope: [Budget(llm_calls=int(scope["query_string"]))])
    site.app.exception_handler(BudgetExceeded)(lambda request, error: PlainTextResponse("later", 429))

    @site.app.get("/ask")
    async def ask():
        with eventbus.llm_span("m", "hi"):
            pass

    async def in_one_task():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(site.app), base_url="http://127.0.0.1") as client:
            statuses = [(await client.get(f"/ask?{limit}")).status_code for limit in (0, 1, 0)]
        await ask()
        return statuses, eventbus.has_listeners(), eventbus.get_current_span()

    assert asyncio.run(in_one_task()) == ([429, 200, 429], False, None)
    with serving(site.app) as url, httpx.Client(base_url=url) as client:
        assert [client.get(f"/ask?{limit}").status_code for limit in (0, 1, 0, 1)] == [429, 200, 429, 200]


def test_a_refused_request_is_not_logged_as_served_without_its_tags(caplog):
    site = Site(listeners=tenant, tags=tenant)
    assert TestClient(site.app).get("/").status_code == 500
    assert "Requests are refused" in caplog.text and "served" not in caplog.text
