import asyncio
import dataclasses
import inspect

import pytest

import eventbus as bus
from eventbus import EndSpanEvent, register_event_listeners, traced
from tests.support import Heard, say


@traced
def function(a: int, *rest: int, b: int = 2) -> int:
    """Documented."""
    say("inside")
    return a


@traced
async def coroutine(a):
    await asyncio.sleep(0)
    return function.__wrapped__(a)


@traced
def generator(a):
    yield function.__wrapped__(a)
    yield a


@traced
async def async_generator(a):
    yield await coroutine.__wrapped__(a)
    yield a


async def last(items):
    return [item async for item in items][-1]


RUNS = {
    "function": lambda: function(1),
    "coroutine": lambda: asyncio.run(coroutine(1)),
    "generator": lambda: list(generator(1))[-1],
    "async_generator": lambda: asyncio.run(last(async_generator(1))),
}


@pytest.mark.parametrize("name", RUNS)
def test_each_kind_runs_inside_its_span_and_also_when_nobody_listens(name):
    heard = Heard()
    assert RUNS[name]() == 1
    with register_event_listeners([heard]):
        assert RUNS[name]() == 1
    start, text, end = heard.events
    assert (start.step.name, start.inputs, end.outcome) == (name, {"a": 1}, "ok")
    assert text.span is start.span is end.span


def test_signature_and_kind_are_kept():
    assert str(inspect.signature(function)) == "(a: int, *rest: int, b: int = 2) -> int"
    assert function.__doc__ == "Documented."
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(async_generator)


def test_no_span_opens_when_nobody_listens():
    with register_event_listeners([Heard()]):
        assert traced(bus.get_current_span)() is not None
    assert traced(bus.get_current_span)() is None


def test_methods_leave_out_their_receiver():
    class Shop:
        @traced(kind="tool", tags=["shop"])
        def price(self, item, *more, currency):
            return 3

        @traced
        @classmethod
        def open(cls):
            return cls

    heard = Heard()
    with register_event_listeners([heard]):
        Shop().price("tea", "milk", currency="EUR")
        assert Shop.open() is Shop
    assert heard.events[0].tool_request.args == {"item": "tea", "more": ("milk",), "currency": "EUR"}
    assert (heard.events[0].span.tags, heard.events[1].tool_result.content, heard.events[2].inputs) == (
        ("shop",),
        3,
        {},
    )


@pytest.mark.parametrize("kind", ["step", "tool", "llm", "agent", "flow", "retrieval", "context_provider", "span"])
def test_no_argument_or_result_breaks_any_kind(kind):
    heard, odd, items = Heard(), object(), iter([1])
    with register_event_listeners([heard], raise_errors=True):
        assert traced(kind=kind)(lambda value, more: value)(odd, items) is odd
        assert traced(kind=kind)(lambda: {"unknown": 1})() == {"unknown": 1}
    assert [event.outcome for event in heard.of(EndSpanEvent)] == ["ok", "ok"]
    assert list(items) == [1]


def test_a_generator_takes_its_context_at_its_first_step_and_keeps_it():
    first, second = Heard(), Heard()
    items = generator(1)
    with register_event_listeners([first]):
        next(items)
        assert bus.get_current_span() is None
        with register_event_listeners([second]):
            items.close()
    assert (first.events[-1].outcome, second.events) == ("cancelled", [])


def test_break_out_of_a_traced_async_generator_ends_it_once():
    heard, kept = Heard(), []

    async def main():
        async for _ in async_generator(1):
            break
        kept.append(async_generator(1))  # this one is closed when the loop shuts down
        await anext(kept[0])

    with register_event_listeners([heard]):
        asyncio.run(main())
    assert [event.outcome for event in heard.of(EndSpanEvent)] == ["cancelled"] * 2


def test_misuse():
    with pytest.raises(ValueError, match="kind must be one of"):
        traced(kind="chain")
    with pytest.raises(TypeError, match="name="):
        traced("search")


def test_an_async_function_under_a_plain_decorator_is_followed_to_its_end():
    async def fail():
        say("inside")
        raise KeyError

    async def main():
        pending = traced(lambda: fail())()
        assert bus.get_current_span() is None
        await pending

    heard = Heard()
    with register_event_listeners([heard]), pytest.raises(KeyError):
        asyncio.run(main())
    assert (heard.events[1].span, heard.events[-1].outcome) == (heard.events[0].span, "error")


def test_a_frozen_exception_named_like_a_cancellation_passes_through_as_an_error():
    @dataclasses.dataclass(frozen=True)
    class Cancelled(Exception):  # noqa: N818
        order: int

    @traced
    def orders():
        yield
        raise Cancelled(1)

    heard = Heard()
    with register_event_listeners([heard]), pytest.raises(Cancelled):
        list(orders())
    assert heard.events[-1].outcome == "error"


def test_such_a_call_that_is_never_awaited_still_ends():
    heard = Heard()
    with register_event_listeners([heard]):
        traced(lambda: asyncio.sleep(0))().close()
    assert [event.outcome for event in heard.of(EndSpanEvent)] == ["cancelled"]
