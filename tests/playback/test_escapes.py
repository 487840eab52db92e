"""What could slip past a block: a request that no format reads, a tool that runs, an application that does not."""

import asyncio
import concurrent.futures
import gzip
import io
import json
import urllib.request

import pytest

import eventbus as bus
from eventbus.testing import HttpError, PlaybackError, playback, scripted_models
from tests.playback.asking import ask, client, httpx

CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
BODY = json.dumps(CHAT).encode()


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/v1/chat/completions", {"content": iter([BODY])}),
        ("/v1/messages", {"content": gzip.compress(BODY)}),
        ("/v1/chat/completions", {"json": CHAT | {"messages": []}}),
        ("/v1/responses", {"json": {"model": "gpt-4o", "input": "", "instructions": "Greet"}}),
        ("/v1/responses", {"json": {"input": "Hi"}}),
        ("/v1/audio/transcriptions", {"files": {"file": io.BytesIO(b"sound")}}),
        ("/v1/images/edits", {"files": {"image": io.BytesIO(b"picture")}}),
        ("/v1/batches", {"json": {"input_file_id": "file-1"}}),
        ("/v1/messages/batches", {"json": {"requests": []}}),
        ("/v1/rerank", {"json": {"model": "rerank", "query": "cats"}}),
    ],
)
def test_a_gateway_gets_no_model_request_that_cannot_be_read(ledger, path, content):
    with pytest.raises(PlaybackError, match=r"cannot be answered.*not sent"), scripted_models([]):
        client().post(ledger.url + path, **content)
    assert ledger.requests == []


def test_another_product_with_such_a_path_is_reached(ledger):
    requests = pytest.importorskip("requests")
    with scripted_models([]):
        assert requests.post(f"{ledger.url}/v1/batches", json={"parcels": [7]}).status_code == 404


def test_a_client_with_no_tap_is_refused_in_the_block_and_free_after_it(ledger):
    def send():
        with urllib.request.urlopen(f"{ledger.url}/v1/chat/completions", BODY) as response:
            return response.status

    with pytest.raises(PlaybackError, match="urllib"), scripted_models([]):
        send()
    assert ledger.requests == [] and send() == 200


def test_an_application_in_this_process_runs_though_its_path_is_a_models(ledger, recording, path):
    def gateway(environ, start_response):
        start_response("200 OK", [("content-type", "application/json")])
        return [json.dumps({"checked": ask(ledger.url, "Be kind", "Hi")}).encode()]

    def call():
        # The address is the upstream server's too, so that the gateway's own request could be taken for this one.
        with httpx.Client(transport=httpx.WSGITransport(gateway)) as test_client:
            return test_client.post(f"{ledger.url}/v1/chat/completions", json=CHAT).json()

    with recording():
        said = ask(ledger.url, "Be kind", "Hi")
    for block in (playback(path), scripted_models([said])):
        with block:
            assert call() == {"checked": said}
    assert ledger.calls == 1


def test_starlettes_test_client_reaches_an_app_whose_model_is_scripted(ledger):
    starlette = pytest.importorskip("starlette.applications")
    from starlette.responses import JSONResponse
    from starlette.routing import Route
    from starlette.testclient import TestClient

    app = starlette.Starlette(
        routes=[Route("/api/chat", lambda request: JSONResponse([ask(ledger.url, "Hi")]), methods=["POST"])]
    )
    with TestClient(app) as test_client, scripted_models(["Hello"]):
        assert test_client.post("/api/chat", json=CHAT).json() == ["Hello"]
    assert ledger.requests == []


def test_an_error_status_reads_as_a_servers_would(ledger):
    requests, boto3 = pytest.importorskip("requests"), pytest.importorskip("boto3")
    bedrock = boto3.client("bedrock-runtime", endpoint_url=ledger.url)
    with scripted_models([HttpError(429), HttpError(400)]):
        assert requests.post(f"{ledger.url}/v1/chat/completions", json=CHAT).reason == "Too Many Requests"
        with pytest.raises(bedrock.exceptions.ValidationException):
            bedrock.converse(modelId="amazon.nova-pro-v1:0", messages=[{"role": "user", "content": [{"text": "Hi"}]}])


@pytest.fixture
def pay(recording):
    """A tool with one recorded call, which fails the test if it runs again."""
    runs = []

    @bus.traced(kind="tool")
    def pay(amount):
        runs.append(amount)
        return "paid"

    with recording():
        pay(7)
    yield pay
    assert runs == [7]


def test_a_recorded_tool_is_refused_in_a_thread_that_inherited_no_block(pay, path):
    pool = concurrent.futures.ThreadPoolExecutor()
    with pytest.raises(PlaybackError, match="'pay' was called in a thread"), playback(path, tools="recorded"):
        concurrent.futures.wait([pool.submit(bus.detach(pay), 7)])
    pool.shutdown()


def test_a_script_inside_a_playback_leaves_its_tools_recorded(pay, path):
    with playback(path, tools="recorded"), scripted_models([]):
        assert pay(7) == "paid"


def test_an_mcp_tool_gives_its_recorded_result_and_does_not_run(recording, path):
    fastmcp = pytest.importorskip("mcp.server.fastmcp")
    from mcp.shared.memory import create_connected_server_and_client_session as connected

    from eventbus.integrations import mcp

    server, runs = fastmcp.FastMCP("shop"), []

    @server.tool()
    def refund(order: int) -> str:
        runs.append(order)
        return {7: "refunded"}[order]

    async def call(*orders):
        async with connected(server._mcp_server) as session:
            return [await session.call_tool("refund", {"order": order}) for order in orders]

    with mcp.instrument(), recording():
        live = asyncio.run(call(7, 8))
    with playback(path, tools="recorded"):
        assert asyncio.run(call(7, 8)) == live
    with pytest.raises(PlaybackError, match="no result for this call"), playback(path, tools="recorded"):
        asyncio.run(call(9))
    assert (runs, [result.isError for result in live]) == ([7, 8], [False, True])
