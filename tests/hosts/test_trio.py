import pytest

import eventbus as bus
from tests.support import Heard

trio = pytest.importorskip("trio")


def test_a_block_of_plain_listeners_needs_no_asyncio_loop():
    heard = Heard()

    @bus.traced
    async def hang():
        await bus.arecord_event(bus.TextEvent(text="hi"))
        await trio.sleep_forever()

    async def main():
        async with bus.register_event_listeners([heard]):
            with trio.move_on_after(0.01):
                await hang()

    trio.run(main)
    assert (heard.texts, heard.events[-1].outcome) == (["hi"], "cancelled")


def test_an_async_listener_says_what_it_needs():
    async def listener(event): ...

    async def main():
        async with bus.register_event_listeners([listener]):
            pass

    with pytest.raises(TypeError, match="needs a running asyncio loop"):
        trio.run(main)
