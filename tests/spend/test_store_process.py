"""A store among the other things of its process: permissions, descriptors and signals."""

import gc
import os
import signal
import socket
import stat

import pytest

from eventbus.listeners import Quota
from tests.spend.quotas import spec, spend, start
from tests.support import wait_until


def test_a_new_file_is_private_and_one_that_was_there_keeps_its_permissions(tmp_path):
    (tmp_path / "shared.db").touch()
    (tmp_path / "shared.db").chmod(0o660)
    quotas = [spend("acme", tmp_path / name) for name in ("new.db", "shared.db")]
    assert [quota.spent.llm_calls for quota in quotas] == [1, 1]
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    expected = {"new.db": 0o600, "shared.db": 0o660}
    assert modes == {name + suffix: mode for name, mode in expected.items() for suffix in ("", "-wal", "-shm")}


def test_dropped_quotas_leave_few_descriptors_open_and_lose_no_spend(tmp_path):
    before = len(os.listdir("/dev/fd"))
    for number in range(20):
        spend("acme", tmp_path / f"{number}.db", period=None)
    wait_until(lambda: (gc.collect(), len(os.listdir("/dev/fd")))[1] <= before + 12)
    assert Quota("acme", tokens=1, period=None, store=tmp_path / "0.db").spent.tokens == 110


DAEMON = """
import logging, os
logging.disable()
bus.events_dropped.connect(lambda sender, count, reason: print("lost"), weak=False)
quota = Quota("acme", llm_calls=3, period=None, store=store)
admitted(quota, int(sys.argv[2])) and quota.spent
os.closerange(3, 200)
files = [os.open(f"{sys.argv[3]}/own-{number}", os.O_RDWR | os.O_CREAT) for number in range(int(sys.argv[4]))]
print(admitted(quota, 5))
for number, file in enumerate(files):
    os.write(file, b"%d" % number)
"""


@pytest.mark.parametrize(("before", "files"), [(0, 20), (1, 0), (1, 20)])
def test_a_program_that_closes_every_descriptor_keeps_its_files_and_its_limit(store, before, files, tmp_path):
    made, *lost = start(DAEMON, spec(store), str(before), tmp_path, str(files)).communicate()[0].split()
    assert [(tmp_path / f"own-{number}").read_text() for number in range(files)] == list(map(str, range(files)))
    is_cut_off = before and files and isinstance(store, os.PathLike)
    written = Quota("acme", llm_calls=3, period=None, store=store).spent.llm_calls
    assert (before + int(made), written, lost) == ((3, 1, ["lost"]) if is_cut_off else (3, 3, []))


SERVICE = """
import asyncio, socket, uvicorn
from eventbus._spend.stores import ledger
from tests.spend.calls import finish
ledger._GATHER_SECONDS = 60  # so that only the signal can be why the call is written
async def app(scope, receive, send):
    with bus.register_event_listeners([Quota("acme", tokens=1000, period=None, store=store)]):
        call(), call()  # these set the thread waiting
        block = begin()
        print(flush=True)
        while not server.should_exit:
            await asyncio.sleep(0.005)
        finish(block)
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
(server := uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error"))).run([listener])
"""


def test_a_call_that_ends_while_uvicorn_shuts_down_is_settled(store):
    pytest.importorskip("uvicorn")
    service = start(SERVICE, spec(store))
    with service, socket.create_connection(("127.0.0.1", int(service.stdout.readline()))) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
        service.stdout.readline()
        service.terminate()
        assert service.wait() == -signal.SIGTERM
    quota = Quota("acme", tokens=1000, period=None, store=store)
    assert (quota.spent.tokens, quota.reserved.tokens) == (330, 0)
