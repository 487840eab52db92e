"""Stores that are removed, clocks that step, and Redis clients that only look alike."""

import contextlib
import gc
import os
import shutil
import socket
import sqlite3
import subprocess

import pytest

from eventbus import register_event_listeners
from eventbus.listeners import Quota
from tests.redis_server import RedisServer
from tests.spend.calls import begin, finish
from tests.spend.quotas import HERE, admitted, at, spend, start
from tests.support import wait_until

SIBLING = """
import logging
logging.disable()
quota = Quota("acme", llm_calls=10, period=None, store=store)
for line in sys.stdin:
    print(admitted(quota, int(line)), quota.spent.llm_calls, flush=True)
"""


def tell(process, calls):
    print(calls, file=process.stdin, flush=True)
    return tuple(map(int, process.stdout.readline().split()))


def remove(*suffixes):
    return lambda path: [os.remove(f"{path}{suffix}") for suffix in suffixes]


def replace(path):
    with contextlib.closing(sqlite3.connect(f"{path}.backup")) as file:
        file.executescript((HERE / "format-1.sql").read_text())
    os.replace(f"{path}.backup", path)


@pytest.mark.parametrize("accident", [remove(""), remove("", "-wal", "-shm"), replace], ids=["file", "all", "replaced"])
def test_a_file_that_goes_while_a_sibling_has_it_open_starts_afresh_for_both(tmp_path, accident, drops, failures):
    quota = Quota("acme", llm_calls=10, period=None, store=(path := tmp_path / "q.db"))
    with start(SIBLING, path) as sibling:
        assert (tell(sibling, 3), admitted(quota, 2), quota.spent.llm_calls) == ((3, 3), 2, 5)
        accident(path)
        assert (admitted(quota, 6), quota.spent.llm_calls) == (6, 6)
        assert (tell(sibling, 60), admitted(quota, 60), quota.spent.llm_calls) == ((4, 10), 0, 10)
    assert (drops, failures) == ([(1, f"the quota store {path} was emptied, so its spend starts afresh")], [])


def test_a_newcomer_clears_away_the_log_that_a_removed_file_left(tmp_path, drops, failures):
    with start(SIBLING, path := tmp_path / "q.db") as sibling:
        assert tell(sibling, 3) == (3, 3)
        path.unlink()
        quota = Quota("acme", llm_calls=10, period=None, store=path)
        assert admitted(quota, 60) == 10
        assert (quota.spent.llm_calls, tell(sibling, 5)) == (10, (0, 10))
    assert (len(drops), failures) == (1, [])


def test_a_limit_holds_in_the_process_while_the_folder_is_gone(tmp_path, failures):
    (folder := tmp_path / "state").mkdir()
    quota = Quota("acme", llm_calls=10, period=None, store=folder / "q.db", on_store_error="allow")
    shutil.rmtree(folder)
    assert (admitted(quota, 60), "a folder that exists" in str(failures[0])) == (10, True)
    folder.mkdir()
    assert quota.spent.llm_calls == 10


def test_a_flushed_redis_is_reported(redis_server, drops):
    client = redis_server.client()
    assert spend("acme", client).spent.llm_calls == 1
    client.flushall()
    assert (spend("acme", client).spent.llm_calls, len(drops)) == (1, 1)


@pytest.mark.parametrize("wrong", ["2031-03-01T12:31", "2033-01-01T00:00"])
def test_a_clock_that_steps_forward_and_back_erases_nothing(store, wrong):
    with at("2031-03-01T10:29"):
        spend("other", store, period="hour")
    with at("2031-03-01T10:30"), register_event_listeners([Quota("acme", llm_calls=9, period="hour", store=store)]):
        in_flight = begin()
        with at(wrong, really="2031-03-01T10:31"):
            finish(in_flight)
            assert spend("new", store, period="hour").spent.llm_calls == 1
    with at("2031-03-01T10:32"):
        assert [Quota(key, tokens=1, period="hour", store=store).spent.llm_calls for key in ("acme", "other")] == [1, 1]
    if not isinstance(store, os.PathLike):
        assert store.ttl("eventbus:quota:2031-03-01T10:acme") > 3600


def test_a_clock_that_stays_ahead_for_a_day_is_believed(tmp_path):
    def periods_after(shown, really):
        with at(shown, really):
            assert spend("acme", tmp_path / "q.db").spent.llm_calls == 1
        with contextlib.closing(sqlite3.connect(tmp_path / "q.db")) as file:
            return file.execute("SELECT count(*) FROM accounts").fetchone()[0]

    assert periods_after("2031-03-01T10:00", "2031-03-01T10:00") == 1
    assert periods_after("2031-06-01T10:00", "2031-03-01T10:01") == 2  # the machine was asleep for three months
    assert periods_after("2031-06-02T10:01", "2031-03-02T10:02") == 1


@contextlib.contextmanager
def sentinel_of(server, folder):
    """A real Sentinel that calls this server "mymaster". Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = f"bind 127.0.0.1\nport {port}\ndir {folder}\nsentinel monitor mymaster 127.0.0.1 {server.port} 1\n"
    (path := folder / f"{port}.conf").write_text(settings)

    def answers():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(["redis-server", path, "--sentinel"], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(answers)
            yield "127.0.0.1", port
        finally:
            process.kill()


def master(*sentinels):
    from redis import Sentinel

    return Sentinel(sentinels).master_for("mymaster")


def calls_in(server):
    return server.client().hget("eventbus:quota:always:acme", "llm_calls")


def test_two_deployments_whose_masters_have_one_name_are_two_stores(redis_server, tmp_path):
    with RedisServer(tmp_path) as other, sentinel_of(redis_server, tmp_path) as a, sentinel_of(other, tmp_path) as b:
        quotas = [spend("acme", master(address), calls, period=None) for address, calls in ((a, 1), (b, 2))]
        assert [quota.spent.llm_calls for quota in quotas] == [1, 2]
        assert (calls_in(redis_server), calls_in(other)) == (b"1", b"2")


def test_a_hung_sentinel_leaves_time_for_the_next(redis_server, tmp_path, failures):
    with socket.create_server(("127.0.0.1", 0)) as hung, sentinel_of(redis_server, tmp_path) as address:
        quota = spend("acme", master(hung.getsockname(), address), period=None, on_store_error="refuse")
        assert (quota.spent.llm_calls, failures) == (1, [])


def provider_of(user):
    from redis.credentials import CredentialProvider

    return type("Provider", (CredentialProvider,), {"get_credentials": lambda self: (user, "word")})()


@pytest.mark.parametrize("kind", ["own", "bundled"])
def test_a_client_never_inherits_another_clients_login(redis_server, kind):
    from redis.credentials import UsernamePasswordCredentialProvider

    redis_server.client().execute_command("ACL", "SETUSER", "ada", "on", ">word", "~*", "+@all")
    providers = [
        provider_of(u) if kind == "own" else UsernamePasswordCredentialProvider(u, "word") for u in ("ada", "x")
    ]
    known, stranger = (Quota("acme", tokens=1, store=redis_server.client(credential_provider=p)) for p in providers)
    assert known.spent.tokens == 0
    with pytest.raises(ConnectionError, match="AuthenticationError"):
        stranger.spent  # noqa: B018


def test_logins_that_are_made_for_each_request_leave_few_connections(redis_server):
    for _ in range(100):
        spend("acme", redis_server.client(credential_provider=provider_of("default")), period=None)
    client = redis_server.client()
    wait_until(lambda: (gc.collect(), len(client.client_list()))[1] < 70, pause=0.3)
    assert calls_in(redis_server) == b"100"
