"""Which tools may run, and which need an approval first."""

import fnmatch
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from eventbus import (
    Event,
    SpanBlock,
    StartSpanEvent,
    ToolExecutionStartEvent,
    ToolRequest,
    is_masked,
    tool_confirmation_span,
)
from eventbus._core.answers import ToolDenied
from eventbus._core.delivery import is_refused_already
from eventbus._core.errors import RunStopped, is_interruption
from eventbus._core.signals import report_failure
from eventbus._core.waiting import defer
from eventbus._spans.block import outcome_of
from eventbus.listeners._asking import CannotWaitError, ask_async, ask_blocking, running_loop
from eventbus.listeners._guard import Guard

_Test: TypeAlias = Callable[[ToolRequest], object]
_Rule: TypeAlias = str | _Test | Iterable[str | _Test]
_Confirm: TypeAlias = Callable[[ToolRequest], bool | str | Awaitable[bool | str]]


class ToolPolicy(Guard):
    """Keeps tools from running. `allow` and `deny` take names, with `*`, or functions of the `ToolRequest`.

    `deny` wins. `confirm` maps names to a function, plain or async, that returns True, False or a reason. With
    `on_denial="tell"` the model gets the denial as the tool's error, and with "stop" the run stops.
    """

    def __init__(
        self,
        *,
        allow: _Rule | None = None,
        deny: _Rule = (),
        confirm: Mapping[str, _Confirm] | None = None,
        on_denial: Literal["tell", "stop"] = "tell",
    ) -> None:
        if on_denial not in ("tell", "stop"):
            raise ValueError(f"on_denial must be 'tell' or 'stop', not {on_denial!r}")
        if not isinstance(confirm, Mapping | None) or not all(map(callable, (confirm or {}).values())):
            raise TypeError(
                "confirm maps a tool's name to a function of the ToolRequest, as in {'refund': ask_a_person}"
            )
        self._is_allowed = None if allow is None else _as_test("allow", allow)
        self._is_denied = _as_test("deny", deny)
        self._confirms = [(_name_test("confirm", [name]), function) for name, function in (confirm or {}).items()]
        self._stops_run = on_denial == "stop"
        # An approval for a tool that runs in a thread is awaited on the application's loop, which any start can show.
        self._loop = running_loop()
        self.event_classes = (StartSpanEvent,) if confirm else (ToolExecutionStartEvent,)

    def __call__(self, event: Event) -> None:
        if self._confirms:
            self._loop = running_loop() or self._loop
        if not isinstance(event, ToolExecutionStartEvent):
            return
        request = event.tool_request
        if self._is_denied(request) or (self._is_allowed and not self._is_allowed(request)):
            raise self._denial(request, "a policy does not allow it")
        for is_named, function in self._confirms:
            if not is_named(request.name) or is_refused_already():
                continue
            if not defer(self, event, functools.partial(self._confirm_async, event, function)):
                with _Confirmation(self, event) as question:
                    question.set_result(ask_blocking(function, request, self._loop))

    async def _confirm_async(self, start: ToolExecutionStartEvent, function: _Confirm) -> None:
        with _Confirmation(self, start) as question:
            question.set_result(await ask_async(function, start.tool_request))

    def _denial(self, request: ToolRequest, reason: str) -> ToolDenied:
        return ToolDenied(request.name, reason, self._stops_run)


class _Confirmation:
    """A `with` block around one question. Leaving it raises the denial, unless the answer was True."""

    _answer: object = False

    def __init__(self, policy: ToolPolicy, start: ToolExecutionStartEvent) -> None:
        self._policy, self._start = policy, start
        self._block: SpanBlock = tool_confirmation_span(start.tool, start.tool_request, parent=start.span)

    def __enter__(self) -> "_Confirmation":
        self._block.__enter__()
        return self

    def set_result(self, answer: object) -> None:
        self._answer = answer

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        reason = self._reason(error)
        self._block.set_result(
            True if reason is None else self._answer if self._answer is False and not error else reason
        )
        self._block.end(error)
        if error is not None and (isinstance(error, RunStopped) or _is_the_callers(error)):
            return
        if error is not None and outcome_of(error) == "error" and not isinstance(error, CannotWaitError):
            report_failure(self._policy, self._start, error)
        if reason is not None:
            raise self._policy._denial(self._start.tool_request, reason) from error

    def _reason(self, error: BaseException | None) -> str | None:
        if isinstance(error, CannotWaitError):
            return str(error)
        if error is not None:  # its text is left out, as the model would read it
            return (
                "its approval was cancelled"
                if outcome_of(error) == "cancelled"
                else f"its approval failed with {type(error).__name__}"
            )
        if self._answer is True:
            return None
        return self._answer if isinstance(self._answer, str) and self._answer else "it was not approved"


def _is_the_callers(error: BaseException) -> bool:
    """Whether the tool's own caller is being interrupted. A cancelled approval, by contrast, is only a denial."""
    if type(error).__name__ != "CancelledError":
        return is_interruption(error)
    import asyncio

    task = asyncio.current_task() if running_loop() else None
    return task is not None and task.cancelling() > 0


def _name_test(argument: str, names: list[Any]) -> Callable[[str], object]:
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{argument} takes tools' names, such as 'refund' or 'delete_*', and none may be empty")
    if odd := next((name for name in names if re.search(r"[?\[\]^$|\\()]|\.\*$", name) and "." not in name[:-2]), None):
        raise ValueError(f"{argument}: {odd!r} looks like a regular expression, and * is the only wildcard")
    patterns = (fnmatch.translate(re.sub(r"([?\[])", r"[\1]", name)) for name in names)
    return re.compile("|".join(patterns) or "$^x").match


def _as_test(argument: str, rule: _Rule) -> _Test:
    if not (callable(rule) or isinstance(rule, Iterable)):
        raise TypeError(f"{argument} takes names or a function of the ToolRequest, not {type(rule).__name__}")
    parts = [rule] if isinstance(rule, str) or callable(rule) else list(rule)
    functions = [part for part in parts if callable(part)]
    if any(map(inspect.iscoroutinefunction, functions)):
        raise TypeError(f"{argument} takes no async function; to wait for an answer, use confirm=")
    is_named = _name_test(argument, [part for part in parts if not callable(part)])

    def test(request: ToolRequest) -> object:
        if is_named(request.name):
            return True
        if functions and is_masked(request.args):  # a function would take masked arguments for harmless ones
            raise LookupError("the tool's arguments came masked from a worker")
        return any(function(request) for function in functions)

    return test if functions else lambda request: is_named(request.name)
