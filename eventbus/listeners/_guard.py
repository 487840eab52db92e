"""The base of guards that fail closed, and the guard that keeps credentials from being sent to a model."""

import fnmatch
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import eventbus as bus
from eventbus._core.errors import SecretFound, is_interruption
from eventbus._core.signals import report_failure
from eventbus._records.masking.policy import MASK, MAY_BE_MASKED, Withheld
from eventbus._spans.conversation import PASSED_SEARCHES
from eventbus._support.fork import lazy_import

_MARKER = re.compile(rf"{re.escape(MASK)}|\[REDACTED:|\[TRUNCATED: ")


class _GuardFailed(bus.RunStopped):
    _stopped_by = "guard_error"


class Guard(bus.EventListener):
    """A listener that refuses a start by raising `RunStopped` from `__call__`. Any other error there refuses it too.

    Workers ask it about their starts. It hears starts only, unless a subclass names other `event_classes`.
    """

    event_classes: Sequence[type[bus.Event]] = (bus.StartSpanEvent,)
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


def is_hidden(event: bus.Event, value: object) -> bool:
    """Whether a policy has withheld any of this content on its way from a worker."""
    return type(value) is Withheld or (
        MAY_BE_MASKED in event.__dict__ and _MARKER.search(str(bus.UNMASKED.apply(value))) is not None
    )


def _failing_closed(hear: Callable[..., object]) -> Any:
    @functools.wraps(hear)
    def __call__(guard: Guard, event: bus.Event, *args: object) -> object:  # noqa: N807
        try:
            return hear(guard, event, *args)
        except Exception as error:
            is_a_start = isinstance(event, bus.StartSpanEvent) and event._refusable
            if not is_a_start or isinstance(error, bus.RunStopped) or is_interruption(error):
                raise
            report_failure(guard, event, error)
            # The error's text is left out, as it may hold content.
            reason = f"{type(guard).__name__} failed with {type(error).__name__}, so it refuses this"
            raise _GuardFailed(reason) from error

    vars(__call__)["_fails_closed"] = True
    return __call__


_REGULAR_EXPRESSION = re.compile(r"[?\[\]^$|\\()]|\.\*")


def name_test(argument: str, names: str | Iterable[object]) -> Callable[[str], object]:
    """A test for any of the names. A pattern that would match nothing in silence is refused."""
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} takes tools' names, not {type(names).__name__}")
    patterns: list[Any] = [names] if isinstance(names, str) else list(names)
    for name in patterns:
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"{argument} takes tools' names, such as 'refund' or 'delete_*', and none may be empty")
        if _REGULAR_EXPRESSION.search(name):
            advice = "* is the only wildcard, as in 'delete*'"
            raise ValueError(f"{argument}: {name!r} looks like a regular expression; {advice}")
    if not any("*" in name for name in patterns):
        return frozenset(patterns).__contains__
    return re.compile("|".join(map(fnmatch.translate, patterns))).match


if TYPE_CHECKING:
    from eventbus._records.masking.search import Search


class SecretGuard(Guard):
    """Raises `SecretFound` before a model call whose input holds a credential, or data of one of `kinds`.

    It also finds the `patterns` and `secrets` of `policy`, and heeds its `allow_kinds` and `allow_keys`.
    """

    event_classes = (bus.LlmGenerationRequestEvent, bus.ModelCallStartEvent)

    def __init__(self, policy: bus.MaskingPolicy = bus.REDACTED, *, kinds: str | Iterable[str] | None = None) -> None:
        if not isinstance(policy, bus.MaskingPolicy):
            raise TypeError(f"policy must be a MaskingPolicy such as REDACTED, not {type(policy).__name__}")
        with lazy_import():
            from eventbus._records.masking.search import Search

        named = [kinds] if isinstance(kinds, str) else list(kinds or ())
        self._search, self._search_masked = Search(policy, named), Search(policy, named, is_masked=True)
        # The messages of the last prompt that passed, and the places of those that could have changed since.
        self._last_admitted: tuple[tuple[bus.Message, ...], list[int]] = (), []

    def __call__(self, event: bus.Event) -> None:
        search = self._search_masked if MAY_BE_MASKED in vars(event) else self._search
        if isinstance(event, bus.LlmGenerationRequestEvent):
            self._check_prompt(event.prompt, search)
        elif isinstance(event, bus.ModelCallStartEvent) and event._refusable and (kind := search.kind_in(event.input)):
            raise SecretFound(kind, "the input")

    def _readmit(self, start: bus.Event) -> None:
        self(start)  # the request that has joined a span may hold more than that span's prompt did

    def _check_prompt(self, prompt: bus.Prompt, search: "Search") -> None:
        if bus.is_masked(prompt):
            raise SecretFound("masked", "the prompt")
        messages, (earlier, mutable) = prompt.messages, self._last_admitted
        goes_on = len(messages) >= len(earlier) and all(map(operator.is_, messages, earlier))
        unchecked, mutable = [*mutable, *range(len(earlier), len(messages))] if goes_on else range(len(messages)), []
        for at in unchecked:
            message = messages[at]
            passed = vars(message).get(PASSED_SEARCHES)
            if passed is not None and search in passed:
                continue
            parts: object = message.content
            if type(parts) is not str or message.tool_requests or message.tool_result or message.extra:
                mutable += [at] if passed is None else []
                result = message.tool_result and message.tool_result.content
                parts = [parts, [request.args for request in message.tool_requests], result, message.extra]
            elif hash(parts) in search.clean:
                continue
            if kind := search.kind_in(parts):
                raise SecretFound(kind, f"message {at + 1} ({message.role})")
            if passed is not None:
                passed.add(search)
        for tool in prompt.tools:
            if kind := search.kind_in([tool.description, tool.parameters]):
                raise SecretFound(kind, f"the tool {tool.name!r}")
        self._last_admitted = messages, mutable
