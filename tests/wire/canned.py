"""A loopback server that sends exactly the bytes that a test gives it, however wrong they are."""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.ledger import Reply, Request, written

CHAT = "/v1/chat/completions"
ASK = {"model": "gpt-4o", "messages": [{"role": "user", "content": "canary-question"}]}
ASK_STREAM = ASK | {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Response:
    pieces: list[bytes]
    headers: dict = field(default_factory=dict)
    status: int = 200
    is_chunked: bool = True
    #: The connection closes before the body's end.
    is_cut: bool = False


def scripted(body, reply=None, api="chat", path=CHAT):
    """What the ledger would answer."""
    content_type, pieces = written(Request(api, path, json.dumps(body).encode(), {}), reply or Reply())
    return Response(pieces, {"content-type": content_type})


class Canned:
    """Sends its `responses` in turn, and the last one from then on. `None` closes the connection with no reply."""

    def __init__(self):
        self.responses, self.bodies = [], []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.canned = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *message):
        pass

    def read_body(self):
        if "content-length" in self.headers:
            return self.rfile.read(int(self.headers["content-length"]))
        chunks = []
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)

    def do_POST(self):
        canned, self.close_connection = self.server.canned, True
        canned.bodies.append(self.read_body())
        response = canned.responses.pop(0) if len(canned.responses) > 1 else canned.responses[0]
        with contextlib.suppress(OSError):  # a client may leave at any time
            if response:
                self.send(response)
            self.connection.shutdown(socket.SHUT_WR)

    def send(self, response):
        size = {"content-length": sum(map(len, response.pieces)) + response.is_cut}
        self.send_response(response.status)
        for name, value in (
            response.headers | ({"transfer-encoding": "chunked"} if response.is_chunked else size)
        ).items():
            self.send_header(name, str(value))
        self.send_header("connection", "close")
        self.end_headers()
        for piece in [*filter(None, response.pieces), *[b""] * (not response.is_cut)]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if response.is_chunked else piece)
