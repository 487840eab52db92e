"""One trace over two server processes and two process pools."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from eventbus.recording import read_events
from tests.web.servers import listening_socket, otlp_receiver

PARENTS = {
    "invoke_agent planner": "HTTP GET",
    "execute_tool ask back": "invoke_agent planner",
    "HTTP POST": "execute_tool ask back",
    "chat remote-model": "HTTP POST",
    **{f"{method} pool": "invoke_agent planner" for method in ("fork", "spawn")},
    **{f"{method} job": f"{method} pool" for method in ("fork", "spawn")},
    **{f"execute_tool tool in {method} job": f"{method} job" for method in ("fork", "spawn")},
}


@contextlib.contextmanager
def service(*arguments):
    listener, url = listening_socket()
    command = [sys.executable, "-m", "tests.otel.service", str(listener.fileno()), *map(str, arguments)]
    with listener:
        process = subprocess.Popen(
            command, pass_fds=[listener.fileno()], cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True
        )
    try:
        yield url
    finally:
        process.send_signal(signal.SIGINT)
        try:
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "")


# With a global provider, FastAPI opens OpenTelemetry spans of its own around each request.
@pytest.fixture(scope="module", params=["own", "global"])
def run(request, tmp_path_factory):
    recording = tmp_path_factory.mktemp("distributed") / "shared.jsonl"
    with otlp_receiver() as receiver:
        settings = (recording, receiver.url, request.param)
        with service(*settings) as front, service(*settings) as back:
            httpx.get(f"{front}/front", params={"back": back}, timeout=90).raise_for_status()
    return recording, receiver.spans


def test_the_receiver_gets_one_trace_with_the_right_parents(run):
    recording, spans = run
    by_id = {span.span_id: span for span in spans}
    recorded = {(event.span.trace_id, event.span.span_id) for event in read_events(recording)}
    ours = [span for span in spans if (span.trace_id.hex(), span.span_id.hex()) in recorded]

    def nearest_of_ours(span):
        while span := by_id.get(span.parent_span_id):
            if span in ours:
                return span.name
        return None

    assert len({span.trace_id for span in spans}) == 1
    assert len(by_id) == len(spans)
    assert [span.parent_span_id for span in spans if span.parent_span_id not in by_id] == [b""]
    assert {span.name: nearest_of_ours(span) for span in ours} == {"HTTP GET": None, **PARENTS}


def test_show_prints_one_tree(run):
    command = [sys.executable, "-m", "eventbus", "show", str(run[0])]
    shown = subprocess.check_output(command, encoding="utf-8", env={**os.environ, "PYTHONUTF8": "1"})
    lines = shown.splitlines()
    assert sum(line.startswith("trace ") for line in lines) == 1
    # Each span's line, without its duration, as its depth and its label.
    spans = [re.match(r"(\W*)✓ (.*?)  ", line) for line in lines if "✓" in line]
    assert [(len(match[1]) // 3, match[2]) for match in spans] == [
        (0, "HTTP GET /front (200)"),
        (1, "agent planner"),
        (2, "tool ask back"),
        (3, "HTTP POST /back (200)"),
        (4, "llm remote-model"),
        (2, "fork pool"),
        (3, "step fork job"),
        (4, "tool tool in fork job"),
        (2, "spawn pool"),
        (3, "step spawn job"),
        (4, "tool tool in spawn job"),
    ]
