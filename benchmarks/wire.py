"""What the wire adds to an HTTP client's own CPU time."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import eventbus
from benchmarks.harness import Row, cost_over
from benchmarks.server import server_for
from eventbus.listeners import RunStats
from tests.adapters.driver import Driver, all_drivers
from tests.adapters.drivers import bedrock
from tests.offline import go_offline

CHUNKS = 1000
ORDER = {"item": "tea", "count": 3}


def long_reply(request: object) -> str:
    return " word" * CHUNKS


def measure(name: str, work: Callable[[], object], at_most: float, *, is_a_call: bool) -> Row:
    stats = RunStats(prices=False)

    def cpu_time(is_observed: bool) -> float:
        with contextlib.ExitStack() as stack:
            if is_observed:
                stack.enter_context(eventbus.instrument(libraries=["http"]))
                stack.enter_context(eventbus.register_event_listeners([stats]))
            # Patching a class empties the interpreter's caches, which take some runs to fill.
            for count in (1, 1) if is_a_call else (15, 25):
                started = time.process_time()
                for _ in range(count):
                    work()
            return (time.process_time() - started) / count

    orders = [(False, True), (True, False)] * (5 if is_a_call else 20)
    rounds = [{is_observed: cpu_time(is_observed) for is_observed in order} for order in orders]
    own = statistics.median(times[False] for times in rounds)
    ratio = statistics.median(times[True] / times[False] for times in rounds)
    assert (bool(stats.usage.total_tokens), stats.calls_missing_usage) == (is_a_call, 0)
    return cost_over(name, own * ratio, "the client alone", own, at_most)


def post(driver: Driver, url: str) -> None:
    async def post_async() -> None:
        async with driver.client().post(url, json=ORDER) as response:
            await response.read()

    driver.wait_for(post_async()) if driver.is_async else driver.client().post(url, json=ORDER)


def ask_another_service(client: object) -> None:
    with contextlib.suppress(client.exceptions.ClientError):  # the server has no such route
        client.list_queues()


def run() -> Iterator[Row]:
    go_offline()
    import boto3

    drivers = all_drivers()
    with server_for(long_reply) as url:
        for name in ("Httpx", "Requests", "Aiohttp"):
            with contextlib.closing(drivers[f"plain.{name}"]()) as driver:
                work = functools.partial(post, driver, f"{url}/orders")
                yield measure(f"{name.lower()}, a POST that is no model call", work, 1.03, is_a_call=False)
        work = functools.partial(ask_another_service, boto3.client("sqs", endpoint_url=url, **bedrock.KEYS))
        yield measure("boto3, a POST that is no model call", work, 1.03, is_a_call=False)
        for name, kind in (
            ("boto3 Converse", "bedrock.Converse"),
            ("boto3 InvokeModel", "bedrock.Invoke"),
            ("Groq", "vendors.Groq"),
        ):
            with contextlib.closing(drivers[kind]()) as driver:
                work = functools.partial(driver.read, url)
                yield measure(f"{name}, a stream of {CHUNKS:,} chunks", work, 1.25, is_a_call=True)
