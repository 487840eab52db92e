"""What this process has yet to write to one store, and what it knows of the accounts there. It does no I/O.

The two together give the least that a key has spent, by which a call is judged when the store does not answer.
The courier's lock guards everything here but `queued`.
"""

from collections import deque
from collections.abc import Iterable

from eventbus._spend.estimates import Tally
from eventbus._spend.stores.base import Account, Answer, Ask, Change, Reached
from eventbus._spend.stores.row import Row
from eventbus._support.bounded import Bounded

BATCH = 500


class Books:
    def __init__(self) -> None:
        # By account: the store's last answer, with the changes written since. The holds are only this process's.
        self._known: Bounded[Row] = Bounded()
        # The holds that the store may have. Only these need a change of their own to drop them.
        self._placed: set[tuple[Account, str]] = set()
        self.forget_changes()

    def forget_changes(self) -> None:
        #: Any thread or finalizer may add a change to this, with no lock.
        self.queued: deque[Change] = deque()
        # By account and hold. Changes with no hold are summed, so that an outage takes no memory for each call.
        self._unsent: dict[Account, dict[str, Change]] = {}
        # These have numbers, and an exchange whose answer was lost may have made them already.
        self._sent: list[Change] = []
        self._next_number = 0
        # By account and threshold: the warnings that the store has left to this process to give.
        self._news: Bounded[Reached] = Bounded()

    def forget_holds(self) -> None:
        """A forked child will not hear the ends of its parent's calls."""
        for row in self._known.values():
            row.holds.clear()

    def forget_accounts(self) -> None:
        self._known.clear()

    @property
    def has_changes(self) -> bool:
        return bool(self.queued or self._unsent or self._sent)

    def count_changes(self) -> int:
        self.collect()
        return len(self._sent) + sum(map(len, self._unsent.values()))

    def collect(self) -> None:
        while self.queued:
            change = self.queued.popleft()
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
        self.collect()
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

    def note_asked(self, asks: Iterable[Ask]) -> set[tuple[Account, str]]:
        """Note that the store may grant these. Returns the holds that it cannot have had before."""
        new = {(ask.account, ask.hold) for ask in asks if ask.hold} - self._placed
        self._placed |= new
        return new

    def note_answer(self, ask: Ask, answer: Answer, new_holds: set[tuple[Account, str]]) -> None:
        row, standing = self._row(ask.account), answer.standing
        self._known.move_to_end(ask.account)
        # The standing counts an expired hold as settled, so it must not count here too.
        row.holds = {name: hold for name, hold in row.holds.items() if hold[3] > ask.now}
        # A call that another process has in flight has been made, whatever its tokens and cost come to.
        ours = sum(hold[2] for name, hold in row.holds.items() if name != ask.hold)
        row.spent = standing.spent.plus(Tally(llm_calls=max(standing.reserved.llm_calls - ours, 0)))
        row.estimated, row.unknown = standing.estimated, standing.unknown
        if answer.is_granted and ask.hold:
            row.holds[ask.hold] = *ask.needed, ask.expires
            self._placed.add((ask.account, ask.hold))
        elif (ask.account, ask.hold) in new_holds and ask.hold not in row.holds:
            self._placed.discard((ask.account, ask.hold))
        for threshold in answer.reached:
            row.warned.add(threshold.name)
            if threshold.is_news:
                self._news.add((ask.account, threshold.name), threshold)

    def take_news(self, ask: Ask) -> list[Reached]:
        taken = (self._news.pop((ask.account, threshold.name), None) for threshold in ask.thresholds)
        return [threshold for threshold in taken if threshold]

    def judge(self, ask: Ask) -> Answer:
        """What the store would answer if no other process had spent anything since it last did. Changes nothing."""
        self.collect()
        row = self._row(ask.account).copy()
        for change in (*self._sent, *self._unsent.get(ask.account, {}).values()):
            if change.account == ask.account:
                row.apply(change)
        return row.answer(ask)

    def admit(self, ask: Ask) -> Answer:
        """Judge a call without the store, and queue its hold if it fits."""
        answer = self.judge(ask)
        if answer.is_granted and ask.hold:
            self.queued.append(Change(ask.account, ask.hold, held=(*ask.needed, ask.expires)))
        return answer

    def _row(self, account: Account) -> Row:
        if (row := self._known.get(account)) is None:
            self._known.add(account, row := Row())
        return row
