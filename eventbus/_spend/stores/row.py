"""One account in memory, and the rules by which it changes and answers."""

import attrs

from eventbus._spend.estimates import NOTHING, Tally
from eventbus._spend.stores.base import Answer, Ask, Change, Hold, Reached, Standing


@attrs.define
class Row:
    spent: Tally = NOTHING
    estimated: Tally = NOTHING
    unknown: Tally = NOTHING
    holds: dict[str, Hold] = attrs.Factory(dict)
    #: The names of the thresholds that have been reached.
    warned: set[str] = attrs.Factory(set)
    is_changed: bool = False

    def copy(self) -> "Row":
        return Row(self.spent, self.estimated, self.unknown, dict(self.holds), set(self.warned))

    def apply(self, change: Change) -> None:
        self.holds.pop(change.hold, None)
        if change.held:
            self.holds[change.hold] = change.held
        self.spent = self.spent.plus(change.spent)
        if change.estimated != NOTHING or change.unknown != NOTHING:
            self.estimated = self.estimated.plus(change.estimated).beyond(NOTHING)
            self.unknown = self.unknown.plus(change.unknown).beyond(NOTHING)
        self.is_changed = True

    def answer(self, ask: Ask) -> Answer:
        others = (hold for name, hold in self.holds.items() if name != ask.hold)
        standing = Standing.of(self.spent, self.estimated, self.unknown, others, ask.now)
        is_granted = _fits(ask, standing)
        if is_granted and ask.hold:
            self.holds[ask.hold], self.is_changed = (*ask.needed, ask.expires), True
        if not ask.thresholds:
            return Answer(is_granted, standing)
        # A call counts from its admission, but its tokens and cost only from its end.
        calls = standing.reserved.llm_calls + (ask.needed.llm_calls if is_granted and ask.hold else 0)
        used = standing.settled.plus(Tally(llm_calls=calls))
        reached = [
            Reached(name, getattr(used, limit), name not in self.warned)
            for name, limit, amount in ask.thresholds
            if getattr(used, limit) >= amount
        ]
        for threshold in reached:
            self.warned.add(threshold.name)
            self.is_changed |= threshold.is_news
        return Answer(is_granted, standing, reached)


def _fits(ask: Ask, standing: Standing) -> bool:
    if ask.limits is None:
        return False
    taken = standing.settled.plus(standing.reserved)
    return all(
        getattr(taken, name) + max(getattr(ask.needed, name), 1) <= limit
        and not (ask.refuses_unknown and getattr(standing.unknown, name))
        for name, limit in ask.limits.items()
    )
