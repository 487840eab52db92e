import threading

import pytest

import eventbus as bus
from eventbus import Fanout, GenericEventListener, RunStopped, TextEvent, register_event_listeners, signal_for
from tests.support import Heard, say


def raising(error):
    def listener(event):
        raise error

    return listener


def test_a_failing_listener_is_logged_once_counted_and_signalled(caplog):
    heard, broken, counts = Heard(), raising(ValueError("boom")), []
    with bus.listener_failed.connected_to(lambda listener, count, **details: counts.append((listener, count))):
        for number in range(3):
            with register_event_listeners([broken, heard]):
                say(number)
    assert heard.texts == ["0", "1", "2"]
    assert counts == [(broken, 1), (broken, 2), (broken, 3)]
    assert [record.exc_info[0] for record in caplog.records] == [ValueError]


@pytest.mark.parametrize("how", ["raise_errors", "raise_error", RunStopped, KeyboardInterrupt])
def test_some_errors_reach_the_producer_after_the_others_have_heard(how):
    error = ValueError() if isinstance(how, str) else how()
    heard, broken = Heard(), raising(error)
    broken.raise_error = how == "raise_error"
    with register_event_listeners([broken, heard], raise_errors=how == "raise_errors"), pytest.raises(type(error)):
        say("x")
    assert heard.texts == ["x"]


def test_raise_errors_covers_only_its_own_block(failures):
    with register_event_listeners([raising(ValueError())]), register_event_listeners([Heard()], raise_errors=True):
        say("x")
    assert len(failures) == 1


def test_of_several_errors_the_gravest_is_raised_and_none_is_lost(failures):
    listeners = [raising(ValueError()), raising(RunStopped())]
    with register_event_listeners(listeners, raise_errors=True), pytest.raises(RunStopped):
        say("x")
    assert [type(error) for error in failures] == [ValueError]


@pytest.mark.parametrize("wrap", [list, lambda listeners: [Fanout(listeners)]])
def test_everyone_hears_the_cause_before_the_effect_and_before_record_returns(wrap):
    before, after, complete = Heard(), Heard(), []

    def echo(event):
        if event.text == "cause":
            say("effect")
            complete.append(list(after.texts))

    with register_event_listeners(wrap([before, echo, after])):
        say("cause")
    assert before.texts == after.texts == complete[0] == ["cause", "effect"]


def test_a_listeners_own_block_does_not_hear_the_other_listeners_effects():
    private = Heard()

    def opens_block(event):
        if event.text == "cause":
            with register_event_listeners([private]):
                say("mine")

    with register_event_listeners([opens_block, lambda event: event.text == "cause" and say("theirs")]):
        say("cause")
    assert private.texts == ["mine"]


def test_a_cascade_is_cut_as_a_whole_and_reported_once(drops):
    heard = Heard()
    with register_event_listeners([heard, *[lambda event: say(int(event.text) + 1)] * 3]):
        say(0)
        assert max(map(int, heard.texts)) == 16
        assert len(heard.texts) < 100
        assert len(drops) == 1
        say(0)
    assert len(drops) == 2


def test_a_lambda_that_returns_a_coroutine_in_a_plain_block_is_reported(failures):
    async def hear(event):
        pass

    with register_event_listeners([lambda event: hear(event)]):
        say("x")
    assert "async with" in str(failures[0])


def test_a_signal_hears_subclasses_from_any_thread_without_a_block():
    heard = Heard()
    with bus.span("caches the routes"):
        pass
    with signal_for(bus.StartSpanEvent).connected_to(heard):
        assert bus.has_listeners(bus.ToolExecutionStartEvent)
        thread = threading.Thread(target=bus.traced(kind="tool")(lambda: None))
        thread.start()
        thread.join()
    assert not bus.has_listeners(bus.ToolExecutionStartEvent)
    bus.record_event(bus.StartSpanEvent())
    assert [type(event) for event in heard.events] == [bus.ToolExecutionStartEvent]


def test_a_failing_receiver_is_isolated_and_so_is_one_of_the_failure_signal(failures):
    heard = Heard()

    def broken_reporter(listener, **details):
        say("this fails the same receiver again")
        raise OSError

    with (
        signal_for(TextEvent).connected_to(raising(ValueError())),
        signal_for(bus.Event).connected_to(heard),
        bus.listener_failed.connected_to(broken_reporter),
    ):
        say("x")
    assert heard.texts[0] == "x"
    assert [type(error) for error in failures] == [ValueError]


def test_a_weak_receiver_goes_away():
    heard = Heard()
    signal_for(bus.ProgressEvent).connect(heard)
    assert bus.has_listeners(bus.ProgressEvent)
    del heard
    assert not bus.has_listeners(bus.ProgressEvent)


def test_a_fanout_called_directly_filters_and_isolates(failures):
    heard = Heard()
    Fanout([raising(ValueError()), GenericEventListener(bus.CustomEvent, heard), heard])(TextEvent(text="x"))
    assert (heard.texts, len(failures)) == (["x"], 1)
