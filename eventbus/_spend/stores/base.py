"""What a store is asked, the rules by which it answers, and what a process knows without asking. None of it does I/O.

Amounts are nanodollars, tokens and calls, and times are seconds since the epoch.
"""

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from eventbus import Event
from eventbus._core.local import current_delivery
from eventbus._spend.estimates import NOTHING, Tally, shortfall
from eventbus._support.bounded import Bounded

FORMAT_VERSION = 1
#: How long a caller waits for a store, its time in the queue included.
TIMEOUT_SECONDS = 1.0
#: The most changes, and the most asks, that go to a store at once.
BATCH = 500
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
    """An account's totals, without the hold that was asked for. An expired hold counts as settled at its estimate."""

    spent: Tally
    estimated: Tally
    reserved: Tally
    unknown: Tally

    @property
    def settled(self) -> Tally:
        """Every call that was made is in `spent`, so only its tokens and cost can be estimates."""
        spent, estimated = self.spent, self.estimated
        return Tally(spent.cost + estimated.cost, spent.tokens + estimated.tokens, spent.llm_calls)


class Reached(NamedTuple):
    """A threshold that an account has reached."""

    name: str
    amount: int
    #: Whether no earlier ask, from any process, was told so.
    is_news: bool


class Decision(NamedTuple):
    is_granted: bool
    standing: Standing
    reached: Sequence[Reached] = ()
    #: Why the store gave no answer, if this one comes from what the process knows by itself.
    error: StoreError | None = None
    #: Whether the store has ever answered this process about the key.
    is_known: bool = True


class Store:
    name: str
    #: Whether it answers without a network, so that a caller's own thread may use it and still keep its deadline.
    is_local = False
    #: Set when the store finds that its data was removed. Whoever reports the loss clears it.
    was_emptied = False

    def lock(self) -> None:
        """Make ready for an exchange that writes, or raise `StoreBusyError` at once. Reading needs no lock."""

    def exchange(self, changes: list[Change], first_number: int, asks: list[Ask]) -> list[Decision]:
        """Make the changes and then answer each ask in turn, all as one step, and unlock.

        Changes are numbered, so that a store can skip those which it has made already.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Let go of what must not cross a fork. The next use opens it again."""

    def _check_version(self, version: int) -> None:
        if version > FORMAT_VERSION:
            newer = f"quota format {version}, which is newer than format {FORMAT_VERSION}"
            raise StoreFormatError(f"{self.name} has {newer}; upgrade eventbus")


@attrs.define
class Row:
    """One account in memory. The Redis script has the same rules, and tests hold both to one table of cases."""

    spent: Tally = NOTHING
    estimated: Tally = NOTHING
    unknown: Tally = NOTHING
    #: An expired hold stays, in case its call's end comes after all.
    holds: dict[str, Hold] = attrs.Factory(dict)
    #: The names of the thresholds that have been reached.
    warned: frozenset[str] = frozenset()
    is_changed: bool = False

    def apply(self, change: Change) -> None:
        self.holds.pop(change.hold, None)
        if change.held:
            self.holds[change.hold] = change.held
        self.spent = _sum(self.spent, change.spent)
        if change.estimated != NOTHING or change.unknown != NOTHING:
            self.estimated, self.unknown = _sum(self.estimated, change.estimated), _sum(self.unknown, change.unknown)
        self.is_changed = True

    def decide(self, ask: Ask) -> Decision:
        spent, estimated, reserved = self.spent, self.estimated, NOTHING
        for name, (cost, tokens, calls, expires) in self.holds.items():
            if name != ask.hold and expires > ask.now:
                reserved = reserved.plus(Tally(cost, tokens, calls))
            elif name != ask.hold:
                spent, estimated = spent.plus(Tally(llm_calls=calls)), estimated.plus(Tally(cost, tokens, calls))
        standing = Standing(spent, estimated, reserved, self.unknown)
        is_granted = (
            ask.limits is not None
            and shortfall(ask.limits, standing.settled, reserved, ask.needed) is None
            and not (ask.refuses_unknown and any(getattr(self.unknown, name) for name in ask.limits))
        )
        if is_granted and ask.hold:
            self.holds[ask.hold], self.is_changed = (*ask.needed, ask.expires), True
            reserved = reserved.plus(ask.needed) if ask.thresholds else reserved
        if not ask.thresholds:
            return Decision(is_granted, standing)
        # A call counts from its admission, but its tokens and cost only from its end.
        used = standing.settled.plus(Tally(llm_calls=reserved.llm_calls))
        reached = [
            Reached(name, getattr(used, limit), name not in self.warned)
            for name, limit, amount in ask.thresholds
            if getattr(used, limit) >= amount
        ]
        if news := {threshold.name for threshold in reached if threshold.is_news}:
            self.warned, self.is_changed = self.warned | news, True
        return Decision(is_granted, standing, reached)


def _sum(total: Tally, added: Tally) -> Tally:
    """Never below zero, though an estimate may be taken back from a store that has been emptied since."""
    total = total.plus(added)
    return total if min(total) >= 0 else total.beyond(NOTHING)


class Books:
    """What this process has yet to write to one store, and what it knows of the accounts there.

    Together they give the least that a key has spent, by which a call is judged when the store does not answer.
    The ledger's lock guards everything but `queue`, which any thread or finalizer may call.
    """

    def __init__(self, store_name: str) -> None:
        self._store_name = store_name
        # By account and hold: the start that was last heard, and the most that any quota wants held for it.
        self._wanted: Bounded[tuple[weakref.ref[Event], Tally]] = Bounded()
        #: By account: the store's last answer, with the changes written since. The holds are only this process's.
        self.known: Bounded[Row] = Bounded()
        # The holds that the store may have. Only these need a change of their own to drop them.
        self._placed: set[tuple[Account, str]] = set()
        #: The keys about which the store has answered, in any period.
        self.answered: Bounded[None] = Bounded()
        self.forget_changes()

    def forget_changes(self) -> None:
        self._queued: deque[Change] = deque()
        # By account and hold. Changes with no hold are summed, so that an outage takes no memory for each call.
        self._unsent: dict[Account, dict[str, Change]] = {}
        # These have numbers, and an exchange whose answer was lost may have made them already.
        self._sent: list[Change] = []
        self._next_number = 0
        # By account and threshold: the warnings that the store has left to this process to give.
        self._news: Bounded[Reached] = Bounded()
        #: The accounts whose calls were judged without the store, each with the read that will bring it up to date.
        self.stale: dict[Account, Ask] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._queued or self._unsent or self._sent)

    def count_changes(self) -> int:
        self._collect()
        return len(self._sent) + sum(map(len, self._unsent.values()))

    def shared_hold(self, start: Event, hold: tuple[Account, str], needed: Tally) -> Tally:
        """The quotas of one key share a call's hold, so it is the most that any of them needs for this start."""
        if (earlier := self._wanted.get(hold)) and earlier[0]() is start:
            needed = needed.plus(earlier[1].beyond(needed))
        self._wanted.add(hold, (weakref.ref(start), needed))
        return needed

    def queue(self, change: Change, cause: Event | None) -> Change:
        """Of the changes of one key's quotas that hear the same `cause`, the most counts once, and is returned."""
        whole = new = change
        if cause and (delivery := current_delivery()).event is not None:
            notes = delivery.notes = delivery.notes or {}
            if earlier := notes.get(key := (self._store_name, change.account, id(cause), cause.timestamp)):
                spent, estimated = change.spent.beyond(earlier.spent), change.estimated.beyond(earlier.estimated)
                new = Change(change.account, change.hold, spent, estimated, change.unknown.beyond(earlier.unknown))
                whole = earlier.then(new)
            notes[key] = whole
        self._wanted.pop((change.account, change.hold), None)
        self._queued.append(new)
        return whole

    def _collect(self) -> None:
        while self._queued:
            change = self._queued.popleft()
            changes = self._unsent.setdefault(change.account, {})
            if earlier := changes.pop(change.hold, None):
                change = earlier.then(change)
            if change.hold and not change.held and (change.account, change.hold) not in self._placed:
                change = change._replace(hold="")
                change = changes.pop("").then(change) if "" in changes else change
            if change.hold or any(map(any, (change.spent, change.estimated, change.unknown))):
                changes[change.hold] = change
            elif not changes:
                del self._unsent[change.account]

    def next_batch(self) -> tuple[list[Change], int, bool]:
        """The changes to send, the number of the first, and whether they are all that there are."""
        self._collect()
        if not self._sent:
            while self._unsent and len(self._sent) < BATCH:
                self._sent += self._unsent.pop(next(iter(self._unsent))).values()
            for change in self._sent:
                (self._placed.add if change.held else self._placed.discard)((change.account, change.hold))
        return self._sent, self._next_number, not self._unsent

    def note_written(self) -> None:
        written, self._sent = self._sent, []
        self._next_number += len(written)
        for change in written:
            self._row(change.account).apply(change)

    def note_asked(self, asks: list[Ask]) -> set[tuple[Account, str]]:
        """Note that the store may grant these. Returns the holds that it cannot have had before."""
        new = {(ask.account, ask.hold) for ask in asks if ask.hold} - self._placed
        self._placed |= new
        return new

    def note_answer(self, ask: Ask, answer: Decision, new_holds: set[tuple[Account, str]]) -> None:
        row, standing = self._row(ask.account), answer.standing
        self.known.move_to_end(ask.account)
        self.answered.add(ask.account.key, None)
        self.answered.move_to_end(ask.account.key)
        row.spent, theirs = standing.spent, standing.reserved.llm_calls
        for name, hold in list(row.holds.items()):
            if hold[3] <= ask.now:  # the standing counts it as settled, so it must not count here too
                del row.holds[name]
            elif name != ask.hold:
                theirs -= hold[2]
        if theirs > 0:  # a call that another process has in flight has been made, whatever it comes to
            row.spent = row.spent.plus(Tally(llm_calls=theirs))
        row.estimated, row.unknown = standing.estimated, standing.unknown
        if answer.is_granted and ask.hold:
            row.holds[ask.hold] = *ask.needed, ask.expires
            self._placed.add((ask.account, ask.hold))
        elif (ask.account, ask.hold) in new_holds and ask.hold not in row.holds:
            self._placed.discard((ask.account, ask.hold))
        for threshold in answer.reached:
            row.warned |= {threshold.name}
            if threshold.is_news:
                self._news.add((ask.account, threshold.name), threshold)

    def take_news(self, ask: Ask) -> list[Reached]:
        taken = (self._news.pop((ask.account, threshold.name), None) for threshold in ask.thresholds)
        return [threshold for threshold in taken if threshold]

    def judge(self, ask: Ask) -> Decision:
        """What the store would answer if no other process had spent anything since it last did. Changes nothing."""
        self._collect()
        known = self._row(ask.account)
        row = attrs.evolve(known, holds=known.holds.copy())
        for change in (*self._sent, *self._unsent.get(ask.account, {}).values()):
            if change.account == ask.account:
                row.apply(change)
        return row.decide(ask)

    def decide_by(self, read: Decision | None, ask: Ask) -> Decision | None:
        """What a mere read of the account settles: a refusal, or a reading that lacks none of this process's spend."""
        if read is None or ask.limits is None:
            return None if self.count_changes() else read
        decision = self.judge(ask)
        return None if decision.is_granted else decision

    def admit(self, ask: Ask) -> Decision:
        """Judge a call without the store, and queue its hold if it fits."""
        answer = self.judge(ask)
        if answer.is_granted and ask.hold:
            self._queued.append(Change(ask.account, ask.hold, held=(*ask.needed, ask.expires)))
        return answer

    def _row(self, account: Account) -> Row:
        if (row := self.known.get(account)) is None:
            self.known.add(account, row := Row())
        return row
