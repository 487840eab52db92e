"""What a block heard of one run, and its totals."""

import contextlib
from collections import Counter

import eventbus as bus
from eventbus.listeners import CostListener, Price, RunStats
from tests.support import Heard


class Run(Heard):
    def __init__(self):
        super().__init__()
        self.stats = RunStats(prices=False)

    @contextlib.contextmanager
    def listening(self, *guards):
        with bus.register_event_listeners([self, self.stats, *guards]):
            yield self
        self.assert_the_bills_add_up()

    @property
    def totals(self):
        usage = self.stats.usage
        return self.stats.llm_calls.total, usage.input_tokens or 0, usage.output_tokens or 0

    def assert_the_bills_add_up(self):
        """Prices every model that was heard, and replays the run to a `CostListener` and a `RunStats`."""
        prices = {call.model.model_id: Price(1, 3) for call in map(bus.paid_call, self.events) if call}
        bills, stats = [], RunStats(prices=prices)
        for listener in (CostListener(bills.append, prices=prices), stats):
            list(map(listener, self.events))
        assert sum(bill.cost or 0 for bill in bills) == (stats.cost or 0)
        assert sum(bill.usage.output_tokens or 0 for bill in bills if bill.usage) == (stats.usage.output_tokens or 0)
        assert len({bill.id for bill in bills}) == len(bills)

    def span_ids(self, cls):
        return Counter(event.span.span_id for event in self.of(cls) if event.owns_span)

    def assert_each_span_ended_once(self):
        assert self.span_ids(bus.StartSpanEvent) == self.span_ids(bus.EndSpanEvent)
        assert set(self.span_ids(bus.EndSpanEvent).values()) == {1}

    def outcomes(self, cls):
        return [event.outcome for event in self.of(cls)]

    def lookups(self, cls):
        return [event for event in self.of(cls) if event.tool.name == "lookup"]

    def around(self, event):
        """The start events of the spans around this event's own, innermost first."""
        starts = {start.span.span_id: start for start in self.of(bus.StartSpanEvent) if start.owns_span}
        while event.span.parent_span_id:
            event = starts[event.span.parent_span_id]
            yield event

    def agents_around(self, event):
        agents = [each for each in self.around(event) if isinstance(each, bus.AgentExecutionStartedEvent)]
        return [each.conversational_component.name for each in reversed(agents)]
