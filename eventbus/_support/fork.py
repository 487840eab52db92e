"""What a forked child must do, since the parent's other threads do not exist there."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from eventbus._support.weak import WeakBag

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
