"""Answering a model request in place of its provider, in that request's own format."""

import json
from abc import abstractmethod
from typing import NamedTuple

from eventbus import EventListener, LlmCompletion, RunStopped, Span, get_event_listeners
from eventbus._core import sources
from eventbus._formats.framing import Framing
from eventbus._formats.routes import Route


class PlaybackError(RunStopped):
    """A script or a recording has no answer for a model request or a tool, or was left with answers unused."""


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    #: The body, in the pieces in which a server would send it.
    pieces: list[bytes]
    reply: LlmCompletion | None = None


class Answerer(EventListener):
    """A listener that answers the model requests in its block. The innermost one does."""

    @abstractmethod
    def answer(self, route: Route, span: Span | None) -> Answer:
        """`span` is that of the request. Raises `PlaybackError` if there is no answer."""

    @abstractmethod
    def note_failure(self, error: PlaybackError) -> PlaybackError:
        """Remember an error that a library may swallow, and return it."""


#: Those whose blocks are open, anywhere in the process.
answerers: list[Answerer] = []


def answer_for(route: Route, span: Span | None) -> Answer:
    for listener in reversed(get_event_listeners()):
        if isinstance(listener, Answerer):
            return listener.answer(route, span)
    error = PlaybackError(
        f"a request to {route.model.model_id!r} came from a thread or a process that inherited no scripted block, and "
        "was not sent. In a thread, use eventbus.ThreadPoolExecutor, bind() or propagate_to_threads()."
    )
    for answerer in answerers.copy():
        answerer.note_failure(error)
    raise error


def written(route: Route, reply: LlmCompletion) -> Answer:
    """Raises `NotImplementedError` if the request's format has no writer."""
    model_id, response_id = (
        reply.model_id or route.model.model_id,
        reply.response_id or f"played_{sources.new_span_id()}",
    )
    reply, form = reply._with(model_id=model_id, response_id=response_id), route.reply
    if route.is_streamed:
        pieces = list(map(form.framing.write, form.write_events(route.body, reply)))
        return Answer(200, {"content-type": form.framing.content_type}, pieces, reply)
    return _whole(200, Framing.write(form.write_body(route.body, reply)), form.write_headers(reply))._replace(
        reply=reply
    )


def failed(status: int, message: str) -> Answer:
    """One body serves every client, each of which looks for the message in a place of its own."""
    error = {"message": message, "type": "api_error", "code": status, "status": "UNKNOWN"}
    body = json.dumps({"type": "error", "error": error, "message": message}).encode()
    return _whole(status, body, {"retry-after-ms": "1"})


def _whole(status: int, body: bytes, headers: dict[str, str]) -> Answer:
    return Answer(status, {"content-type": Framing.content_type, "content-length": str(len(body)), **headers}, [body])
