"""The garbage collector can run a finalizer at any allocation, in the middle of anyone's request."""

import gc
import sysconfig

import pytest

import eventbus as bus
from eventbus import register_event_listeners
from tests.support import Heard, say


def drop_in_a_cycle(generator):
    next(generator)
    cycle = [generator]
    cycle.append(cycle)


def stream():
    try:
        yield
    finally:
        say("cleaning up")


@pytest.mark.xfail(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="this collector keeps no order")
@pytest.mark.parametrize("wrap", [bus.bind, bus.traced])
def test_a_generator_dropped_in_a_cycle_cleans_up_in_its_own_block(wrap):
    own, other = Heard(), Heard()
    with register_event_listeners([own]):
        generator = wrap(stream)()
        gc.collect(0)
        drop_in_a_cycle(generator)
        del generator

        def other_request():
            with register_event_listeners([other]):
                gc.collect()

        bus.detach(other_request)()
    assert (own.texts, other.events) == (["cleaning up"], [])


def test_no_end_is_lost_when_collections_interrupt_delivery():
    heard, thresholds = Heard(), gc.get_threshold()

    def spanned():
        with bus.span("x"):
            yield

    with register_event_listeners([heard]):
        try:
            for threshold in range(1, 100):
                gc.set_threshold(threshold)
                for _ in range(10):
                    drop_in_a_cycle(spanned())
                    say("")
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
    assert len(heard.of(bus.EndSpanEvent)) == 990
