"""What a store is asked to do. Amounts are nanodollars, tokens and calls, and times are seconds since the epoch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from eventbus._spend.estimates import NOTHING, Tally

FORMAT_VERSION = 1
#: How long a caller waits for a store, its time in the queue included.
TIMEOUT_SECONDS = 1.0
#: What is reserved for a call in flight: its cost, tokens and calls, and when the reservation expires.
Hold: TypeAlias = Sequence[int]


class StoreFormatError(ValueError):
    """The file or database is no quota store, or one of a newer format."""


class StoreError(ConnectionError):
    """The store did not answer."""


class StoreBusyError(Exception):
    """Another process has the store's lock."""

    #: Whether nobody has written for a whole timeout, so that this is an outage and not mere contention.
    is_stuck = False


def check_version(version: int, store: str) -> None:
    if version > FORMAT_VERSION:
        raise StoreFormatError(
            f"{store} has quota format {version}, which is newer than format {FORMAT_VERSION}; upgrade eventbus"
        )


class Account(NamedTuple):
    """One key's period."""

    key: bytes
    period: str
    #: When the account may be removed, or 0 for never.
    kept_until: int


class Change(NamedTuple):
    """Drop the hold of that name, if there is one, and add to the account's totals."""

    account: Account
    hold: str
    spent: Tally = NOTHING
    estimated: Tally = NOTHING
    #: The numbers of calls whose cost, and whose tokens, are neither known nor estimated.
    unknown: Tally = NOTHING
    #: A hold to put in the dropped one's place, for a call that was admitted without the store.
    held: Hold | None = None

    def then(self, later: "Change") -> "Change":
        """One change with the effect of both."""
        totals = self.spent.plus(later.spent), self.estimated.plus(later.estimated), self.unknown.plus(later.unknown)
        return Change(self.account, later.hold, *totals, later.held)


class Threshold(NamedTuple):
    """The amount of one limit at which a warning is due. A store remembers it by its `name`."""

    name: str
    limit: str
    amount: int


class Ask(NamedTuple):
    """Put a hold in the place of any by that name, if it fits. With no name, only check. With no limits, only read."""

    account: Account
    now: int
    limits: Mapping[str, int] | None = None
    hold: str = ""
    needed: Tally = NOTHING
    expires: int = 0
    #: Whether nothing fits a limit while the account has calls whose spend against that limit is unknown.
    refuses_unknown: bool = False
    thresholds: Sequence[Threshold] = ()


class Standing(NamedTuple):
    """An account's totals, without the hold that was asked for."""

    spent: Tally
    estimated: Tally
    reserved: Tally
    unknown: Tally

    @classmethod
    def of(cls, spent: Tally, estimated: Tally, unknown: Tally, holds: Iterable[Hold], now: int) -> "Standing":
        """An expired hold counts as settled at its estimate. It stays, in case its end comes after all."""
        reserved = NOTHING
        for *amounts, expires in holds:
            if expires <= now:
                spent, estimated = spent.plus(Tally(llm_calls=amounts[2])), estimated.plus(Tally(*amounts))
            else:
                reserved = reserved.plus(Tally(*amounts))
        return cls(spent, estimated, reserved, unknown)

    @property
    def settled(self) -> Tally:
        """Every call that was made is in `spent`, so only its tokens and cost can be estimates."""
        return self.spent.plus(Tally(self.estimated.cost, self.estimated.tokens))


class Reached(NamedTuple):
    """A threshold that an account has reached."""

    name: str
    amount: int
    #: Whether no earlier ask, from any process, was told so.
    is_news: bool


class Answer(NamedTuple):
    is_granted: bool
    standing: Standing
    reached: Sequence[Reached] = ()


class Verdict(NamedTuple):
    answer: Answer
    #: Why the store gave no answer, if this one comes from what the process knows by itself.
    error: StoreError | None
    #: Whether the store has ever answered this process about the key.
    is_known: bool = True


class Store(Protocol):
    name: str
    #: Whether it answers without a network, so that a caller's own thread may use it and still keep its deadline.
    is_local: bool
    #: Set when the store finds that its data was removed. Whoever reports the loss clears it.
    was_emptied: bool

    def check(self) -> None:
        """Raise `StoreFormatError` if this is no store of ours, as far as can be told without waiting."""

    def lock(self) -> None:
        """Make ready for an exchange that writes, or raise `StoreBusyError` at once. Reading needs no lock."""

    def exchange(self, changes: list[Change], first_number: int, asks: list[Ask]) -> list[Answer]:
        """Make the changes and then answer each ask in turn, all as one step, and unlock.

        Changes are numbered, so that a store can skip those which it has made already.
        """

    def close(self) -> None: ...
