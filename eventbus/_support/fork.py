"""What a program may do to its process behind our back: fork it without our threads, or close its descriptors."""

import _thread
import contextlib
import importlib._bootstrap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

_Member = TypeVar("_Member")


class WeakBag(Generic[_Member]):
    def __init__(self) -> None:
        self._references: set[weakref.ref[_Member]] = set()

    def add(self, member: _Member) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def members(self) -> list[_Member]:
        return [member for reference in self._references.copy() if (member := reference()) is not None]


_Action = TypeVar("_Action", bound=Callable[[], object])
_locks: WeakBag[Any] = WeakBag()


def after_fork(action: _Action) -> _Action:
    """Call `action` in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
    return action


def new_lock() -> "threading.RLock":
    """A lock that is free in a forked child. Reentrant, as a finalizer can end a span while its thread holds it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


@after_fork
def _free_locks() -> None:
    for lock in _locks.members():
        if lock.acquire(blocking=False):  # free, or held by the thread that forked, which will release it
            lock.release()
        else:
            lock._at_fork_reinit()


_importers: list[int] = []


@contextlib.contextmanager
def lazy_import() -> Iterator[None]:
    """Around an import that happens while the program runs, which another thread may fork in the middle of."""
    _importers.append(importer := threading.get_ident())
    try:
        yield
    finally:
        _importers.remove(importer)


@after_fork
def _forget_half_imports() -> None:
    """The child would wait for ever for those imports to end, so it must do them afresh."""
    gone = set(_importers) - {threading.get_ident()}
    _importers[:] = [importer for importer in _importers if importer not in gone]
    locks = getattr(importlib._bootstrap, "_module_locks", {})
    for name in [name for name, lock in locks.items() if getattr(lock(), "owner", None) in gone]:
        del locks[name]
        for loaded in [loaded for loaded in sys.modules if f"{loaded}.".startswith(f"{name}.")]:
            del sys.modules[loaded]


def start_thread(work: Callable[..., object], *args: object, start: Callable[..., object] | None = None) -> None:
    """Start a thread that the program cannot notice: `threading` does not list it, and it takes no signal."""

    def run() -> None:
        try:
            work(*args)
        finally:
            vars(threading)["_active"].pop(_thread.get_ident(), None)  # a listener that logs has had it listed

    with lazy_import():
        import signal

    set_mask: Any = getattr(signal, "pthread_sigmask", None)
    # A thread inherits its starter's mask. The signals of a crash must still arrive.
    mask = set_mask and set_mask(signal.SIG_BLOCK, set(range(1, 32)) - {signal.SIGSEGV, signal.SIGFPE, signal.SIGILL})
    try:
        (start or _thread.start_new_thread)(run, ())
    finally:
        if set_mask:
            set_mask(signal.SIG_SETMASK, mask)


def identity_of(file: str | int) -> tuple[int, ...] | None:
    """The inode and the device of a path or a descriptor, if it exists. A daemon closes ours and reuses the numbers."""
    try:
        return os.stat(file)[1:3]
    except OSError:
        return None
