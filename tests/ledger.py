"""A scripted model server on loopback, which keeps its own account of what it was asked and what it billed.

    with Ledger(lambda request: "sunny" if request.tool_results else Reply(tool_calls=[("search", {})])) as ledger:
        openai.OpenAI(base_url=ledger.url + "/v1", api_key="none")  # the other APIs take `ledger.url` itself
        ...
        assert (ledger.calls, ledger.input_tokens, ledger.output_tokens) == (2, 20, 200)

A reply is billed before its first byte is sent, so the account is complete whenever a client has its answer.
"""

import contextlib
import functools
import json
import re
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.ledger_formats import FORMATS, error_body
from tests.ledger_vendors import VENDOR_FORMATS, aws_frame, count_headers

_APIS = {
    "/chat/completions$": "chat",
    "/responses$": "responses",
    "/embeddings$": "embeddings",
    "/messages$": "messages",
    ":(streamG|g)enerateContent$": "gemini",
    ":(batchEmbedContents|embedContent)$": "gemini-embeddings",
    "^/model/.+/converse(-stream)?$": "converse",
    "^/model/.*embed.*/invoke$": "invoke-embeddings",
    "^/model/.+/invoke(-with-response-stream)?$": "invoke",
    "/v2/chat$": "cohere",
    "/v2/embed$": "cohere-embeddings",
    "/api/(chat|generate)$": "ollama",
    "/api/embed$": "ollama-embeddings",
    ":predict|:countTokens$|/interactions$": "other",
}


@dataclass(frozen=True)
class Reply:
    text: str | None = None  # a short sentence, unless there are tool calls
    tool_calls: Sequence[tuple[str, dict]] = ()  # names and arguments
    status: int = 200  # anything else is an error whose message is `text`, and is not billed
    input_tokens: int = 10  # includes the cached ones
    output_tokens: int = 100  # includes the reasoning ones; an embedding has none
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    delay: float = 0  # seconds before the first byte
    pause: float = 0  # seconds between the chunks of a stream
    model: str | None = None  # the one that was asked for
    raw: dict | list | None = None  # a body, or a stream's events, to send as they are

    @property
    def content(self):
        return self.text if self.text is not None else "" if self.tool_calls else "It is sunny in Lima."

    @property
    def pieces(self):
        """A stream sends a word at a time."""
        return re.findall(r"\s*\S+|\s+", self.content)


@dataclass(frozen=True)
class Request:
    api: str  # a value in `_APIS`
    path: str
    body: bytes
    headers: dict = field(repr=False)  # names in lower case

    @functools.cached_property
    def json(self):
        return json.loads(self.body)

    @property
    def text(self):
        return self.body.decode()

    @property
    def model(self):
        return self.json.get("model") or unquote(re.search("(?<=models/)[^:]+|(?<=^/model/).+(?=/)", self.path)[0])

    @property
    def is_streamed(self):
        is_asked = self.json.get("stream", self.api == "ollama")
        return bool(is_asked) or ":stream" in self.path or self.path.endswith("-stream")

    @property
    def tools(self):
        """The names of the tools on offer."""
        offered = self.json.get("toolConfig", {}).get("tools") or self.json.get("tools") or ()
        functions = [
            function
            for tool in offered
            for function in tool.get("functionDeclarations") or tool.get("function_declarations") or [tool]
        ]
        return [(each.get("function") or each.get("toolSpec") or each).get("name") for each in functions]

    @property
    def tool_results(self):
        """The tool results in the history, as this API spells them."""
        turns = self.json.get("messages") or self.json.get("contents") or self.json.get("input")
        turns = [turn for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
        parts = [part for turn in turns for part in turn.get("parts") or turn.get("content") or ()]
        return [
            each
            for each in [*turns, *parts]
            if isinstance(each, dict)
            and (
                each.get("role") == "tool"
                or each.get("type") in ("function_call_output", "tool_result")
                or {"functionResponse", "function_response", "toolResult"} & each.keys()
            )
        ]


class Ledger:
    """Serves from when it is made until `close()`. `script` may be replaced; it gives a `Reply` or just its text."""

    def __init__(self, script: Callable[[Request], Reply | str] = lambda request: Reply()):
        self.script = script
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connections = set()
        self.reset()
        self._server = _Server(("127.0.0.1", 0), functools.partial(_Handler, self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._serve, name="ledger", daemon=True)
        self._thread.start()

    def reset(self):
        with self._lock:
            self.requests: list[Request] = []  # rejected ones too
            self.calls = self.input_tokens = self.output_tokens = 0  # billed ones only

    @property
    def totals(self):
        return self.calls, self.input_tokens, self.output_tokens

    def close(self):
        self._closed.set()
        if self._thread.is_alive():
            # A connection wakes the serving thread at once, where `serve_forever` would have to poll.
            socket.create_connection(self._server.server_address).close()
            self._thread.join()
        self._server.server_close()
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _serve(self):
        while not self._closed.is_set():
            self._server.handle_request()

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
        reply = self.script(request)
        reply = Reply(reply) if isinstance(reply, str) else reply
        if reply.status == 200:
            with self._lock:
                self.calls += 1
                self.input_tokens += reply.input_tokens
                self.output_tokens += 0 if request.api.endswith("embeddings") else reply.output_tokens
        return reply


def written(request, reply):
    """A reply's content type, and its body in the pieces in which it is sent."""
    write = (FORMATS | VENDOR_FORMATS).get(request.api)
    whole, events = write(request, reply) if reply.raw is None else (reply.raw, reply.raw)
    if not request.is_streamed:
        return "application/json", [json.dumps(whole).encode()]
    if request.api in ("converse", "invoke"):
        return "application/vnd.amazon.eventstream", [aws_frame(event) for event in events]
    if request.api == "ollama":
        return "application/x-ndjson", [json.dumps(event).encode() + b"\n" for event in events]
    return "text/event-stream", [_server_sent(event) for event in events]


def _server_sent(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, ledger, connection, *details):
        self.ledger = ledger
        ledger._connections.add(connection)
        with contextlib.suppress(ConnectionError):  # a client may leave at any time
            super().__init__(connection, *details)
        ledger._connections.discard(connection)

    def log_message(self, *message):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        api = next((api for route, api in _APIS.items() if re.search(route, self.path.partition("?")[0])), None)
        if api is None:
            return self.send_whole(404, error_body(404, f"no route for {self.path}"))
        request = Request(api, self.path, body, {name.lower(): value for name, value in self.headers.items()})
        reply = self.ledger._answer(request)
        self.ledger._closed.wait(reply.delay)
        if reply.status != 200:
            message = reply.text or "the script refused"
            error = (
                {"message": message, "error": message} if api in VENDOR_FORMATS else error_body(reply.status, message)
            )
            return self.send_whole(reply.status, error)
        content_type, pieces = written(request, reply)
        if request.is_streamed:
            return self.send_stream(content_type, pieces, reply.pause)
        return self.send_body(200, pieces[0], count_headers(request, reply))

    def send_whole(self, status, data):
        self.send_body(status, json.dumps(data).encode(), {})

    def send_body(self, status, body, headers):
        usual = {"content-type": "application/json", "content-length": len(body), "retry-after-ms": 1}
        self.send_head(status, usual | headers)
        self.wfile.write(body)

    def send_stream(self, content_type, chunks, pause):
        self.send_head(200, {"content-type": content_type, "transfer-encoding": "chunked"})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.ledger._closed.wait(pause)
        self.wfile.write(b"0\r\n\r\n")

    def send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
