"""Entering, leaving, binding and recording in any order, against a model made of plain lists."""

import contextvars

from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, rule

from eventbus import bind, get_event_listeners, register_event_listeners
from tests.support import say


class Scopes(RuleBasedStateMachine):
    places = Bundle("places")  # a context, and the numbers of the blocks that it has seen opened
    blocks = Bundle("blocks")
    bindings = Bundle("bindings")

    def __init__(self):
        super().__init__()
        self.heard = []
        self.is_open = []

    def live(self, numbers):
        return [number for number in numbers if self.is_open[number]]

    def hearers(self, action):
        self.heard.clear()
        action()
        return self.heard

    @initialize(target=places)
    def start(self):
        return contextvars.Context(), []

    @rule(target=places, place=places)
    def spawn_task(self, place):
        return place[0].copy(), list(place[1])

    @rule(target=blocks, place=places)
    def enter(self, place):
        number = len(self.is_open)
        block = register_event_listeners([lambda event: self.heard.append(number)])
        place[0].run(block.__enter__)
        place[1].append(number)
        self.is_open.append(True)
        return block, number

    @rule(block=blocks, place=places)
    def leave_from_anywhere(self, block, place):
        place[0].run(block[0].__exit__, None, None, None)
        self.is_open[block[1]] = False

    @rule(place=places)
    def record(self, place):
        assert self.hearers(lambda: place[0].run(say, "x")) == self.live(place[1])
        assert len(place[0].run(get_event_listeners)) == len(self.live(place[1]))

    @rule(target=bindings, place=places)
    def bind_work(self, place):
        return place[0].run(bind, lambda action: action()), self.live(place[1])

    @rule(binding=bindings, place=places, times=st.integers(1, 2))
    def record_in_bound_work(self, binding, place, times):
        for _ in range(times):
            assert self.hearers(lambda: place[0].run(binding[0], lambda: say("x"))) == binding[1]

    @rule(target=places, binding=bindings, place=places)
    def bound_work_leaves_a_task_behind(self, binding, place):
        return place[0].run(binding[0], contextvars.copy_context), list(binding[1])


TestScopes = Scopes.TestCase
