"""The open spans of a library that tells of starts and ends in separate calls."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from eventbus import SpanBlock, report_dropped
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock

_Block = TypeVar("_Block", bound=SpanBlock)


class OpenRuns(Generic[_Block]):
    """Started blocks, by the library's own ids. Past 10,000 the oldest is ended, as its end may never come."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._blocks: Bounded[_Block] = Bounded()

    def add(self, key: Hashable, block: _Block) -> _Block:
        with self._lock:
            forgotten = self._blocks.add(key, block)
        if forgotten:
            forgotten.end(GeneratorExit())
            report_dropped(self, 1, "an adapter had too many open spans, so it ended the oldest as cancelled")
        return block

    def get(self, key: Hashable) -> _Block | None:
        return self._blocks.get(key)

    def pop(self, key: Hashable) -> _Block | None:
        """Take a block out, to end it."""
        with self._lock:
            return self._blocks.pop(key, None)
