"""For a span that plain code starts on behalf of a coroutine, as a library's callback does."""

from contextvars import ContextVar
from typing import Self, TypeVar

from eventbus._spans.block import SpanBlock

_Block = TypeVar("_Block", bound=SpanBlock)
_current: ContextVar["AwaitedStarts | None"] = ContextVar("eventbus.awaited_starts", default=None)


class AwaitedStarts:
    """Guards do not block at the `deferrable` spans that start in this `with` block. `wait()` awaits their answers.

    The spans' work must not begin until `wait()` has returned.
    """

    _is_open = False

    def __init__(self) -> None:
        self._blocks: list[SpanBlock] = []

    def __enter__(self) -> Self:
        self._outer, self._is_open = _current.get(), True
        _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False  # tasks that were started inside keep this object, and must not use it
        _current.set(self._outer)

    @property
    def _is_pending(self) -> bool:
        """Whether a guard has anything for `wait()` to await."""
        return any(block._waits for block in self._blocks)

    async def wait(self) -> None:
        """Raises what a guard raises, and ends that span as refused."""
        while self._blocks:
            await self._blocks.pop(0)._await_guards()


def deferrable(block: _Block) -> _Block:
    """Mark a block that is about to start. Outside an `AwaitedStarts`, this does nothing."""
    if (starts := _current.get()) and starts._is_open:
        block._waits = []
        starts._blocks.append(block)
    return block
