"""`ask_for_usage=`: asks a Chat Completions stream for its usage, and keeps the extra chunk from the application."""

import json
import re
from collections.abc import Iterable

from eventbus._formats.chat import ChatReply
from eventbus._formats.routes import Route

_SIGNED = re.compile(r"signature|digest|content-md5|content-sha256|^x-amz-date$", re.IGNORECASE)
_EVENT = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)", re.DOTALL)
_LONGEST_EXTRA = 2**14
_MAY_BE_EXTRA = re.compile(rb'"choices"\s*:\s*(?:\[\s*\]|null)|^(?!.*"choices")', re.DOTALL)


def asking_for_usage(route: Route, header_names: Iterable[str]) -> bytes | None:
    """The body to send in place of a request's own, or None to leave the request alone."""
    options = route.body.get("stream_options") or {}
    if type(route.reply) is not ChatReply or not route.is_streamed or not isinstance(options, dict):
        return None
    # Mistral sends the usage unasked, and rejects the option.
    if "include_usage" in options or route.model.provider == "mistral_ai" or any(map(_SIGNED.search, header_names)):
        return None
    return json.dumps(route.body | {"stream_options": options | {"include_usage": True}}).encode()


def headers_for(body: bytes) -> dict[str, str]:
    """A compressed stream could not be passed on without its extra chunk."""
    return {"Content-Length": str(len(body)), "Accept-Encoding": "identity"}


class UsageHider:
    """Passes on a stream's bytes, an event at a time, without the event that has usage and no choices."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, content: bytes) -> bytes:
        """Empty bytes are the body's end."""
        if not content:
            rest, self._rest = self._rest, b""
            return rest
        pending, events, position = self._rest + content, [], 0
        while event := _EVENT.match(pending, position):
            events.append(event[0])
            position = event.end()
        self._rest = pending[position:]
        if len(self._rest) > _LONGEST_EXTRA:  # what stays behind may be the start of that event's end
            events.append(self._rest[:-3])
            self._rest = self._rest[-3:]
        return b"".join(event for event in events if not _is_extra(event))


def _is_extra(event: bytes) -> bool:
    if b'"usage"' not in event or not _MAY_BE_EXTRA.search(event):
        return False
    try:
        chunk = json.loads(event.partition(b"data:")[2])
    except (ValueError, RecursionError):
        return False
    return isinstance(chunk, dict) and bool(chunk.get("usage")) and not (chunk.get("choices") or chunk.get("error"))
