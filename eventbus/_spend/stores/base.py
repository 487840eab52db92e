"""What a store is asked to do. Amounts are nanodollars, tokens and calls, and times are seconds since the epoch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from eventbus._spend.estimates import NOTHING, Tally

FORMAT_VERSION = 1
#: How long one exchange with a store may take.
TIMEOUT_SECONDS = 1.0


class StoreFormatError(ValueError):
    """It is no quota store, or one of a newer format."""


def check_version(version: int, store: str) -> None:
    if version > FORMAT_VERSION:
        raise StoreFormatError(
            f"{store} has quota format {version}, which is newer than format {FORMAT_VERSION}; upgrade eventbus"
        )


class Account(NamedTuple):
    """One key's period."""

    key: bytes
    period: str
    #: When it may be removed, or 0 for never.
    kept_until: int


class Change(NamedTuple):
    """Drop a hold, if there is one by that name, and add to what is spent and estimated."""

    account: Account
    hold: str
    spent: Tally = NOTHING
    estimated: Tally = NOTHING


class Ask(NamedTuple):
    """Put a hold in the place of any by that name, if it fits. With no name, only check. With no limits, only read."""

    account: Account
    now: int
    limits: Mapping[str, int] | None = None
    hold: str = ""
    needed: Tally = NOTHING
    expires: int = 0


class Standing(NamedTuple):
    spent: Tally
    estimated: Tally
    reserved: Tally

    @classmethod
    def of(cls, spent: Tally, estimated: Tally, holds: Iterable[Sequence[int]], now: int) -> "Standing":
        """An expired hold counts as settled at its estimate. It stays, in case its end comes after all."""
        reserved = NOTHING
        for *amounts, expires in holds:
            if expires <= now:
                spent, estimated = spent.plus(Tally(llm_calls=amounts[2])), estimated.plus(Tally(*amounts))
            else:
                reserved = reserved.plus(Tally(*amounts))
        return cls(spent, estimated, reserved)


class Store(Protocol):
    name: str

    def check(self) -> None:
        """Raise `StoreFormatError` if this is no store of ours. Quick once it is open."""

    def exchange(self, changes: list[Change], first_number: int, ask: Ask | None) -> Standing | None:
        """Make the changes and answer, as one step. Returns the standing unless the ask was granted.

        Changes are numbered, so that a store can skip those which it has made already.
        """

    def close(self) -> None: ...
