"""Only a guard's refusal may pass from an adapter to its host, and it passes as itself."""

import contextlib
from collections.abc import Iterator

from eventbus import RunStopped
from eventbus._core.answers import ToolAnswer, ToolDenied
from eventbus._support.log import Once, log_failure

_MAX_CAUSES = 16
_is_first = Once()


@contextlib.contextmanager
def contained(what: str) -> Iterator[None]:
    """A `with` block or a decorator of a plain function: an error in it is logged once, and goes no further."""
    try:
        yield
    except RunStopped:
        raise
    except Exception as error:
        if _is_first(what):
            log_failure("Could not observe %s. This is logged once.", what, error=error)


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
