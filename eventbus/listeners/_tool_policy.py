"""`ToolPolicy`: which tools may run, and asking a person first."""

import functools
import inspect
import re
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import copy_context
from typing import Any, Literal, TypeAlias

import eventbus as bus
from eventbus._core.delivery import is_refused_already
from eventbus._core.errors import RunStopped, ToolDenied, defer, is_interruption
from eventbus._core.signals import report_failure
from eventbus._spans.block import outcome_of
from eventbus._support.waits import is_on_a_loop, running_loop, running_task, running_trio
from eventbus.listeners._guard import Guard, is_hidden, name_test

#: How long a loop may take to show that it is not itself waiting for the thread that asks.
_LOOP_SECONDS = 5.0


class CannotWaitError(Exception):
    """No answer can be had without blocking an event loop."""


async def ask_async(function: Callable[[Any], Any], argument: object) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    to_thread = trio.to_thread.run_sync if (trio := running_trio()) else sys.modules["asyncio"].to_thread
    return await _resolved(await to_thread(function, argument))


def ask_blocking(function: Callable[[Any], Any], argument: object, loop: Any) -> Any:
    """An async function runs on `loop` if that is running, since what it waits for is most likely there."""
    if is_on_a_loop():
        raise CannotWaitError("it needs an approval, and its caller cannot wait without blocking the event loop")
    if not inspect.isawaitable(answer := function(argument)):
        return answer
    import asyncio

    if not (loop and loop.is_running()):
        return asyncio.run(_resolved(answer))
    loop.call_soon_threadsafe((is_free := threading.Event()).set)
    if not is_free.wait(_LOOP_SECONDS):
        getattr(answer, "close", int)()
        raise CannotWaitError("it needs an approval, and the event loop that would give it is blocked")
    return copy_context().run(asyncio.run_coroutine_threadsafe, _resolved(answer), loop).result()


async def _resolved(answer: Any) -> Any:
    return await answer if inspect.isawaitable(answer) else answer


_Test: TypeAlias = Callable[[bus.ToolRequest], object]
_Rule: TypeAlias = str | _Test | Iterable[str | _Test]
_Confirm: TypeAlias = Callable[[bus.ToolRequest], bool | str | Awaitable[bool | str]]
_NOT_ASYNC = "allow and deny take no async function; to wait for an answer, use confirm="
_MASKED = "ToolPolicy denies a call whose arguments came masked; let the transport reveal tool_request.inputs"


class ToolPolicy(Guard):
    """Keeps tools from running. `allow` and `deny` take names, with `*`, or functions of the `ToolRequest`.

    `deny` wins. `confirm` maps names to a function, plain or async, that returns True, False or a reason. With
    `on_denial="tell"` the model gets the denial as the tool's error, and with "stop" the run stops.

    A tool with no span of its own is judged in the reply that asks for it, where a denial always stops the run.
    `judge_replies=False` turns that off, for code that opens its own `tool_span`s.
    """

    def __init__(
        self,
        *,
        allow: _Rule | None = None,
        deny: _Rule = (),
        confirm: Mapping[str, _Confirm] | None = None,
        on_denial: Literal["tell", "stop"] = "tell",
        judge_replies: bool = True,
    ) -> None:
        if on_denial not in ("tell", "stop"):
            raise ValueError(f"on_denial must be 'tell' or 'stop', not {on_denial!r}")
        if not isinstance(confirm, Mapping | None) or not all(map(callable, (confirm or {}).values())):
            raise TypeError("confirm maps a tool's name to a function of the ToolRequest, as in {'refund': ask}")
        self._is_allowed, self._allowing = _as_rule("allow", "*" if allow is None else allow)
        self._is_denied, self._denying = _as_rule("deny", deny)
        self._confirms = [(name_test("confirm", [name]), function) for name, function in (confirm or {}).items()]
        self._stops_run = on_denial == "stop"
        self._judges_replies = judge_replies
        # An approval for a tool that runs in a thread is awaited on the application's loop, which any start can show.
        self._loop = running_loop()
        self.event_classes = (bus.StartSpanEvent,) if confirm else (bus.ToolExecutionStartEvent,)

    def __call__(self, event: bus.Event) -> None:
        if self._confirms:
            self._loop = running_loop() or self._loop
        if isinstance(event, bus.ToolExecutionStartEvent) and not event.inferred:
            self._judge(event, event.tool.name, is_forced=False)

    def _may_refuse_tools(self, span: object) -> bool:
        return self._judges_replies

    def _judge_tool_call(self, start: bus.ToolExecutionStartEvent, is_forced: bool) -> None:
        if self._judges_replies:
            self._judge(start, start.tool_request.name, is_forced=is_forced)

    def _judge(self, start: bus.ToolExecutionStartEvent, name: str, *, is_forced: bool) -> None:
        if (
            self._is_denied(name)
            or (self._denying and self._any_holds(self._denying, start))
            or not (is_forced or self._is_allowed(name) or self._any_holds(self._allowing, start))
        ):
            raise self._denial(start, ToolDenied._NOT_ALLOWED)
        for is_named, function in self._confirms:
            if not is_named(name) or is_refused_already() or id(self) in vars(start).get("_confirmed_by", ()):
                continue
            request = self._request_of(start)
            if not defer(self, start, functools.partial(self._confirm_async, start, function, request)):
                with _Confirmation(self, start) as question:
                    question.answer = ask_blocking(function, request, self._loop)

    async def _confirm_async(
        self, start: bus.ToolExecutionStartEvent, function: _Confirm, request: bus.ToolRequest
    ) -> None:
        with _Confirmation(self, start) as question:
            question.answer = await ask_async(function, request)

    def _any_holds(self, functions: list[_Test], start: bus.ToolExecutionStartEvent) -> bool:
        return any(_holds(function, self._request_of(start)) for function in functions)

    def _request_of(self, start: bus.ToolExecutionStartEvent) -> bus.ToolRequest:
        """What a user's function is asked about. It has the tool's own name, however the model has spelled that."""
        request = start.tool_request
        if is_hidden(start, request.args):  # the function would take them for harmless ones
            bus.report_dropped(self, 1, _MASKED)
            raise self._denial(start, "its arguments came masked, so a policy cannot judge it")
        is_as_named = request.name == start.tool.name or _is_in_reply(start)
        return request if is_as_named else request._with(name=start.tool.name)

    def _denial(self, start: bus.ToolExecutionStartEvent, reason: str) -> ToolDenied:
        return ToolDenied(start.tool.name, reason, self._stops_run or _is_in_reply(start))


def _is_in_reply(start: bus.ToolExecutionStartEvent) -> bool:
    return "_confirming" in vars(start)


class _Confirmation:
    """A `with` block around one question. Leaving it raises the denial, unless the answer was True."""

    answer: object = False

    def __init__(self, policy: ToolPolicy, start: bus.ToolExecutionStartEvent) -> None:
        self._policy, self._start = policy, start
        self._block: bus.SpanBlock = bus.tool_confirmation_span(start.tool, start.tool_request, parent=start.span)

    def __enter__(self) -> "_Confirmation":
        self._block.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        reason = self._reason(error)
        self._block.set_result(False if self.answer is False and not error else reason is None or reason)
        self._block.end(error)
        if error is not None and (isinstance(error, RunStopped) or _is_the_callers(error)):
            return
        if error is not None and outcome_of(error) == "error" and not isinstance(error, CannotWaitError):
            report_failure(self._policy, self._start, error)
        if reason is not None:
            raise self._policy._denial(self._start, reason) from error
        vars(self._start).get("_confirming", set()).add(id(self._policy))

    def _reason(self, error: BaseException | None) -> str | None:
        if isinstance(error, CannotWaitError):
            return str(error)
        if error is not None:  # its text is left out, as the model would read it
            is_cancelled = outcome_of(error) == "cancelled"
            return "its approval was cancelled" if is_cancelled else f"its approval failed with {type(error).__name__}"
        if self.answer is True:
            return None
        return self.answer if isinstance(self.answer, str) and self.answer else "it was not approved"


def _is_the_callers(error: BaseException) -> bool:
    """Whether the tool's own caller is being interrupted. A cancelled approval, by contrast, is only a denial."""
    if type(error).__name__ != "CancelledError":
        return is_interruption(error)
    return bool(running_loop() and (task := running_task()) and task.cancelling())


def _as_rule(argument: str, rule: _Rule) -> tuple[Callable[[str], object], list[_Test]]:
    """The test for its names, and its functions."""
    if not (callable(rule) or isinstance(rule, Iterable)):
        raise TypeError(f"{argument} takes names or a function of the ToolRequest, not {type(rule).__name__}")
    parts = [rule] if isinstance(rule, str) or callable(rule) else list(rule)
    functions = [part for part in parts if callable(part)]
    for function in functions:
        if _is_a_tool(function):  # calling it as a test would run it
            raise TypeError(f"{argument} takes a tool's name, such as 'refund', and not the tool itself")
        if inspect.iscoroutinefunction(function):
            raise TypeError(_NOT_ASYNC)
    return name_test(argument, [part for part in parts if not callable(part)]), functions


def _is_a_tool(function: Any) -> bool:
    """As far as its marks and its parameters tell it from a function of one `ToolRequest`."""
    if any(hasattr(function, mark) for mark in ("_takes", "_confirmation_key", "description")):
        return True
    try:
        signature = inspect.signature(function)
        [name] = signature.bind("request").arguments
    except ValueError:  # some builtins have no signature
        return False
    except TypeError:
        return True
    hint = signature.parameters[name].annotation
    return re.match(r"(str|int|float|bool|list|dict)\b", getattr(hint, "__name__", str(hint))) is not None


def _holds(function: _Test, request: bus.ToolRequest) -> object:
    verdict = function(request)
    if inspect.isawaitable(verdict):  # it would count as true
        getattr(verdict, "close", int)()
        raise TypeError(_NOT_ASYNC)
    return verdict
