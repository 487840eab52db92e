import asyncio
import contextlib
import functools

import pytest

import eventbus as bus
from tests.support import Heard, say


@bus.traced
@contextlib.contextmanager
def session(name):
    say("open")
    with contextlib.suppress(KeyError):
        yield name
    say("close")


@bus.traced
@contextlib.asynccontextmanager
async def async_session(name):
    with session.__wrapped__(name) as value:
        yield value


def use(error):
    with session("db") as value:
        say(value)
        raise error


async def use_async(error):
    async with async_session("db") as value:
        say(value)
        raise error


@pytest.mark.parametrize("run", [use, lambda error: asyncio.run(use_async(error))])
def test_the_span_covers_the_with_block(run):
    run(KeyError())
    with bus.register_event_listeners([heard := Heard()]):
        run(KeyError())
        assert (heard.texts, heard.events[0].inputs) == (["open", "db", "close"], {"name": "db"})
        assert (len({event.span for event in heard.events}), heard.events[-1].outcome) == (1, "ok")
        with pytest.raises(ValueError):
            run(ValueError())
    assert heard.events[-1].outcome == "error"


def passing_on(function):
    return functools.wraps(function)(lambda *args: function(*args))


def steps(name):
    say("open")
    yield name
    say("close")


async def async_steps(name):
    for item in steps(name):
        yield item


def enter(manager):
    with manager as value:
        say(value)


async def enter_async(manager):
    async with manager as value:
        say(value)


async def read_async(items):
    return [item async for item in items]


@pytest.mark.parametrize("hide", [passing_on, lambda function: functools.partial(passing_on(function))])
@pytest.mark.parametrize(
    ("function", "run", "texts"),
    [
        (contextlib.contextmanager(steps), enter, ["open", "db", "close"]),
        (contextlib.asynccontextmanager(async_steps), lambda it: asyncio.run(enter_async(it)), ["open", "db", "close"]),
        (steps, list, ["open", "close"]),
        (async_steps, lambda it: asyncio.run(read_async(it)), ["open", "close"]),
    ],
)
def test_the_span_covers_the_work_under_another_decorator(hide, function, run, texts):
    traced = bus.traced(hide(function))
    with bus.register_event_listeners([heard := Heard()]):
        run(traced("db"))
        assert (heard.texts, len({event.span for event in heard.events})) == (texts, 1)
        assert heard.events[-1].outcome == "ok"
        traced("never begun")
        assert [type(event) for event in heard.events[-2:]] == [type(heard.events[0]), type(heard.events[-3])]
        assert heard.events[-1].outcome == "cancelled"


def test_a_decorator_that_does_the_work_itself_keeps_its_result():
    listed = bus.traced(functools.wraps(steps)(lambda name: list(steps(name))))
    with bus.register_event_listeners([heard := Heard()]):
        assert listed("db") == ["db"]
    assert heard.events[-1].outcome == "ok"


def test_a_hidden_manager_still_decorates():
    with bus.register_event_listeners([heard := Heard()]):
        work = bus.traced(passing_on(contextlib.contextmanager(steps)))("db")(lambda: say("work"))
        work()
        work()
    assert heard.texts == ["open", "work", "close"] * 2


def test_a_primed_generator_can_be_sent_to_at_once():
    def echo():
        yield (yield)

    def primed():
        next(generator := echo())
        return generator

    with bus.register_event_listeners([Heard()]):
        assert bus.traced(functools.wraps(echo)(primed))().send(7) == 7
