"""smolagents' runs and streams are plain generators."""

from collections.abc import Generator
from contextvars import copy_context
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_END: Any = object()


def in_own_context(items: Generator[_Item, None, None]) -> Generator[_Item, None, None]:
    """Keeps a generator's open spans from its consumer. Unlike `bind`, it takes the blocks of its first step."""
    context = copy_context()
    try:
        while (item := context.run(next, items, _END)) is not _END:
            yield item
    finally:
        context.run(items.close)
