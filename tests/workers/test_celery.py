"""Real `celery worker` processes, on a real Redis."""

import base64
import contextlib
import gc
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import eventbus as bus
from eventbus import register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded, Quota, QuotaExceeded
from eventbus.workers import RedisTransport, join
from tests.ledger import Ledger, Reply
from tests.redis_server import RedisServer
from tests.support import run_program, wait_until
from tests.workers import jobs
from tests.workers.checks import Home, requests_hear_only_their_own

celery = pytest.importorskip("celery")
pytest.importorskip("openai")
if not shutil.which("redis-server"):
    pytest.skip("redis-server is not on the path", allow_module_level=True)

from eventbus.integrations.celery import instrument, uninstrument  # noqa: E402
from tests.workers.tasks import make_app  # noqa: E402

ROOT = Path(__file__).parents[2]
POOLS = {
    "prefork": ["--pool=prefork", "--concurrency=4"],
    "threads": ["--pool=threads", "--concurrency=4"],
    "recycled": ["--pool=prefork", "--concurrency=2", "--max-tasks-per-child=1"],
}
both_pools = pytest.mark.parametrize("app", ["prefork", "threads"], indirect=True)
one_pool = pytest.mark.parametrize("app", ["prefork"], indirect=True)


@contextlib.contextmanager
def running(folder, options, masking="MASKED"):
    with RedisServer(folder) as server:
        command = [sys.executable, "-m", "celery", "-A", "tests.workers.tasks", "worker", *options]
        command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        environment = {**os.environ, "EVENTBUS_TEST_BROKER": server.url, "EVENTBUS_TEST_MASKING": masking}
        with (folder / "worker.log").open("w") as log:
            places = {"cwd": ROOT, "stdout": log, "stderr": log}
            worker = subprocess.Popen(command, env=environment, start_new_session=True, **places)
        try:
            app = make_app(server.url, getattr(bus, masking))
            app.server = server
            app.tasks["pay"].delay().get(100)
            yield app
            app.close()
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    started = {}
    with contextlib.ExitStack() as stack:
        yield (
            lambda pool: (
                started.get(pool)
                or started.setdefault(pool, stack.enter_context(running(tmp_path_factory.mktemp(pool), POOLS[pool])))
            )
        )


@pytest.fixture
def app(apps, request):
    return apps(request.param)


@pytest.fixture
def server():
    with Ledger(lambda request: Reply(delay=0.02)) as ledger:
        yield ledger


def delegated(tasks, url):
    # The first result leaves a second handle of the inner task as garbage. Collect it at the worst time, not by chance.
    return tasks["ask"].AsyncResult(tasks["delegate"].delay(url).get(60)).get(60, on_interval=gc.collect)


SHAPES = {
    "one task": (1, lambda tasks, url: tasks["ask"].delay(url).get(60)),
    "a chain": (3, lambda tasks, url: celery.chain(*(tasks["ask"].si(url) for _ in range(3))).delay().get(60)),
    "a chord": (5, lambda tasks, url: celery.chord([tasks["ask"].si(url)] * 4)(tasks["ask"].si(url)).get(60)),
    "a retry": (3, lambda tasks, url: tasks["flaky"].delay(url).get(60)),
    "a task that sends a task": (1, delegated),
}


@pytest.mark.parametrize("app", POOLS, indirect=True)
@pytest.mark.parametrize("shape", SHAPES)
def test_totals_equal_the_ledger_when_the_result_arrives_and_the_run_is_one_tree(app, shape, server, drops):
    calls, run = SHAPES[shape]
    with register_event_listeners([home := Home()]), bus.agent_span("caller", tags=["tenant:acme"]):
        assert run(app.tasks, server.url) == "It is sunny in Lima."
        assert home.totals == server.totals == (calls, calls * 10, calls * 100)
    assert home.is_one_tree and home.is_balanced and not drops
    assert {(event.span.tags, event.span.agent_path) for event in home.events} == {(("tenant:acme",), ("caller",))}


@both_pools
def test_an_exception_is_reported_once(app, home):
    with pytest.raises(ValueError, match="invalid literal"), bus.agent_span("caller"):
        app.tasks["fail"].delay("x").get(60)
    assert [event.span.name for event in home.of(bus.ExceptionRaisedEvent)] == ["fail"]


@both_pools
def test_concurrent_requests_share_the_workers_and_leave_no_keys(app):
    def run(*arguments):
        sent = app.tasks["count"].apply_async(arguments)
        wait_until(lambda: client.exists(f"celery-task-meta-{sent.id}"), 100, pause=0.5)

    client = app.server.client(max_connections=300)
    assert requests_hear_only_their_own(run)
    # The home's own two keys stay.
    wait_until(lambda: len(client.keys("eventbus:*")) <= 2 + len(markers(client)), 15)
    assert all(client.ttl(key) != -1 for key in client.scan_iter("eventbus:*"))


def markers(client):
    return [key for key in client.scan_iter("eventbus:ticket:*") if client.ttl(key) > 60]


@one_pool
def test_many_tasks_of_one_block_take_one_ticket_key(app, home):
    client = app.server.client()
    for number in range(50):
        with bus.step_span(str(number)):
            last = app.tasks["pay"].delay()
    last.get(60)
    wait_until(lambda: home.stats.llm_calls.succeeded == 50)
    assert len(client.keys("eventbus:ticket:*")) == 1 + len(markers(client))


@both_pools
def test_a_budget_lets_exactly_its_calls_through(app, home, server):
    with register_event_listeners([Budget(llm_calls=10)]):
        results = [each.get(60, propagate=False) for each in [app.tasks["ask"].delay(server.url) for _ in range(20)]]
    assert home.totals == server.totals == (10, 100, 1000)
    assert sum(isinstance(each, BudgetExceeded) and each.allowed == 10 for each in results) == 10


@one_pool
def test_a_quota_holds_though_the_prompt_is_masked(app, server):
    with register_event_listeners([quota := Quota("acme", tokens=1000, store=app.server.client(), period="month")]):
        results = [each.get(60, propagate=False) for each in [app.tasks["ask"].delay(server.url) for _ in range(20)]]
    assert 800 <= quota.spent.tokens == server.input_tokens + server.output_tokens <= 1000
    assert (type(results[-1]), results[-1].key, results[-1].resets_at.day) == (QuotaExceeded, "acme", 1)
    app.server.client().delete(*app.server.client().keys("eventbus:quota:*"))


@one_pool
def test_no_secret_is_written_to_redis_and_cancelling_stops_a_stream(app):
    secret, written, home = "planted-" + "zebra", bytearray(), Home()
    with socket.create_connection(("127.0.0.1", app.server.port)) as monitor:
        monitor.sendall(b"MONITOR\r\n")
        monitor.recv(5)
        token, earlier = bus.CancellationToken(), set(markers(app.server.client()))
        with register_event_listeners([home, token]), bus.span("s", metadata={"user": secret}):
            sent = app.tasks["handle_secrets"].delay()
            wait_until(lambda: len(home.of(bus.ConversationMessageStreamChunkEvent)) > 3)
            token.cancel(secret)
            assert sent.get(60) == "cancelled"
        wait_until(lambda: set(markers(app.server.client())) - earlier)
        app.server.client().echo("the end")
        while b"the end" not in written:
            written += monitor.recv(1 << 20)
    tickets = [base64.urlsafe_b64decode(each) for each in re.findall(rb"eventbus1\.([\w=-]+)", written)]
    assert b"metadata.user" in tickets[0] and b"ExceptionRaisedEvent" in written
    assert b"zebra" not in written + b"".join(tickets)


@one_pool
def test_a_queued_task_is_refused_after_its_cancelled_block_has_ended(app):
    with register_event_listeners([token := bus.CancellationToken()]):
        sent = app.tasks["pay"].apply_async(queue="held back")
        token.cancel()
    app.server.client().rpoplpush("held back", "celery")
    with pytest.raises(bus.RunCancelled):
        sent.get(60)


@one_pool
def test_a_killed_workers_spans_end_as_errors(app, home, skip_the_silence):
    app.tasks["die"].delay()
    wait_until(lambda: home.of(bus.ChargeEvent))
    skip_the_silence()
    wait_until(lambda: len(home.of(bus.EndSpanEvent)) == 3)
    assert (home.is_balanced, {end.outcome for end in home.of(bus.EndSpanEvent)}) == (True, {"error"})


@one_pool
def test_nothing_is_added_with_no_listeners_or_once_undone(app):
    headers = []

    def note(**message):
        headers.append("eventbus_ticket" in message["headers"])

    celery.signals.before_task_publish.connect(note)
    app.tasks["pay"].delay().get(60)
    with register_event_listeners([home := Home()]):
        uninstrument(app)
        app.tasks["pay"].delay().get(60)
        instrument(app)
        app.tasks["pay"].delay().get(60)
    celery.signals.before_task_publish.disconnect(note)
    assert (headers, len(home.events)) == ([False, False, True], 2)


@one_pool
def test_a_task_that_is_sent_after_redis_was_flushed_is_heard_and_guarded(app, drops):
    with register_event_listeners([home := Home(), Budget(llm_calls=1)]):
        app.tasks["pay"].delay().get(60)
        client = app.server.client()
        client.delete(*client.keys("eventbus:*"))  # all of ours that FLUSHALL takes
        with pytest.raises(BudgetExceeded):
            app.tasks["pay"].delay().get(60)
    assert (home.totals, home.of(bus.JobLostEvent), drops) == ((1, 10, 0), [], [])


@one_pool
@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_task_that_goes_unheard_is_reported_at_its_result_or_else_at_the_blocks_end(app, tmp_path, drops, is_awaited):
    (tmp_path / "other").mkdir()
    with RedisServer(tmp_path / "other") as other:
        transport = RedisTransport(other.client())
    instrument(app, transport)
    try:
        with register_event_listeners([home := Home()]), bus.agent_span("caller") as caller:
            sent = app.tasks["pay"].apply_async(queue="celery" if is_awaited else "held back for good")
            if is_awaited:
                sent.get(60)
            assert len(home.of(bus.JobLostEvent)) == is_awaited
    finally:
        instrument(app)
    assert ([event.span.span_id for event in home.of(bus.JobLostEvent)], len(drops)) == ([caller.span.span_id], 1)


@one_pool
def test_a_task_that_cannot_be_sent_or_that_fails_is_not_lost(app, drops):
    with register_event_listeners([home := Home()]):
        with pytest.raises(Exception, match="not JSON serializable"):
            app.tasks["pay"].delay(object())
        app.send_task("fail", ["x"]).get(60, propagate=False)
    assert (home.of(bus.JobLostEvent), drops, home.stats.tool_calls.failed) == ([], [], 1)


class Login:
    """A credential provider, which a broker's URL can name."""

    def get_credentials(self):
        return "default", "planted-password"


def sentinel_for(server, folder, stack):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = [
        f"port {port}",
        "bind 127.0.0.1",
        f"dir {folder}",
        f"sentinel monitor m{server.port} 127.0.0.1 {server.port} 1",
    ]
    (folder / "sentinel.conf").write_text("\n".join([*lines, f"sentinel auth-pass m{server.port} planted-password"]))
    command = ["redis-server", folder / "sentinel.conf", "--sentinel"]
    stack.callback(stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).kill)

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(answers)
    return f"sentinel://:planted-password@127.0.0.1:{port}/0"


@pytest.mark.parametrize("login", ["broker_password", "credential_provider", "sentinel backend", "sentinel broker"])
def test_the_connection_has_celerys_own_login(redis_server, tmp_path, drops, login, monkeypatch):
    import redis

    redis_server.client().config_set("requirepass", "planted-password")
    monkeypatch.setattr(redis, "TestLogin", type("TestLogin", (Login, redis.CredentialProvider), {}), raising=False)
    with contextlib.ExitStack() as stack:
        app = stack.enter_context(celery.Celery(broker=redis_server.url, set_as_current=False))
        if login == "broker_password":
            app.conf.update(broker_url=None, broker_transport="redis", broker_password="planted-password")
            app.conf.update(broker_port=redis_server.port)
        elif login == "credential_provider":
            app.conf.broker_url += "?credential_provider=redis.TestLogin"
        else:
            url, options = sentinel_for(redis_server, tmp_path, stack), {"master_name": f"m{redis_server.port}"}
            app.conf.update(broker_url=url, broker_transport_options=options)
            if login == "sentinel backend":
                app.conf.update(broker_url="memory://", result_backend=url, result_backend_transport_options=options)
        instrument(app)
        headers = {}
        stack.enter_context(
            connected(celery.signals.before_task_publish, lambda **sent: headers.update(sent["headers"]))
        )
        with register_event_listeners([home := Home()]):
            app.send_task("pay", ignore_result=True)
            transport = RedisTransport(redis_server.client(password="planted-password"))
            bus.detach(lambda: join(headers["eventbus_ticket"], transport)(jobs.pay)())()
    assert (home.totals, drops) == ((1, 10, 0), [])


@contextlib.contextmanager
def connected(signal, receiver):
    signal.connect(receiver)
    yield
    signal.disconnect(receiver)


def test_an_app_without_redis_is_told_what_to_pass():
    with pytest.raises(ValueError, match=r"pass RedisTransport\(client\)"):
        instrument(celery.Celery(broker="memory://", set_as_current=False))


def test_a_workers_tokens_reach_a_browser_while_it_runs_and_leaving_stops_it(tmp_path):
    httpx, fastapi = pytest.importorskip("httpx"), pytest.importorskip("fastapi")
    from eventbus.integrations.agui import agui_response
    from tests.web.servers import serving

    service, sent, words, has_left = fastapi.FastAPI(), [], [], threading.Event()

    def work():
        sent.append(app.tasks["stream"].delay())
        has_left.wait(60)

    @service.get("/")
    async def chat():
        return agui_response(bus.stream_events(work), thread_id="t", run_id="r")

    with running(tmp_path, POOLS["threads"], "UNMASKED") as app, serving(service) as url:
        with httpx.stream("GET", url, timeout=30) as response:
            for line in response.iter_lines():
                words += [json.loads(line[6:])["delta"]] if "TEXT_MESSAGE_CONTENT" in line else []
                if len(words) == 3:
                    break
        with pytest.raises(bus.RunCancelled):
            sent[0].get(60)
        has_left.set()
    assert words == ["0 ", "1 ", "2 "]


@one_pool
def test_a_soft_time_limit_stops_a_task_that_is_waiting_for_its_home(app, home):
    class SlowGuard(bus.EventListener):
        event_classes, refuses_starts = [bus.StartSpanEvent], True

        def __call__(self, event):
            threading.Event().wait(1)

    with register_event_listeners([SlowGuard()]), pytest.raises(celery.exceptions.SoftTimeLimitExceeded):
        app.tasks["search_often"].apply_async(soft_time_limit=0.5).get(60)
    assert home.is_balanced


def test_the_manuals_example_runs_by_its_own_commands(redis_server, tmp_path):
    page = (ROOT / "docs" / "deploy.md").read_text("utf-8")
    (tmp_path / "tasks.py").write_text(re.search(r"`tasks.py`:\n\n```py\n(.*?)```", page, re.DOTALL)[1])
    places = {"cwd": tmp_path, "env": {**os.environ, "REDIS_URL": redis_server.url, "PYTHONPATH": str(ROOT)}}
    command = [sys.executable, "-m", *re.search(r"^(celery .*) &$", page, re.MULTILINE)[1].split()]
    worker = subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL, **places)
    try:
        printed = subprocess.check_output([sys.executable, "tasks.py"], text=True, timeout=100, **places)
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
    assert f"# prints: {printed}" in page


def test_a_soft_time_limit_is_taken_for_no_failure_of_a_listener_or_a_store(redis_server):
    program = f"""
        import signal, celery, redis
        from unittest import mock
        import eventbus as bus
        from celery.exceptions import SoftTimeLimitExceeded
        from eventbus.integrations.celery import instrument
        from eventbus.listeners import Quota

        def limit(*details):
            raise SoftTimeLimitExceeded

        def attempt(listener, block, error=None):
            try:
                with bus.register_event_listeners([listener]), block:
                    raise error
            except Exception as raised:
                print(type(raised).__name__)

        instrument(celery.Celery(broker={redis_server.url!r}))
        attempt(bus.GenericEventListener(bus.EndSpanEvent, limit), bus.span("fails"), KeyError())
        quota = Quota("acme", llm_calls=9, store=(client := redis.Redis.from_url({redis_server.url!r})))
        with mock.patch("eventbus.integrations.http.instrument", limit):  # as a limit turns observing on
            attempt(quota, bus.span("never"), KeyError())
        bus.instrument()
        signal.signal(signal.SIGALRM, limit)
        client.client_pause(700)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        attempt(quota, bus.llm_span("m", "hi"), KeyError())
    """
    assert run_program(program).split() == ["SoftTimeLimitExceeded"] * 3
