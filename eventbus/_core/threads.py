"""Threads do not inherit context variables. These are the two ways to carry a block into them."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from eventbus._core.binding import bind, detach
from eventbus._core.scope import NO_SCOPE, scope_var
from eventbus._core.span import NO_FRAME, frame_var, seat_var
from eventbus._support.patches import Function, Patches, Switch, Undo, lock

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_POOL_MODULES = ("concurrent.futures.", "multiprocessing.", "anyio.", "trio.")


class ThreadPoolExecutor(concurrent.futures.ThreadPoolExecutor):
    """A thread pool whose tasks report to the listeners and the span that were current at `submit`."""

    def submit(
        self, fn: Callable[_Params, _Result], /, *args: _Params.args, **kwargs: _Params.kwargs
    ) -> concurrent.futures.Future[_Result]:
        # Detached, because a worker that starts now may inherit this context and serve others later.
        return detach(super().submit)(_bind_once(fn), *args, **kwargs)


def _bind_once(function: Any) -> Any:
    """Bind a task, unless this pool's own `submit` has just done so."""
    if getattr(function, "_is_pool_task", False) is True or not callable(function):
        return function
    # The result goes through a list, so that a generator which the task returns is not wrapped.
    bound = bind(lambda args, kwargs: [function(*args, **kwargs)])

    def task(*args: Any, **kwargs: Any) -> Any:
        return bound(args, kwargs)[0]  # type: ignore[no-untyped-call]

    vars(task)["_is_pool_task"] = True
    return task


_patches = Patches()
_propagating = Switch(_patches.undo, observes=False)


def propagate_to_threads() -> Undo:
    """Carry blocks into threads and standard thread pools that code you cannot change starts.

    A pool task is bound at `submit`; a plain thread inherits the block while it lasts. This patches
    the standard library for the whole process, until `undo()` or the end of a `with` block.
    """
    with lock:
        _patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", _while_propagating(_submit_bound))
        _patches.wrap(threading.Thread, "start", _while_propagating(_start_inheriting))
        return _propagating.turn_on()


def _while_propagating(replacement: Function) -> Callable[[Function], Function]:
    def make_wrapper(original: Function) -> Function:
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if _propagating.is_on else original(*args, **kwargs)

        return patched

    return make_wrapper


def _submit_bound(submit: Callable[..., Any], pool: object, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(pool).__name__ == "InterpreterPoolExecutor":  # its tasks are pickled
        return submit(pool, function, *args, **kwargs)
    return detach(submit)(pool, _bind_once(function), *args, **kwargs)


def _start_inheriting(start: Callable[..., None], thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    modules = (type(thread).__module__, getattr(getattr(thread, "_target", None), "__module__", None) or "")
    is_pool_worker = any(module.startswith(_POOL_MODULES) for module in modules)
    here = scope_var.get(), frame_var.get(), seat_var.get()
    scope, frame, seat = (NO_SCOPE, NO_FRAME, None) if is_pool_worker else here
    run = thread.run

    def run_inheriting() -> None:
        vars(thread).pop("run", None)  # the reference cycle would keep the finished thread alive
        scope_var.set(scope)
        frame_var.set(frame)
        seat_var.set(seat)
        run()

    if thread.ident is None:
        thread.run = run_inheriting  # type: ignore[method-assign]
    start(thread, *args, **kwargs)
