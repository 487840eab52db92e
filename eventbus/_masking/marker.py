"""What stands in for content that a policy withheld."""

from collections.abc import Iterator
from typing import Final

MASK: Final = "** MASKED **"


class Withheld(str):
    """A masked field of a rebuilt event. Equal to `MASK`, and empty to a loop that expected a list."""

    __slots__ = ()

    def __iter__(self) -> Iterator[str]:
        return iter(())


WITHHELD: Final = Withheld(MASK)
