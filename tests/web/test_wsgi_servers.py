"""The WSGI middleware under Flask and Django, on each of gunicorn's kinds of worker."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from eventbus.integrations.wsgi import HttpResponseEvent
from eventbus.recording import read_runs
from tests.support import wait_until

for library in ("flask", "django", "gunicorn", "gevent"):
    pytest.importorskip(library)

WORKERS = {"sync": ["--workers=2"], "gthread": ["--threads=16"], "gevent": []}


class Service:
    def __init__(self, port, recording):
        self.port, self.recording = port, recording

    def send(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=90)
        connection.request("GET", path, headers={"Connection": "close"})
        return connection

    def ended_runs(self, count):
        def ended():
            roots = self.recording.read_text().count('"event_type":"EndSpanEvent"')
            return roots >= count

        wait_until(ended, pause=0.1)
        return read_runs(self.recording)


@contextlib.contextmanager
def gunicorn(framework, worker, folder):
    (recording := folder / "service.jsonl").touch()
    environment = {**os.environ, "RECORDING": str(recording), "PYTHONPATH": str(Path(__file__).parents[2])}
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-m", "gunicorn", f"--bind=fd://{listener.fileno()}", f"--worker-class={worker}"]
        command += [*WORKERS[worker], "--no-control-socket", "--timeout=90", "--graceful-timeout=2"]
        command.append(f"tests.web.wsgi_sites:observed({framework!r})")
        with subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment, cwd=folder) as server:
            try:
                yield Service(listener.getsockname()[1], recording)
            finally:
                server.terminate()


@pytest.mark.parametrize(
    ("framework", "worker"), [("flask", "sync"), ("flask", "gevent"), ("django", "gthread"), ("django", "gevent")]
)
def test_each_request_is_heard_alone_and_to_its_end(framework, worker, tmp_path):
    with gunicorn(framework, worker, tmp_path) as service:
        with contextlib.closing(service.send("/endless")) as leaver, leaver.getresponse() as response:
            response.read(10)
        [left] = service.ended_runs(1)
        for path, status in (("/broken", 500), ("/secret-path", 404)):
            with contextlib.closing(service.send(path)) as connection, connection.getresponse() as response:
                assert response.status == status
                response.read()
        in_flight = {f"n{number}": service.send(f"/api/ask/n{number}") for number in range(100)}
        for name, connection in in_flight.items():
            with contextlib.closing(connection):
                assert connection.getresponse().read().decode().strip() == f"{name},{name},{name}"
        runs = service.ended_runs(103)

    assert (left.route, left.spans[0].outcome) == ("/endless", "cancelled")
    assert {span.name: span.outcome for span in left.spans}["endless"] == "cancelled"
    assert "never ended" not in {span.outcome for span in left.spans}
    statuses = [[event.status_code for event in run.events if isinstance(event, HttpResponseEvent)] for run in runs]
    assert statuses == [[200], [500], [404], *[[200]] * 100]
    assert [(run.route, run.outcome) for run in runs[1:3]] == [("/broken", "error"), (None, "ok")]
    shapes = {(run.name, run.route, run.outcome, run.input_tokens, *(s.depth for s in run.spans)) for run in runs[3:]}
    assert shapes == {("HTTP GET", "/api/ask/<name>", "ok", 9, 0, 1, 1, 2, 2)}
    assert "secret-path" not in service.recording.read_text()
