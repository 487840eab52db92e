"""Makes a block follow its work into the standard library's threads, queues and pools."""

import concurrent.futures
import functools
import gc
import inspect
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from eventbus._core.binding import bind
from eventbus._core.scope import scope_var
from eventbus._core.threads import Task, as_task, has_work_to_hand_over, lend_to, note_put, note_taken, take_sender
from eventbus._support.fork import lazy_import
from eventbus._support.patches import Function, Patches, Switch, Undo, lock, through, when_imported

__all__ = ["instrument", "uninstrument"]

# The callbacks of these modules record nothing, and come with every task.
_SILENT_CALLBACKS = ("asyncio.futures", "eventbus.workers._jobs")
_patches = Patches()
_switch = Switch(_patches.undo, library="threads")


def instrument() -> Undo:
    """Carry blocks into threads and pools, also into those that exist already. This patches the standard library."""
    with lock:
        handle = _switch.turn_on()
        _patches.wrap(threading.Thread, "start", through(_starting))
        _patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", _submitting)
        _patches.wrap(concurrent.futures.Future, "add_done_callback", through(_calling_back))
        # A LifoQueue is left alone, as libraries keep their idle connections in one.
        for kind in (queue.Queue, queue.PriorityQueue):
            if kind.__module__ == "queue":
                # These two run under the queue's lock, and also in a thread that was waiting before the patch.
                _patches.wrap(kind, "_put", _putting)
                _patches.wrap(kind, "_get", _taking)
        when_imported("gevent.queue", _patch_gevent)
        when_imported("concurrent.futures.process", _patch_process_pool)
        when_imported("joblib.externals.loky.process_executor", _patch_process_pool)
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


def _starting(original: Function, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
    if _switch.is_on and scope_var.get().live_blocks():
        lend_to(thread)
    return original(thread, *args, **kwargs)


def _submitting(original: Function) -> Function:
    def submit(pool: object, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The tasks of an InterpreterPoolExecutor are pickled.
        if _is_handing_over() and not isinstance(fn, Task) and type(pool).__name__ != "InterpreterPoolExecutor":
            fn = as_task(fn)
        return original(pool, fn, *args, **kwargs)

    return submit


def _calling_back(original: Function, future: object, fn: Any) -> Any:
    is_bound = _is_handing_over() and getattr(fn, "__module__", None) not in _SILENT_CALLBACKS
    return original(future, as_task(fn) if is_bound else fn)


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


def _patch_process_pool(module: Any) -> None:
    def submitting(original: Function, pool: object, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _handover_class().submit(functools.partial(original, pool), fn, *args, **kwargs)

    with lock:
        if _switch.is_on:
            _patches.wrap(module.ProcessPoolExecutor, "submit", through(submitting, when=_is_handing_over))


@functools.cache
def _handover_class() -> Any:
    with lazy_import():
        from eventbus.workers import _Handover

    return _Handover


# By the number of each `multiprocessing.Pool` job that has a block: what to call once the pool has done with it.
_job_endings: dict[int, Callable[[], object]] = {}


def _patch_multiprocessing(module: Any) -> None:
    def hand_over(pool: Any, function: Any, send: Function, job: int | None) -> Any:
        if not _is_handing_over():
            return send(function)
        if isinstance(pool, module.ThreadPool):
            return send(as_task(function))
        with _handover_class()(function) as handover:
            sent = send(handover.job)
        job = sent._job if job is None else job
        # A pool that is terminated never finishes its jobs, so they also end with their results.
        _job_endings[job] = handover.end
        if result := pool._cache.get(job):
            weakref.finalize(result, _end_job, job)
        if job not in pool._cache:
            _end_job(job)
        return sent

    def applying(original: Function, /, pool: object, func: Any, *args: Any, **kwargs: Any) -> Any:
        return hand_over(pool, func, lambda work: original(pool, work, *args, **kwargs), None)

    def mapping(original: Function, pool: object, job: int, func: Any, items: Any) -> Any:
        # The pool reads the items in a thread of its own.
        items = bind(items) if inspect.isgenerator(items) and _is_handing_over() else items
        return hand_over(pool, func, lambda work: original(pool, job, work, items), job)

    def calling_back(original: Function, result: object, pool: object, callback: Any, error_callback: Any) -> None:
        if _is_handing_over():  # joblib hands over its further tasks in these
            callback, error_callback = callback and as_task(callback), error_callback and as_task(error_callback)
        original(result, pool, callback, error_callback)

    def finishing(original: Function, cache: object, job: int) -> None:
        original(cache, job)
        _end_job(job)

    with lock:
        if _switch.is_on:
            _patches.wrap(module.Pool, "apply_async", through(applying))
            _patches.wrap(
                module.Pool, "_guarded_task_generation", through(mapping)
            )  # every kind of `map` goes through this
            _patches.wrap(module.ApplyResult, "__init__", through(calling_back))
            _patches.wrap(module._PoolCache, "__delitem__", through(finishing))


def _end_job(job: int) -> None:
    if end := _job_endings.pop(job, None):
        end()


@functools.cache
def _patch_gevent(module: Any) -> None:
    """gevent puts queues of its own in the place of the standard ones. These patches stay, and lie idle when off."""

    def putting(original: Function) -> Function:
        def put(jobs: Any, item: object, *args: Any, **kwargs: Any) -> Any:
            if not _switch.is_on or isinstance(jobs, module.LifoQueue):
                return original(jobs, item, *args, **kwargs)
            note_put(jobs, item)
            try:
                return original(jobs, item, *args, **kwargs)
            except BaseException:  # the queue is full
                take_sender(jobs, item)
                raise

        return put

    def getting(original: Function) -> Function:
        def get(jobs: Any, *args: Any, **kwargs: Any) -> Any:
            note_taken(jobs, item := original(jobs, *args, **kwargs))
            return item

        return get

    import ctypes

    # The class is compiled, so `setattr` refuses it, and a subclass would miss the queues that exist already.
    (methods,) = gc.get_referents(vars(module.Queue))
    methods["put"], methods["get"] = putting(module.Queue.put), getting(module.Queue.get)
    methods["put_nowait"] = lambda jobs, item: jobs.put(item, False)
    methods["get_nowait"] = lambda jobs: jobs.get(False)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(module.Queue))
