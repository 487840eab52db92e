"""The base of guards that fail closed."""

import fnmatch
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from eventbus import UNMASKED, Event, EventListener, RunStopped, StartSpanEvent
from eventbus._core.errors import is_interruption
from eventbus._core.signals import report_failure
from eventbus._records.masking.values import MASK, MAY_BE_MASKED, Withheld

_MARKER = re.compile(rf"{re.escape(MASK)}|\[REDACTED:|\[TRUNCATED: ")


class _GuardFailed(RunStopped):
    _stopped_by = "guard_error"


class Guard(EventListener):
    """A listener that refuses a start by raising `RunStopped` from `__call__`. Any other error there refuses it too.

    Workers ask it about their starts. It hears starts only, unless a subclass names other `event_classes`.
    """

    event_classes: Sequence[type[Event]] = (StartSpanEvent,)
    refuses_starts = True
    _limits_model_calls = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        hear = inspect.getattr_static(cls, "__call__")
        if inspect.iscoroutinefunction(hear):
            raise TypeError(
                f"{cls.__name__}.__call__ cannot be async, as the work would begin before its verdict; "
                "to wait for an approval, use ToolPolicy(confirm=...)"
            )
        if not hasattr(hear, "_fails_closed") and not getattr(hear, "__isabstractmethod__", False):
            cls.__call__ = _failing_closed(hear)  # type: ignore[method-assign]
        if "_judge_tool_call" in vars(cls):
            cls._judge_tool_call = _failing_closed(cls._judge_tool_call)  # type: ignore[method-assign]


def is_hidden(event: Event, value: object) -> bool:
    """Whether a policy has withheld any of this content on its way from a worker."""
    return type(value) is Withheld or (
        MAY_BE_MASKED in event.__dict__ and _MARKER.search(str(UNMASKED.apply(value))) is not None
    )


def _failing_closed(hear: Callable[..., object]) -> Any:
    @functools.wraps(hear)
    def __call__(guard: Guard, event: Event, *args: object) -> object:  # noqa: N807
        try:
            return hear(guard, event, *args)
        except Exception as error:
            is_a_start = isinstance(event, StartSpanEvent) and event._refusable
            if not is_a_start or isinstance(error, RunStopped) or is_interruption(error):
                raise
            report_failure(guard, event, error)
            # The error's text is left out, as it may hold content.
            raise _GuardFailed(
                f"{type(guard).__name__} failed with {type(error).__name__}, so it refuses this"
            ) from error

    vars(__call__)["_fails_closed"] = True
    return __call__


_REGULAR_EXPRESSION = re.compile(r"[?\[\]^$|\\()]|\.\*")


def name_test(argument: str, names: str | Iterable[object]) -> Callable[[str], object]:
    """A test for any of the names. A pattern that would match nothing in silence is refused."""
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} takes tools' names, not {type(names).__name__}")
    patterns = []
    for name in [names] if isinstance(names, str) else names:
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"{argument} takes tools' names, such as 'refund' or 'delete_*', and none may be empty")
        if _REGULAR_EXPRESSION.search(name):
            raise ValueError(
                f"{argument}: {name!r} looks like a regular expression; * is the only wildcard, as in 'delete*'"
            )
        patterns.append(name)
    if not any("*" in name for name in patterns):
        return frozenset(patterns).__contains__
    return re.compile("|".join(map(fnmatch.translate, patterns))).match
