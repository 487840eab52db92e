"""The real `mcp` package, by itself and under two frameworks, with its servers in processes of their own."""

import asyncio
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import eventbus as bus
from eventbus import register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded, ToolDenied, ToolPolicy
from eventbus.recording import read_events
from eventbus.workers import RedisTransport
from tests.guards.answers import standing_in
from tests.ledger import Reply
from tests.redis_server import RedisServer
from tests.workers.checks import Home

mcp = pytest.importorskip("mcp")
pytest.importorskip("openai")

from mcp.client.stdio import stdio_client  # noqa: E402  (by name and before `instrument`, as frameworks do)
from mcp.client.streamable_http import streamable_http_client  # noqa: E402

from eventbus.integrations.mcp import instrument, uninstrument  # noqa: E402

ROOT = str(Path(__file__).parents[2])
SERVER = ["-m", "tests.workers.mcp_server"]
ANSWER = "It is sunny in Lima."


def stdio(*options):
    return {"command": sys.executable, "args": [*SERVER, *options], "cwd": ROOT, "env": dict(os.environ)}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """The URL of a server, and a transport over the Redis that it uses."""
    pytest.importorskip("redis")
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not on the path")
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis, socket.create_server(("127.0.0.1", 0)) as port:
        command = [sys.executable, *SERVER, "--redis", redis.url, "--socket", str(port.fileno())]
        with subprocess.Popen(command, cwd=ROOT, pass_fds=[port.fileno()]) as process:
            yield f"http://127.0.0.1:{port.getsockname()[1]}/mcp", RedisTransport(redis.client())
            process.kill()


@pytest.fixture(autouse=True)
def undone():
    yield
    uninstrument()


@pytest.fixture(params=["stdio", "http"])
def address(request):
    """Of a server that gets tickets."""
    if request.param == "stdio":
        instrument()
        return stdio()
    url, transport = request.getfixturevalue("http")
    instrument(transport, trusted=[url])
    return url


@contextlib.asynccontextmanager
async def connected(address):
    is_url = isinstance(address, str)
    transport = streamable_http_client(address) if is_url else stdio_client(mcp.StdioServerParameters(**address))
    async with transport as streams, mcp.ClientSession(*streams[:2]) as session:
        await session.initialize()
        yield session


def in_session(address, work):
    async def run():
        async with connected(address) as session:
            return await work(session)

    return asyncio.run(run())


async def meta_seen(session, **options):
    return json.loads((await session.call_tool("show_meta", **options)).content[0].text)


def tool_names(home):
    return [event.tool.name for event in home.of(bus.ToolExecutionStartEvent)]


def test_a_servers_calls_are_in_each_callers_own_tree_totals_and_budget(address, ledger, drops):
    async def request(session, limit):
        with register_event_listeners([home := Home(), Budget(llm_calls=limit)]), bus.agent_span("caller"):
            result = await session.call_tool("research", {"url": ledger.url, "times": 5})
            assert home.totals == (limit, limit * 10, limit * 100)
        return home, result

    (whole, answer), (cut, error) = in_session(address, lambda each: asyncio.gather(request(each, 5), request(each, 2)))
    assert (ledger.calls, answer.content[0].text, drops) == (7, ANSWER, [])
    assert [each.of(bus.ToolExecutionResultEvent)[0].outcome for each in (whole, cut)] == ["ok", "error"]
    assert error.model_dump(by_alias=True)["isError"] and cut.stats.llm_calls.refused == 1
    assert whole.of(bus.ToolExecutionResultEvent)[0].tool_result.content["content"][0]["text"] == ANSWER
    for home in (whole, cut):
        assert home.is_one_tree and home.is_balanced and tool_names(home) == ["research"]
        assert (home.stats.by_tool["research"].llm_calls.total, home.stats.jobs_lost) == (home.totals[0], 0)


async def with_openai_agents(address, url, has_prefix):
    agents = pytest.importorskip("agents")
    import openai
    from agents.mcp import MCPServerStdio, MCPServerStreamableHttp

    model = agents.OpenAIChatCompletionsModel("outer", openai.AsyncOpenAI(base_url=url + "/v1", api_key="none"))
    kind, params = (
        (MCPServerStreamableHttp, {"url": address}) if isinstance(address, str) else (MCPServerStdio, address)
    )
    async with kind(params, name="tools", client_session_timeout_seconds=60) as server:
        config = {"include_server_in_tool_names": has_prefix}
        agent = agents.Agent(name="caller", model=model, mcp_servers=[server], mcp_config=config)
        return (await agents.Runner.run(agent, "Look it up.")).final_output


async def with_pydantic_ai(address, url, has_prefix):
    pytest.importorskip("fastmcp")
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("outer", provider=OpenAIProvider(base_url=url + "/v1", api_key="none"))
    tools = MCPToolset(
        address if isinstance(address, str) else StdioTransport(**address, keep_alive=False), init_timeout=60
    )
    return (await Agent(model, toolsets=[tools.prefixed("tools") if has_prefix else tools]).run("Look it up.")).output


FRAMEWORKS = {"openai-agents": ("agents", with_openai_agents), "pydantic-ai": ("pydantic_ai", with_pydantic_ai)}


def run_agent(library, address, ledger, *, has_prefix=False, is_observed=True):
    def script(request):
        if request.model == "inner" or request.tool_results:
            return ANSWER
        name = next(name for name in request.tools if "research" in name)
        return Reply(tool_calls=[(name, {"url": ledger.url, "times": 3})])

    module, run = FRAMEWORKS[library]
    pytest.importorskip(module)
    ledger.script = script
    with bus.instrument(libraries=[library if is_observed else "openai"]), bus.span("request"):
        return asyncio.run(run(address, ledger.url, has_prefix))


@pytest.mark.parametrize("library", FRAMEWORKS)
def test_under_a_framework_a_call_is_one_tool_span_and_totals_equal_the_ledger(library, address, ledger, home, drops):
    assert run_agent(library, address, ledger) == ANSWER
    assert home.totals == ledger.totals == (5, 50, 500)
    assert (tool_names(home), home.stats.by_tool["research"].llm_calls.total, drops) == (["research"], 3, [])
    assert home.is_one_tree and home.is_balanced


@pytest.mark.parametrize("address", ["http"], indirect=True)
@pytest.mark.parametrize("library", FRAMEWORKS)
@pytest.mark.parametrize("how", [{"has_prefix": True}, {"is_observed": False}], ids=["prefixed", "unobserved"])
def test_a_prefixed_tool_and_one_of_an_unobserved_framework_have_one_span_too(library, address, ledger, home, how):
    run_agent(library, address, ledger, **how)
    assert (len(tool_names(home)), home.totals, home.is_one_tree) == (1, (5, 50, 500), True)


@pytest.mark.parametrize("address", ["http"], indirect=True)
@pytest.mark.parametrize("library", FRAMEWORKS)
def test_a_budget_that_runs_out_in_the_server_stops_the_agent(library, address, ledger):
    with register_event_listeners([Budget(llm_calls=2)]), pytest.raises(BudgetExceeded):
        run_agent(library, address, ledger)
    assert ledger.calls == 2


@pytest.mark.parametrize("address", ["http"], indirect=True)
def test_a_call_inside_another_tool_or_a_span_of_the_same_name_has_its_own_span(address, home):
    async def work(session):
        for block in (bus.tool_span("look"), bus.tool_span("show_meta_twice", {"a": 1}), bus.step_span("show_meta")):
            with block:
                await session.call_tool("show_meta")
        with bus.tool_span("show_meta"):
            await bus.bind(session.call_tool("show_meta"))

    in_session(address, work)
    assert tool_names(home) == ["look", "show_meta", "show_meta_twice", "show_meta", "show_meta", "show_meta"]


@pytest.mark.parametrize("address", ["http"], indirect=True)
@pytest.mark.parametrize("library", FRAMEWORKS)
def test_a_denied_tool_is_not_called_and_the_model_is_told(library, address, ledger):
    with register_event_listeners([ToolPolicy(confirm={"research": lambda request: "not today"})]):
        assert run_agent(library, address, ledger) == ANSWER
    assert (ledger.calls, "not today" in ledger.requests[-1].text) == (2, True)


@pytest.mark.parametrize("address", ["http"], indirect=True)
def test_a_direct_caller_gets_a_denial_or_a_result_in_the_tools_place(address, ledger, home):
    async def work(session):
        call = functools.partial(session.call_tool, "research", {"url": ledger.url, "times": 1})
        live = await call()
        with register_event_listeners([standing_in(home.of(bus.ToolExecutionResultEvent)[0].tool_result.content)]):
            assert await call() == live
        with register_event_listeners([ToolPolicy(deny="research")]), pytest.raises(ToolDenied):
            await call()

    in_session(address, work)
    assert ledger.calls == 1


@pytest.mark.parametrize("address", ["http"], indirect=True)
def test_a_refused_tool_call_is_not_sent(address, ledger):
    async def work(session):
        with register_event_listeners([Budget(tool_calls=0)]), pytest.raises(BudgetExceeded):
            await session.call_tool("research", {"url": ledger.url, "times": 1})

    in_session(address, work)
    assert ledger.calls == 0


@pytest.mark.parametrize(
    ("trusted", "gets_a_ticket"),
    [
        ([], False),
        (["{origin}/mcp"], True),
        (["https://tools.example.com", "{origin}/"], True),
        (["{origin}/mc"], False),
        (["{origin}/mcp/inner"], False),
        (["http://127.0.0.1/mcp"], False),
        (["https://127.0.0.1:{port}/mcp"], False),
        (["http://localhost:{port}/mcp"], False),
    ],
)
def test_only_a_trusted_url_gets_a_ticket_and_each_gets_the_traceparent(http, home, trusted, gets_a_ticket):
    url, transport = http
    origin = url.removesuffix("/mcp")
    instrument(transport, trusted=[each.format(origin=origin, port=origin.rpartition(":")[2]) for each in trusted])
    own = {"own": 1, "eventbus/local-ticket": "a proxy's caller's"}
    meta = in_session(url, lambda session: meta_seen(session, meta=own))
    assert bool(meta.pop("eventbus/redis-ticket", None)) == gets_a_ticket
    assert (meta, len(own)) == ({"own": 1, "traceparent": home.events[0].span.traceparent}, 2)


def test_a_url_gets_no_ticket_for_being_open_beside_a_stdio_server(http, home):
    async def work(local):
        async with connected(http[0]) as remote:
            return [set(await meta_seen(each)) - {"traceparent"} for each in (local, remote)]

    instrument()
    assert in_session(stdio("--plain"), work) == [{"eventbus/local-ticket"}, set()]


def test_a_server_without_eventbus_works_as_before(ledger, drops):
    async def work(session):
        before = await session.call_tool("research", {"url": ledger.url, "times": 1})
        with register_event_listeners([home]):
            return before, await session.call_tool("research", {"url": ledger.url, "times": 1})

    instrument()
    home = Home()
    before, after = in_session(stdio("--plain"), work)
    assert before == after and after.content[0].text == ANSWER
    assert (tool_names(home), len(home.events), drops) == (["research"], 2, [])


@pytest.mark.parametrize("address", ["http"], indirect=True)
def test_nothing_is_added_with_no_listeners_or_once_undone(address):
    async def work(session):
        unheard = await meta_seen(session)
        uninstrument()
        with register_event_listeners([home]):
            return unheard, await meta_seen(session)

    home = Home()
    assert (in_session(address, work), home.events) == (({}, {}), [])


def test_a_stdio_server_needs_no_redis_though_its_client_has_one(http, ledger, home):
    instrument(http[1])
    in_session(stdio(), lambda session: session.call_tool("research", {"url": ledger.url, "times": 1}))
    assert (home.totals, home.stats.jobs_lost) == ((1, 10, 100), 0)


def test_a_server_that_cannot_use_its_ticket_is_a_gap_in_the_totals(http, redis_server, ledger, home, drops):
    instrument(RedisTransport(redis_server.client()), trusted=[http[0]])
    result = in_session(http[0], lambda session: session.call_tool("research", {"url": ledger.url, "times": 1}))
    assert (result.content[0].text, "eventbus" in str(result.meta)) == (ANSWER, False)
    assert (home.stats.jobs_lost, home.stats.calls_missing_usage, len(drops)) == (1, 1, 1)


def test_a_server_that_dies_in_a_call_is_a_gap_in_the_totals(drops):
    async def work(session):
        with register_event_listeners([home]), pytest.raises(Exception, match="closed"):
            await session.call_tool("die")

    instrument()
    home = Home()
    in_session(stdio(), work)
    assert (home.stats.tool_calls.failed, home.stats.jobs_lost, home.stats.calls_missing_usage) == (1, 1, 1)


def test_without_a_ticket_a_servers_own_listeners_continue_the_callers_trace(ledger, tmp_path):
    trace = "a" * 32
    call = {"name": "research", "arguments": {"url": ledger.url, "times": 1}}
    address = stdio("--record", str(tmp_path / "run.jsonl"))
    in_session(address, lambda session: session.call_tool(**call, meta={"traceparent": f"00-{trace}-{'b' * 16}-01"}))
    events = list(read_events(tmp_path / "run.jsonl"))
    assert (len(events), {event.span.trace_id for event in events}) == (4, {trace})


def test_the_highest_client_of_the_line_gives_one_span(address, ledger, home):
    async def run():
        if not hasattr(mcp, "Client"):  # 1.x has a group of sessions in its place
            from mcp.client.session_group import StreamableHttpParameters

            async with mcp.ClientSessionGroup() as group:
                await group.connect_to_server(StreamableHttpParameters(url=server) if server is address else server)
                return await group.call_tool("research", arguments)
        async with mcp.Client(server) as client:
            return await client.call_tool("research", arguments)

    server = address if isinstance(address, str) else mcp.StdioServerParameters(**address)
    arguments = {"url": ledger.url, "times": 2}
    assert asyncio.run(run()).content[0].text == ANSWER
    assert (tool_names(home), home.totals, home.is_one_tree) == (["research"], (2, 20, 200), True)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"transport": "redis://127.0.0.1"}, TypeError, "RedisTransport"),
        ({"trusted": "https://tools.example.com"}, TypeError, "list of URLs"),
        ({"trusted": ["https://tools.example.com", "tools.example.com"]}, ValueError, r"trusted\[1\]"),
        ({"trusted": ["https://*.example.com"]}, ValueError, "plain URL"),
        ({"trusted": ["https://tools.example.com/a/../b"]}, ValueError, "plain URL"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, text):
    with pytest.raises(error, match=text):
        instrument(**arguments)


@pytest.mark.parametrize("version", ["1.9.4", "2.1.0", "3.0.0"])
def test_a_release_that_is_not_supported_is_refused(monkeypatch, version):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    with pytest.raises(ImportError, match=f"needs mcp 1.30.*not {version}"):
        instrument()
