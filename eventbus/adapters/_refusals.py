"""Only a guard's refusal may pass from an adapter to its host, and it passes as itself."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from eventbus import RunStopped
from eventbus._core.errors import ToolAnswer, ToolDenied
from eventbus._support.log import log_failure

_MAX_CAUSES = 16


@contextlib.contextmanager
def contained(what: str) -> Iterator[None]:
    """A `with` block or a decorator of a plain function: an error in it is logged once, and goes no further."""
    try:
        yield
    except RunStopped:
        raise
    except Exception as error:
        log_failure("Could not observe %s. This is logged once.", what, error=error, once=True)


def refusal_in(error: BaseException | None) -> RunStopped | None:
    """The guard's refusal that a library has wrapped in an error of its own, if there is one."""
    for _ in range(_MAX_CAUSES):
        if error is None or isinstance(error, RunStopped):
            return error
        cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
        if isinstance(cause, ToolAnswer) and cause._error is error:
            return None  # it was given in a tool's place, as that tool's own error
        error = cause
    return None


def denial_in(error: BaseException | None) -> ToolDenied | None:
    """The refusal in an error, if it is a tool's denial that the model is to be told of, so that the run goes on."""
    refusal = refusal_in(error)
    return refusal if isinstance(refusal, ToolDenied) and not refusal.stops_run else None


@contextlib.contextmanager
def refusals_unwrapped() -> Iterator[None]:
    """A `with` block that raises a refusal in place of the error that a library has made of it.

    An error made of a denial is left as it is, since that is how the library tells its model.
    """
    earlier = refusal_in(sys.exception())  # a refusal that the caller is handling is behind every later error
    try:
        yield
    except Exception as error:
        refusal = refusal_in(error)
        if refusal is None or refusal is error or refusal is earlier or denial_in(refusal):
            raise
        raise refusal from None


class _Escape(asyncio.CancelledError):
    """A refusal dressed as a cancellation, which libraries clean up after, and neither retry nor count as a fault."""

    refusal: RunStopped


@dataclass
class _Level:
    catches: bool
    refusal: RunStopped | None = None


class Refusals:
    """Carries refusals from one of an adapter's wrappers to the next one out, past the `except Exception` between."""

    def __init__(self) -> None:
        self._level: ContextVar[_Level | None] = ContextVar("eventbus.refusals", default=None)

    @contextlib.contextmanager
    def carried(
        self, block: contextlib.AbstractContextManager[object] | None = None, *, catches: bool
    ) -> Iterator[None]:
        """`catches` is true around the library's code and false around the user's, which gets refusals as they are.

        `block`, a span block say, is entered here. It too sees a refusal as itself.
        """
        outer, level = self._level.get(), _Level(catches)
        self._level.set(level)
        try:
            with block or contextlib.nullcontext(), refusals_unwrapped():
                try:
                    yield
                except asyncio.CancelledError as error:  # asyncio may have replaced our `_Escape` with its own
                    # The refusal is on the error too, as it may have been noted on a suspended generator's level.
                    if (escaped := level.refusal or getattr(error, "refusal", None)) is None:
                        raise
                    raise escaped from None
        except RunStopped as refusal:
            if not (outer and outer.catches) or denial_in(refusal):
                raise
            escape = _Escape()
            outer.refusal = escape.refusal = refusal
            raise escape from None
        finally:
            level.catches, level.refusal = False, None  # a task that inherited this level may outlive it
            if self._level.get() is level:  # a dropped generator may be closed in another context
                self._level.set(outer)
