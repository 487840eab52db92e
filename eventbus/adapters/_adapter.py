"""Hooking into a library: on and off, wrapping its functions, and its open spans."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from eventbus import SpanBlock, Undo, has_listeners, report_dropped
from eventbus._spans.block import AwaitedStarts
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock
from eventbus._support.patches import Patches, Switch, check_release, lock, through, version_of


class Adapter:
    """Observes one library. `install` hooks into it whenever the adapter goes on, and raises if it cannot.

    What it wraps through its `Patches` is put back when the last handle is undone. A hook that cannot be removed,
    and a wrapper under another library's patch, stay; so each first asks `is_heard`.
    """

    def __init__(self, library: str, install: Callable[[Patches], None], *, floor: str = "0") -> None:
        """`library` is its distribution's name, and `floor` the oldest release that can be observed."""
        self._floor = floor
        self._library = library
        self._install = install
        self._patches = Patches()
        self._switch = Switch(self._patches.undo, library)

    @property
    def is_on(self) -> bool:
        """Whether some `instrument()` handle has yet to be undone."""
        return self._switch.is_on

    @property
    def is_heard(self) -> bool:
        """Whether the adapter is on, and somebody listens here."""
        return self._switch.is_on and has_listeners()

    def instrument(self) -> Undo:
        """Observe the library, until every handle is undone. Raises `RuntimeError` if its version cannot be."""
        with lock:
            if not self._switch.is_on:
                # A frozen program has no metadata, and `install` still checks.
                if self._floor != "0" and (version := version_of(self._library)):
                    check_release(self._library, version, self._floor)
                try:
                    self._install(self._patches)
                except BaseException as error:
                    self._patches.undo()
                    if isinstance(error, AttributeError | ImportError):
                        raise RuntimeError(f"cannot observe this version of {self._library}: {error}") from error
                    raise
            return self._switch.turn_on()

    def uninstrument(self) -> None:
        """Undo every `instrument()` call. What has started is reported to its end."""
        self._switch.reset()

    def _hook(self, owner: object, name: str, hook: Callable[..., Iterator[Any]]) -> None:
        """Until the adapter goes off, run this hook `around` a function's calls wherever somebody listens."""
        self._patches.wrap(owner, name, around(hook, lambda: self.is_heard))

    def _reroute(self, owner: object, name: str, function: Callable[..., Any], *leading: Any) -> None:
        """The same for a `function` that is given the original to call. See `through`."""
        self._patches.wrap(owner, name, through(function, *leading, when=lambda: self.is_heard))


_Function = Callable[..., Any]


def around(hook: Callable[..., Iterator[Any]], when: Callable[[], object]) -> Callable[[_Function], _Function]:
    """For `Patches.wrap`: while `when()` holds, run each call at the one `yield` of the generator function `hook`.

    The hook gets the call's arguments. It may yield a function, which gets the result and may return a stand-in for it.
    Around an async function, a `deferrable` span that the hook starts waits for its guards without blocking.
    A library's function that lacks one of the hook's required keywords cannot be wrapped: that raises `AttributeError`.
    """
    manager = contextlib.contextmanager(hook)

    def make_wrapper(original: _Function) -> _Function:
        for name, parameter in inspect.signature(hook).parameters.items():
            is_required = parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
            if is_required and name not in inspect.signature(original).parameters:
                raise AttributeError(f"{original.__qualname__} takes no {name}")

        def observed(*args: Any, **kwargs: Any) -> Any:
            if not when():
                return original(*args, **kwargs)
            with manager(*args, **kwargs) as take:
                return _handed_to(take, original(*args, **kwargs))

        async def observed_async(*args: Any, **kwargs: Any) -> Any:
            if not when():
                return await original(*args, **kwargs)
            with contextlib.ExitStack() as stack:
                with AwaitedStarts() as starts:
                    take = stack.enter_context(manager(*args, **kwargs))
                await starts.wait()
                return _handed_to(take, await original(*args, **kwargs))

        return observed_async if inspect.iscoroutinefunction(original) else observed

    return make_wrapper


def _handed_to(take: _Function | None, result: Any) -> Any:
    stand_in = take(result) if take else None
    return result if stand_in is None else stand_in


_Block = TypeVar("_Block", bound=SpanBlock)


class OpenRuns(Generic[_Block]):
    """Started blocks, by the library's own ids. Past 10,000 the oldest is ended, as its end may never come."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._blocks: Bounded[_Block] = Bounded()

    def add(self, key: Hashable, block: _Block) -> _Block:
        with self._lock:
            forgotten = self._blocks.add(key, block)
        if forgotten:
            forgotten.end(GeneratorExit())
            report_dropped(self, 1, "an adapter had too many open spans, so it ended the oldest as cancelled")
        return block

    def get(self, key: Hashable) -> _Block | None:
        return self._blocks.get(key)

    def pop(self, key: Hashable) -> _Block | None:
        """Take a block out, to end it."""
        with self._lock:
            return self._blocks.pop(key, None)
