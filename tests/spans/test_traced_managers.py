import asyncio
import contextlib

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
