"""A Starlette response that stops its run as soon as the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

# Without these, caches and nginx hold the events back.
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class RunResponse(StreamingResponse):
    """Under ASGI 2.4 the base class notices a disconnect only at its next write, and it never closes its body."""

    def __init__(self, frames: AsyncGenerator[str, None]) -> None:
        super().__init__(frames, headers=_HEADERS, media_type="text/event-stream")
        self._frames = frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(self._send_all(send))
        watching = asyncio.ensure_future(self.listen_for_disconnect(receive))
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            watching.cancel()
            await asyncio.wait([sending, watching])
        for task in (sending, watching):
            if not task.cancelled():
                task.result()
        if self.background is not None:
            await self.background()

    async def _send_all(self, send: Send) -> None:
        async with contextlib.aclosing(self._frames):
            with contextlib.suppress(OSError):  # the client has left
                await self.stream_response(send)
