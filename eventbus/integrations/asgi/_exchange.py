"""The messages of one request, and what they say of how it went."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from eventbus import SpanBlock
from eventbus.integrations._web.middleware import REFUSAL
from eventbus.integrations.asgi._streamed_body import Body, find_body

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# The status that a server gives a WebSocket's handshake for each of these.
_HANDSHAKES = {"websocket.accept": 101, "websocket.close": 403}


class Exchange:
    """Passes messages through, and notes in the root span how the response went."""

    has_status = client_left = _is_answered = _is_streaming = False
    body: Body | None = None

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, root: SpanBlock, on_status: Callable[[int], None]
    ) -> None:
        self._scope, self._receive, self._send, self._root = scope, receive, send, root
        self._on_status = on_status

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] in ("http.disconnect", "websocket.disconnect"):
            self._note_disconnect()
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind.endswith("http.response.start"):
            self.note_status(message.get("status"))
        elif kind in _HANDSHAKES:
            self.note_status(_HANDSHAKES[kind])
        elif self.has_status and kind.startswith("http.response.") and not message.get("more_body"):
            self._is_answered = True
        elif message.get("more_body") and not self._is_streaming:
            self._is_streaming, self.body = True, find_body()
        try:
            await self._send(message)
        except OSError:
            self._is_answered = False
            self._note_disconnect()
            raise

    def note_status(self, status: object) -> None:
        if isinstance(status, int) and not self.has_status:
            self.has_status = True
            self._on_status(int(status))
            if status >= 500:
                self._root.set_outcome("error")

    def _note_disconnect(self) -> None:
        # Servers also report a disconnect once the response is complete.
        if not self._is_answered:
            self.client_left = True
            if self._scope["type"] == "http":  # for a WebSocket, it is the usual way to end
                self._root.set_outcome("cancelled")


async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
    """Answer 500 without calling the application."""
    prefix = ""
    if scope["type"] == "websocket":
        await receive()
        if "websocket.http.response" not in (scope.get("extensions") or ()):
            return await send({"type": "websocket.close", "code": 1011})
        prefix = "websocket."
    headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"%d" % len(REFUSAL))]
    await send({"type": f"{prefix}http.response.start", "status": 500, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": REFUSAL})
