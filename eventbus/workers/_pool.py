"""A process pool whose jobs are bound, as a thread pool's are."""

import concurrent.futures
import functools
import importlib
import pickle
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import eventbus
from eventbus import get_current_span
from eventbus._core import sources
from eventbus._core.binding import Binding, Lease, longest_lived
from eventbus._core.errors import mark_reported, unreported
from eventbus._support.log import Once, warn
from eventbus._support.patches import libraries_on
from eventbus._wire import switches
from eventbus.workers._jobs import heard_blocks, join, ticket_here
from eventbus.workers._local import LOCAL
from eventbus.workers._messages import Destination
from eventbus.workers._roster import report_unheard

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_is_first = Once()
# A job that fails with one of these may never have run: its pool broke, or it could not be pickled.
_NEVER_RAN = (concurrent.futures.BrokenExecutor, pickle.PicklingError, AttributeError, TypeError)


class ProcessPoolExecutor(concurrent.futures.ProcessPoolExecutor):
    """A process pool whose jobs report to the listeners and the span that were current at `submit`.

    Their guards hold there, and the workers observe the libraries that this process observes.
    """

    def submit(
        self, fn: Callable[_Params, _Result], /, *args: _Params.args, **kwargs: _Params.kwargs
    ) -> concurrent.futures.Future[_Result]:
        libraries, blocks = libraries_on(), heard_blocks()
        if switches.offline.is_on:
            fn = functools.partial(_offline, fn)
        try:
            home = LOCAL._home() if blocks else None
        except OSError as error:
            report_unheard(blocks, get_current_span(), f"no socket could be made ({type(error).__name__})")
            home = None
        if home is None:
            job = functools.partial(_run, None, libraries, fn) if libraries else fn
            return super().submit(job, *args, **kwargs)
        lease = Lease(Binding.here())
        invitation = home.open(lease.blocks, LOCAL._masking)
        # Once the job has ended, a ticket that it has passed on leads to the blocks themselves.
        path = f"{invitation.secret}.{home.invitation_for(longest_lived(blocks), LOCAL._masking).path}"
        ticket = ticket_here([Destination(LOCAL._kind, home.address, path)])
        try:
            future = super().submit(_run, ticket.to_text(LOCAL._ticket_masking), libraries, fn, *args, **kwargs)
        except BaseException:
            home.retire(invitation, lease.__exit__)
            raise
        home.serve()  # home's threads start only now, after the pool has forked its workers

        def on_done(_: object) -> None:
            if not (invitation.has_had_a_job or future.cancelled() or isinstance(future.exception(), _NEVER_RAN)):
                report_unheard(lease.blocks, ticket.span, "its worker could not reach this process")
            home.retire(invitation, lease.__exit__)

        future.add_done_callback(on_done)
        return future


def _offline(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A job of a scripted block. The script stays at home, so the job's model requests are refused."""
    with switches.turn_on(switches.offline):
        return function(*args, **kwargs)


def _run(ticket: str | None, libraries: tuple[str, ...], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    switches.offline.reset()  # a worker that was forked inside a scripted block outlives it
    for library in libraries:
        if library not in libraries_on() and _is_first(library):
            _observe(library)
    began = sources.monotonic_ns()
    try:
        with join(ticket):
            return function(*args, **kwargs)
    except Exception as error:
        # Pickle keeps the mark of a reported exception, unless the exception's class has its own way.
        if not unreported(error, began) and type(error).__reduce__ not in (Exception.__reduce__, OSError.__reduce__):
            raise _ReportedError(error) from error
        raise


def _observe(library: str) -> None:
    try:
        try:
            eventbus.instrument(libraries=[library])
        except ModuleNotFoundError as error:  # without wrapt, `instrument` needs the library to be imported first
            importlib.import_module(vars(error)["_library"])
            eventbus.instrument(libraries=[library])
    except Exception as error:
        warn("A pool's worker does not observe %s.", library, error=error)


class _ReportedError(Exception):
    """A wrapper that unpickles as the exception in it, marked as reported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_reported, self.args

    def __str__(self) -> str:
        return "the exception above"


def _as_reported(error: Exception) -> Exception:
    mark_reported(error, sources.monotonic_ns())
    return error
