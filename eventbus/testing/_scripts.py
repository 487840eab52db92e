"""The block in which no model request reaches the network, and answers from a script."""

import contextlib
import http.client
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import attrs

import eventbus
from eventbus import Event, LlmCompletion, Prompt, Span, TokenUsage, ToolRequest
from eventbus._formats.routes import ONLY_FOR_MODELS, Route, is_among, route_of
from eventbus._formats.writing import ScriptItem, scripted_completion
from eventbus._support.patches import Function, Patches, Switch, lock, observe, through
from eventbus._text import counted
from eventbus._wire import switches
from eventbus._wire.answers import Answer, PlaybackError, fail_blocks, failed, written
from eventbus.recording._matching import Replayer

_patches = Patches()
_patched = Switch(_patches.undo)


def _refusing_models(
    begin_request: Function, /, connection: Any, method: str, url: str, *args: Any, **kwargs: Any
) -> Any:
    """urllib and urllib3 have no tap, so their model requests cannot be answered."""
    if _patched.is_on and method == "POST":
        address = urlsplit(url)  # the whole URL, if the request goes through a proxy
        host = address.hostname or connection._tunnel_host or connection.host
        if is_among(address.path, ONLY_FOR_MODELS) or route_of(host, address.path, lambda: None):
            raise fail_blocks(
                "a model request through urllib, urllib3 or http.client cannot be answered, and was not sent. "
                "Use httpx, requests or aiohttp."
            )
    return begin_request(connection, method, url, *args, **kwargs)


_END = object()
_MAX_NESTED_FUNCTIONS = 5
_nested_functions = ContextVar("eventbus.nested_script_functions", default=0)
_ITEMS = (
    "text, a ToolRequest or a list of them, an LlmCompletion, an HttpError, an exception, or a function of the prompt"
)


@attrs.frozen
class HttpError:
    """A script's item: the provider answers with this error status. A client that retries takes the next item."""

    status: int = attrs.field()
    message: str = "the script says that this request fails"

    @status.validator
    def _check(self, attribute: object, status: object) -> None:
        if type(status) is not int or not 400 <= status <= 599:
            raise ValueError(f"an HttpError's status is from 400 to 599, not {status!r}")


def answer_with(route: Route, reply: LlmCompletion | HttpError, failure: str | None = None) -> Answer:
    if isinstance(reply, HttpError):
        return failed(reply.status, reply.message)
    try:
        return written(route, reply, failure)
    except NotImplementedError:
        kind = route.reply.operation if route.reply.operation != "chat" else "this API's"
        raise PlaybackError(
            f"{kind} calls cannot be answered, so the one to {route.model.model_id!r} was not sent"
        ) from None


def unbilled_answer(route: Route, reply: LlmCompletion) -> Answer:
    """Clients require a usage, so an unknown one is sent as zeros. To listeners it stays unknown."""
    return answer_with(route, reply._with(token_usage=reply.token_usage or TokenUsage(0, 0)))._replace(reply=reply)


@attrs.frozen
class ScriptedModels:
    """What the scripted models have been asked."""

    #: The prompt of each request for text, as it was sent, in order.
    prompts: list[Prompt] = attrs.field(factory=list, repr=False)


class Script(Replayer):
    """Answers from a script, in a block that lets no model request reach the network."""

    # An adapter works only while somebody hears its calls.
    event_classes: tuple[type[Event], ...] = (eventbus.LlmGenerationRequestEvent,)
    keeps_offline, refuses_starts = True, False

    def __init__(self, items: Iterable[ScriptItem | HttpError], usage: TokenUsage | None = None) -> None:
        super().__init__()
        if not isinstance(usage, TokenUsage | None):
            raise TypeError(f"usage is a TokenUsage, not {type(usage).__name__}")
        if isinstance(items, str):
            items = [items]
        if not isinstance(items, Iterable):
            raise TypeError(f"a script is a list, each of whose items is {_ITEMS}")
        # An iterator may be endless, so only a list's items can be left unused.
        self._size = len(items) if isinstance(items, Sequence) else 0
        for item in items if self._size else ():
            _check(item)
        self._items: Iterator[Any] = iter(items)
        self._usage, self._used = usage, 0
        self.models = ScriptedModels()

    def __call__(self, event: Event) -> None:
        """A script needs nothing from the events."""

    def answer(self, route: Route, prompt: Prompt | None, span: Span | None) -> Answer:
        try:
            if route.body.keys() <= {"stream"} and route.reply.operation in ("chat", "embeddings", "other"):
                raise PlaybackError(
                    f"a request to {route.model.model_id!r} cannot be answered, and was not sent: its API is unknown, "
                    "or its body is incomplete, compressed, too large, or given as a file or an iterator"
                )
            return self.answer_other(route) if prompt is None else self.answer_prompt(route, prompt, span)
        except PlaybackError as error:
            self.fail(error)
            raise

    def answer_other(self, route: Route) -> Answer:
        """For a call that generates no text."""
        return unbilled_answer(route, LlmCompletion("", self._usage and TokenUsage(self._usage.input_tokens, 0)))

    def answer_prompt(self, route: Route, prompt: Prompt, span: Span | None) -> Answer:
        with _running_the_script():
            with self._lock:
                self.models.prompts.append(prompt)
                if (item := next(self._items, _END)) is _END:
                    request = f"request {self._used + 1}, to {route.model.model_id!r}"
                    raise PlaybackError(f"the script has no answer for {request}, which was not sent")
                self._used += 1
            reply = _check(item(prompt) if callable(item) else item)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, HttpError):
            return answer_with(route, reply)
        return unbilled_answer(route, scripted_completion(reply, self._usage))

    def check_all_used(self) -> None:
        __tracebackhide__ = True
        if self._used < self._size:
            raise PlaybackError(f"the script has {counted(self._size, 'answer')}, and only {self._used} were asked for")

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        __tracebackhide__ = True
        # An adapter is what stands in for its library's tools, and what lets a refusal through unwrapped.
        with switches.turn_on(switches.offline), observe(), _patched.turn_on(), super().block():
            with lock:
                _patches.wrap(http.client.HTTPConnection, "putrequest", through(_refusing_models))
            yield
        self.check_all_used()


@contextlib.contextmanager
def _running_the_script() -> Iterator[None]:
    """Around a script's own code: a function, or a step of a generator."""
    if (depth := _nested_functions.get()) > _MAX_NESTED_FUNCTIONS:
        raise PlaybackError(
            "a script's function calls a model, and the script answers that with a function again, without end. "
            "Give the function's own call a scripted_models block of its own."
        )
    token = _nested_functions.set(depth + 1)
    try:
        yield
    except PlaybackError:
        raise
    except Exception as error:  # a client would take it for a lost connection, and try the next item
        raise PlaybackError(f"a script's function failed with {error!r}") from error
    finally:
        _nested_functions.reset(token)


def _check(item: Any) -> Any:
    is_calls = isinstance(item, list) and all(isinstance(each, ToolRequest) for each in item)
    if not (is_calls or callable(item) or isinstance(item, str | ToolRequest | LlmCompletion | HttpError | Exception)):
        raise TypeError(f"a script's item is {_ITEMS}, not {type(item).__name__}")
    return item


@contextlib.contextmanager
def scripted_models(
    replies: Iterable[ScriptItem | HttpError], *, usage: TokenUsage | None = None
) -> Iterator[ScriptedModels]:
    """A block whose model requests get these replies in order, through whatever client sends them.

    The items are those of `eventbus.agent.ScriptedModel`, or an `HttpError`. An embedding takes none. A request with no
    answer raises `PlaybackError`, and so does leaving the block with answers unused.
    """
    __tracebackhide__ = True
    script = Script(replies, usage)
    with script.block():
        yield script.models
