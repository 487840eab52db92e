"""What stands in for content that a policy withheld."""

from collections.abc import Iterator
from typing import Final

MASK: Final = "** MASKED **"
#: A key in the `__dict__` of an event that a worker has sent through a policy, which may have changed its content.
MAY_BE_MASKED: Final = "_may_be_masked"


class Withheld(str):
    """A masked field of a rebuilt event. Equal to `MASK`, and empty to a loop that expected a list."""

    __slots__ = ()

    def __iter__(self) -> Iterator[str]:
        return iter(())


WITHHELD: Final = Withheld(MASK)
