"""How a block follows work into another thread: a pool's task is bound to it, and a plain thread has it on loan.

`integrations/threads.py` puts these on the standard library.
"""

import concurrent.futures
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

from eventbus._core.binding import Binding, detach, enter, longest_lived
from eventbus._core.local import current_delivery
from eventbus._core.scope import NO_SCOPE, Block, Scope, scope_var
from eventbus._core.span import NO_FRAME, Frame, live_frame, seat_var
from eventbus._support.fork import after_fork

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
# The threads of these modules serve a pool, whose tasks bring their own blocks.
_POOL_MODULES = ("concurrent.futures.", "multiprocessing.", "anyio.", "trio.")


def has_work_to_hand_over() -> bool:
    """Whether a block is open here. What a listener hands over is not the block's work, or it would hear itself."""
    scope = scope_var.get()
    return not scope.is_silent and bool(scope.lease or scope.live_blocks()) and current_delivery().event is None


class Task(functools.partial[Any]):
    """A pool's task, which runs in its worker's own context as it would without us."""


def as_task(function: Callable[..., Any]) -> Task:
    return Task(Binding.here().call, function)


class ThreadPoolExecutor(concurrent.futures.ThreadPoolExecutor):
    """A thread pool whose tasks report to the listeners and the span that were current at `submit`."""

    def submit(
        self, fn: Callable[_Params, _Result], /, *args: _Params.args, **kwargs: _Params.kwargs
    ) -> concurrent.futures.Future[_Result]:
        # Detached, because a worker that starts now may inherit this context and serve others later.
        return detach(super().submit)(as_task(fn), *args, **kwargs)


class Loan(Block):
    """A block as a plain thread has it: the block itself while that is open, and then nothing, not even its guards."""

    _lent: Block

    def __init__(self, lent: Block) -> None:
        object.__setattr__(self, "_lent", lent)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lent, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._lent, name, value)

    @property
    def origin(self) -> Block:
        return self._lent.origin

    def _successor(self) -> None:
        return None


# By each open block that a thread or a queue's item has on loan.
_loans: dict[Block, Loan] = {}
after_fork(_loans.clear)


def _loan_of(block: Block) -> Block:
    if block.is_process_wide or isinstance(block, Loan):
        return block
    if (loan := _loans.get(block)) is None:
        loan = _loans.setdefault(block, Loan(block))
        block.before_close[loan] = _forget_loan
        if not block.is_open:  # another thread has just closed it
            _forget_loan(block)
    return loan


def _forget_loan(block: Block) -> None:
    _loans.pop(block, None)


class Surroundings(NamedTuple):
    """The blocks and the spans that some code runs under."""

    scope: Scope
    frame: Frame
    seat: object

    @classmethod
    def on_loan(cls) -> "Surroundings":
        blocks = longest_lived(block for block in scope_var.get().live_blocks() if block.is_open)
        return cls(Scope(tuple(map(_loan_of, blocks))), live_frame(), seat_var.get())


NOWHERE = Surroundings(NO_SCOPE, NO_FRAME, None)


def _is_plain(thread: threading.Thread) -> bool:
    """Neither the main thread, nor a pool's worker, nor one of our own."""
    modules = (type(thread).__module__, getattr(getattr(thread, "_target", None), "__module__", None) or "")
    is_in_a_pool = any(module.startswith(_POOL_MODULES) for module in modules)
    return not (is_in_a_pool or thread.name.startswith("eventbus ") or thread is threading.main_thread())


def lend_to(thread: threading.Thread) -> None:
    """Call this before the thread starts. Free-threaded Python would give even a pool's worker its starter's blocks."""
    place, run = Surroundings.on_loan() if _is_plain(thread) and has_work_to_hand_over() else NOWHERE, thread.run

    def run_on_loan() -> None:
        vars(thread).pop("run", None)  # the reference cycle would keep the finished thread alive
        enter(*place)
        run()

    # Since Python 3.14, a thread may have been given a context to run in.
    if thread.ident is None and not hasattr(vars(thread).get("_context"), "run"):
        thread.run = run_on_loan  # type: ignore[method-assign]


class _Senders(dict[int, deque[Surroundings | None]]):
    """Where each item in one queue was put from, by the item's id. One object may be in a queue several times."""

    def __init__(self, queue: Any) -> None:
        key = id(queue)
        self._reference = weakref.ref(queue, lambda _: _senders.pop(key, None))
        for item in queue.queue:
            self.add(item, None)

    def add(self, item: object, sender: Surroundings | None) -> None:
        self.setdefault(id(item), deque()).append(sender)


# By the id of each queue that has items whose senders are known.
_senders: dict[int, _Senders] = {}
# The ids of the queue and of the item that this thread took last, and that item's sender.
_last_taken: ContextVar[tuple[int, int, Surroundings | None]] = ContextVar("eventbus.last_taken", default=(0, 0, None))


def note_put(queue: Any, item: object) -> None:
    """Call this just before an item goes into a queue."""
    if not (_loans or _senders) and scope_var.get().is_silent:
        return
    queue_id, item_id, sender = _last_taken.get()
    # An item that is put back keeps its sender: it is a job to try again, or something shared, such as a client.
    if (queue_id, item_id) != (id(queue), id(item)):
        place = Surroundings.on_loan() if has_work_to_hand_over() else NOWHERE
        sender = place if _loans else None
    if not (queue.queue or getattr(queue, "putters", None)):  # gevent's hold items that wait for room
        _senders.pop(id(queue), None)  # the program may have emptied the queue by hand
    if sender and id(queue) not in _senders:
        _senders[id(queue)] = _Senders(queue)
    if (senders := _senders.get(id(queue))) is not None:
        senders.add(item, sender)


def take_sender(queue: object, item: object) -> Surroundings | None:
    if not ((senders := _senders.get(id(queue))) and (places := senders.get(id(item)))):
        return None
    if len(places) == 1:
        del senders[id(item)]
    if not senders:
        del _senders[id(queue)]
    return places.popleft()


def note_taken(queue: Any, item: object) -> None:
    """Call this once an item has left a queue. One that was put while no block was lent leaves the thread as it is."""
    if scope_var.get().is_silent and not _senders:
        return
    sender = take_sender(queue, item)
    _last_taken.set((id(queue), id(item), sender))
    if sender is None or not _is_plain(threading.current_thread()):
        return
    blocks = scope_var.get().live_blocks()
    if all(isinstance(block, Loan) or block.is_process_wide for block in blocks):
        enter(*sender)
    else:  # a thread in a block of its own is at work for that one, and keeps only the loans that the sender shares
        kept = (block for block in blocks if not isinstance(block, Loan) or block in sender.scope.blocks)
        scope_var.set(Scope(tuple(kept)))
