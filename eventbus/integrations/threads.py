"""Makes a block follow its work into the standard library's threads, queues and pools."""

import concurrent.futures
import queue
import threading
from typing import Any

from eventbus._core.scope import scope_var
from eventbus._core.threads import Task, has_work_to_hand_over, lend_to, note_put, note_taken
from eventbus._support.optional import when_imported
from eventbus._support.patches import Function, Patches, Switch, Undo, lock

__all__ = ["instrument", "uninstrument"]

_patches = Patches()
_switch = Switch(_patches.undo, library="threads")


def instrument() -> Undo:
    """Carry blocks into threads and pools, also into those that exist already. This patches the standard library."""
    with lock:
        handle = _switch.turn_on()
        _patches.wrap(threading.Thread, "start", _starting)
        _patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", _submitting)
        _patches.wrap(concurrent.futures.Future, "add_done_callback", _calling_back)
        # A LifoQueue is left alone, as libraries keep their idle connections in one.
        for kind in (queue.Queue, queue.PriorityQueue):
            if kind.__module__ == "queue":
                # These two run under the queue's lock, and also in a thread that was waiting before the patch.
                _patches.wrap(kind, "_put", _putting)
                _patches.wrap(kind, "_get", _taking)
        when_imported("multiprocessing.pool", _patch_multiprocessing)
        return handle


def uninstrument() -> None:
    """Undo every `instrument()` call. Work that has been handed over keeps its block."""
    _switch.reset()


def propagate_to_threads() -> Undo:
    """The same as `instrument(libraries=["threads"])`: it lasts until `undo()`, or the end of a `with` block."""
    return instrument()


def _is_handing_over() -> bool:
    return has_work_to_hand_over() and _switch.is_on


def _starting(original: Function) -> Function:
    def start(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        if _switch.is_on and scope_var.get().live_blocks():
            lend_to(thread)
        return original(thread, *args, **kwargs)

    return start


def _submitting(original: Function) -> Function:
    def submit(pool: object, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The tasks of an InterpreterPoolExecutor are pickled.
        if _is_handing_over() and not isinstance(fn, Task) and type(pool).__name__ != "InterpreterPoolExecutor":
            fn = Task(fn)
        return original(pool, fn, *args, **kwargs)

    return submit


def _calling_back(original: Function) -> Function:
    def add_done_callback(future: object, fn: Any) -> Any:
        # asyncio's callback only wakes its loop.
        is_bound = _is_handing_over() and getattr(fn, "__module__", None) != "asyncio.futures"
        return original(future, Task(fn) if is_bound else fn)

    return add_done_callback


def _putting(original: Function) -> Function:
    def put(jobs: object, item: object) -> Any:
        if _switch.is_on:
            note_put(jobs, item)
        return original(jobs, item)

    return put


def _taking(original: Function) -> Function:
    def get(jobs: object) -> Any:
        item = original(jobs)
        note_taken(jobs, item)
        return item

    return get


def _patch_multiprocessing(module: Any) -> None:
    def applying(original: Function) -> Function:
        def apply_async(pool: object, func: Any, *args: Any, **kwargs: Any) -> Any:
            is_bound = isinstance(pool, module.ThreadPool) and _is_handing_over()
            return original(pool, Task(func) if is_bound else func, *args, **kwargs)

        return apply_async

    def mapping(original: Function) -> Function:
        def generate(pool: object, job: int, func: Any, iterable: Any) -> Any:
            is_bound = isinstance(pool, module.ThreadPool) and _is_handing_over()
            return original(pool, job, Task(func) if is_bound else func, iterable)

        return generate

    with lock:
        if _switch.is_on:
            _patches.wrap(module.Pool, "apply_async", applying)
            _patches.wrap(module.Pool, "_guarded_task_generation", mapping)
