"""What observing adds to an SDK's own CPU time on a stream of 1,000 chunks."""

import asyncio
import time
from collections.abc import Callable, Iterator

from benchmarks.harness import Contender, Row, compare, cost_over
from eventbus import ConversationMessageStreamChunkEvent, Event, register_event_listeners
from eventbus.integrations import instrument, uninstrument
from eventbus.listeners import Budget, Price, RunStats
from tests.adapters.sdk_samples import APIS, CHAT, Api, Server

CHUNKS = 1000


def reader(api: Api, *, is_async: bool) -> tuple[object, Contender]:
    """The body comes one event at a time, and no socket adds to the SDK's share."""
    server = Server(api.stream([f"word{number} " for number in range(CHUNKS)]))
    # At OpenAI's address a chat stream is asked for its usage, which must then be hidden. The transport is a mock.
    client = api.client(server, is_async, **({"base_url": "https://api.openai.com/v1"} if api is CHAT else {}))

    def read(count: int) -> None:
        for _ in range(count):
            for _ in api.create(client, stream=True):
                pass

    async def read_async(count: int) -> None:
        for _ in range(count):
            async for _ in await api.create(client, stream=True):
                pass

    return client, (lambda count: asyncio.run(read_async(count))) if is_async else read


def observed(client: object, read: Contender, listeners: list[Callable[[Event], None]]) -> Contender:
    def contender(count: int) -> None:
        with instrument(client), register_event_listeners(listeners):
            read(count)

    return contender


def run() -> Iterator[Row]:
    uninstrument()  # or the first budget would leave the SDK observed when it is measured alone
    for api in APIS.values():
        for mode in ("sync", "async"):
            client, read = reader(api, is_async=mode == "async")
            heard: list[Event] = []
            observed(client, read, [heard.append])(1)
            assert sum(isinstance(event, ConversationMessageStreamChunkEvent) for event in heard) == CHUNKS
            contenders = {
                "plain": read,
                "totals": observed(client, read, [RunStats(), Budget(cost=10**9, prices={"model": Price(1, 1)})]),
                "all": observed(client, read, [lambda event: None]),
            }
            # Many streams to a round: turning the adapter on and off costs a tenth of one, and a program does it once.
            times = compare(contenders, rounds=15, round_seconds=0.4, clock=time.process_time)
            work = f"A {CHUNKS:,}-chunk {api.name} stream, {mode}"
            yield cost_over(
                f"{work}, with `RunStats` and a `Budget`", times["totals"], "the SDK alone", times["plain"], 1.25
            )
            yield cost_over("The same, with a listener that hears every chunk", times["all"], "the SDK", times["plain"])
