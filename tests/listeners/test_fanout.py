import asyncio

import pytest

from eventbus import GenericEventListener, TextEvent, ToolExecutionStartEvent, record_event, register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded, Fanout
from tests.listeners.runs import call_tool, record_by_hand


def test_members_are_isolated_and_keep_their_filters(failures):
    everything, starts = [], []
    fanout = Fanout(
        [lambda event: 1 / 0, everything.append, GenericEventListener(ToolExecutionStartEvent, starts.append)]
    )
    with register_event_listeners([fanout]):
        record_by_hand()
    assert (len(failures), len(everything), len(starts)) == (4, 4, 1)


def test_sync_and_async_members_can_be_added_to_an_open_block():
    heard = []

    async def later(event):
        await asyncio.sleep(0)
        heard.append(f"async {event.text}")

    async def main():
        async with register_event_listeners([fanout]):
            record_event(TextEvent(text="before"))
            fanout.add(later)
            fanout.add(lambda event: heard.append(f"sync {event.text}"))
            record_event(TextEvent(text="after"))

    fanout = Fanout()
    asyncio.run(main())
    assert heard == ["sync after", "async after"]
    with pytest.raises(TypeError, match="async with"), register_event_listeners([fanout]):
        pass


def test_a_guard_among_the_members_still_stops_the_run():
    with pytest.raises(BudgetExceeded), register_event_listeners([Fanout([Budget(tool_calls=0)])]):
        call_tool()
