"""Answering a model request in place of its provider, in that request's own format."""

import contextlib
import copy
import http.client
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import eventbus
from eventbus import EventListener, LlmCompletion, Prompt, RunStopped, Span, get_event_listeners
from eventbus._core import sources
from eventbus._formats.framing import DONE, AwsEventStream, Framing
from eventbus._formats.reply import Json, Reply
from eventbus._formats.routes import Route
from eventbus._wire import switches

IN_A_THREAD = "Start the thread inside the block, or hand the work over with bind()."
# Bedrock's clients choose an error's class by this name, and not by the status.
_AWS_ERRORS = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}


class PlaybackError(RunStopped):
    """A script or a recording has no answer for a model request or a tool, or was left with answers unused."""


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    #: The body, in the pieces in which a server would send it.
    pieces: list[bytes]
    reply: LlmCompletion | None = None
    #: Whether an earlier run has paid for it, so that it is free in every total.
    is_replay: bool = False

    @property
    def reason(self) -> str:
        return http.client.responses.get(self.status, "Error")


class Answerer(EventListener):
    """A listener that answers the model requests in its block. A `prompt` is None for a call that generates no text."""

    #: The first error that it has stopped something with.
    failure: RunStopped | None = None
    #: Whether no request in the process may reach the network while its block is open.
    keeps_offline = False

    @abstractmethod
    def answer(self, route: Route, prompt: Prompt | None, span: Span | None) -> Answer | None:
        """None leaves the request to the blocks further out, and then to the provider."""

    def holds(self, route: Route, prompt: Prompt | None) -> bool:
        """Whether the answer will be a replay. Asked before the request's span starts."""
        return False

    def hear_reply(self, form: Reply, reply: LlmCompletion) -> None:
        """The request whose route has `form` got this whole reply. It may be any block's request."""

    def fail(self, error: RunStopped) -> RunStopped:
        self.failure = self.failure or error
        return error

    def first_failure(self) -> RunStopped | None:
        return self.failure

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        __tracebackhide__ = True
        answerers.append(self)
        try:
            with self.raising_failure(), eventbus.register_event_listeners([self]):
                yield
        finally:
            answerers.remove(self)

    @contextlib.contextmanager
    def raising_failure(self) -> Iterator[None]:
        """Leaving it raises the first failure, even if a library has swallowed or wrapped that."""
        __tracebackhide__ = True
        try:
            yield
        except Exception as error:
            if (failure := self.first_failure()) and failure is not error:
                raise failure  # noqa: B904  (what the library made of it stays as its context)
            raise
        if failure := self.first_failure():
            raise failure


#: Those whose blocks are open, anywhere in the process.
answerers: list[Answerer] = []


def answerers_here() -> list[Answerer]:
    """Innermost first."""
    return [each for each in reversed(get_event_listeners()) if Answerer in type(each).__mro__]  # type: ignore[misc]


def is_answering() -> bool:
    """Whether a request that is made here must be put to `answer_for`."""
    return switches.offline.is_on or bool(answerers and answerers_here())


def is_held(route: Route, prompt: Prompt | None) -> bool:
    return bool(answerers) and any(each.holds(route, prompt) for each in answerers_here()[:1])


def answer_for(route: Route, prompt: Prompt | None, span: Span | None) -> Answer | None:
    """`span` is that of the request. None means that it is to be sent."""
    for answerer in answerers_here():
        if answer := answerer.answer(route, prompt, span):
            return answer
    if switches.offline.is_on:
        raise fail_blocks(
            f"a request to {route.model.model_id!r} came from a thread or a process that inherited no scripted block, "
            f"and was not sent. {IN_A_THREAD}"
        )
    return None


def fail_blocks(problem: str) -> PlaybackError:
    """Fail the innermost scripted block here, or with none, every open one. Returns the error."""
    error = PlaybackError(problem)
    for answerer in [each for each in answerers_here() if each.keeps_offline][:1] or answerers.copy():
        if answerer.keeps_offline:
            answerer.fail(error)
    return error


def written(route: Route, reply: LlmCompletion, failure: str | None = None) -> Answer:
    """With `failure`, a stream has that error for its ending. Raises `NotImplementedError` if there is no writer."""
    model_id = reply.model_id or route.model.model_id
    response_id = reply.response_id or f"played_{sources.new_span_id()}"
    reply, form = reply._with(model_id=model_id, response_id=response_id), route.reply
    if failure is not None and form.framing is Framing:  # such a stream is one document
        return failed(502, failure)
    if route.is_streamed:
        events = form.write_events(route.body, reply)
        pieces = list(map(form.framing.write, events if failure is None else _broken(form, events, failure)))
        return Answer(200, {"content-type": form.framing.content_type}, pieces, reply)
    body = Framing.write(form.write_body(route.body, reply))
    return _whole(200, body, form.write_headers(reply))._replace(reply=reply)


def _broken(form: Reply, events: list[Any], message: str) -> list[Any]:
    """The events up to the last piece of text, and then an error."""
    reader = copy.deepcopy(form)
    texts = [at for at, each in enumerate(events) if each is not DONE and reader.read_event(each.get("chunk", each))]
    is_aws = form.framing is AwsEventStream
    error = {"modelStreamErrorException": {"message": message}} if is_aws else _error_document(502, message)
    return [*events[: max(texts, default=0) + 1], error]


def _error_document(status: int, message: str) -> Json:
    """One serves every client, each of which looks for the message in a place of its own."""
    error = {"message": message, "type": "api_error", "code": status, "status": "UNKNOWN"}
    return {"type": "error", "error": error, "message": message}


def failed(status: int, message: str) -> Answer:
    body = Framing.write(_error_document(status, message))
    return _whole(status, body, {"retry-after-ms": "1", "x-amzn-errortype": _AWS_ERRORS.get(status, str(status))})


def _whole(status: int, body: bytes, headers: dict[str, str]) -> Answer:
    return Answer(status, {"content-type": Framing.content_type, "content-length": str(len(body)), **headers}, [body])
