"""Servers on loopback: uvicorn in a thread, and an OTLP/HTTP receiver."""

import contextlib
import http.server
import socket
import threading

import uvicorn
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import wait_until


def listening_socket():
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def serving(app, around=lambda run: run):
    """Yields the URL. Leaving waits for the requests in flight."""
    listener, url = listening_socket()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_keep_alive=60))
    thread = threading.Thread(target=around(server.run), args=[[listener]], daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield url
    finally:
        server.should_exit = True
        thread.join(30)
        listener.close()
    assert not thread.is_alive(), "a request never finished"


def attributes_of(item):
    return {pair.key: _value_of(pair.value) for pair in item.attributes}


def _value_of(value):
    kind = value.WhichOneof("value")
    return [_value_of(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        if self.path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        else:
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.server.metrics |= {each.name: each for scope in resource.scope_metrics for each in scope.metrics}
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def otlp_receiver():
    """Yields an object with its `url`, the raw `bodies`, and the decoded `spans` and `metrics`."""
    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.bodies, server.spans, server.metrics = [], [], {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
