import os
import sys

import eventbus as bus
from eventbus.listeners import RunStats
from tests.support import Heard


class Home(Heard):
    """Every event, and the totals."""

    def __init__(self):
        super().__init__()
        self.stats = RunStats(prices=False)

    def __call__(self, event):
        self.stats(event)
        super().__call__(event)

    @property
    def totals(self):
        return self.stats.llm_calls.total, self.stats.usage.input_tokens, self.stats.usage.output_tokens

    def spans(self, cls):
        return [event.span.span_id for event in self.of(cls) if event.owns_span]

    @property
    def is_balanced(self):
        """Each start has one end."""
        return sorted(self.spans(bus.StartSpanEvent)) == sorted(self.spans(bus.EndSpanEvent))

    @property
    def is_one_tree(self):
        """Each span but the first began after its parent."""
        first, *others = [event.span for event in self.of(bus.StartSpanEvent)]
        known = {first.span_id}
        for span in others:
            if span.parent_span_id not in known or span.trace_id != first.trace_id:
                return False
            known.add(span.span_id)
        return True

    @property
    def titles(self):
        return [event.title for event in self.of(bus.ProgressEvent)]


def resources():
    return len(sys._current_frames()), len(os.listdir("/dev/fd"))


def requests_hear_only_their_own(run_job, requests=200):
    def request(number):
        with bus.register_event_listeners([home := Home()]):
            run_job(f"r{number}", 20)
        return home.titles == [f"r{number} {each}" for each in range(20)] and len(home.events) == 22

    with bus.ThreadPoolExecutor(requests) as threads:
        return list(threads.map(request, range(requests))) == [True] * requests
