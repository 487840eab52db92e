"""A played call through the openai SDK, in CPU time. Loading the recording counts, spread over its calls."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import openai
import vcr

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over
from eventbus.recording import Recorder
from eventbus.testing import playback, scripted_models
from tests.ledger import Ledger


def ask(client: openai.OpenAI, calls: int) -> None:
    for number in range(calls):
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": f"Question {number}"}])


def playing(block: Callable[[], AbstractContextManager[object]], client: openai.OpenAI, calls: int) -> Contender:
    def contender(count: int) -> None:
        for _ in range(count):
            with block():
                ask(client, calls)

    return contender


def run() -> Iterator[Row]:
    sizes = (10, 100, 1000)
    with tempfile.TemporaryDirectory() as folder, Ledger() as ledger:
        client = openai.OpenAI(base_url=f"{ledger.url}/v1", api_key="none")
        for size in sizes:
            with (
                eventbus.instrument(libraries="all"),
                Recorder(f"{folder}/{size}.jsonl", eventbus.REDACTED) as recorder,
                eventbus.register_event_listeners([recorder]),
                eventbus.span("test"),
            ):
                ask(client, size)
        with vcr.use_cassette(f"{folder}/10.yaml"):
            ask(client, 10)
        ledger.reset()
        ours = {
            str(size): playing(lambda size=size: playback(f"{folder}/{size}.jsonl"), client, size) for size in sizes
        }
        theirs = playing(lambda: vcr.use_cassette(f"{folder}/10.yaml", record_mode="none"), client, 10)
        times = compare({"ours": ours["10"], "vcrpy": theirs}, clock=time.process_time)
        yield cost_over(
            "A call, in a test of 10, set-up included", times["ours"] / 10, "vcrpy", times["vcrpy"] / 10, at_most=1
        )
        with scripted_models([]):  # so that a block's set-up does not flatter the long recording
            times = compare(ours, rounds=5, clock=time.process_time)
        yield cost_over(
            "A call among 1,000 recorded", times["1000"] / 1000, "one among 10", times["10"] / 10, at_most=1.2
        )
        assert not ledger.requests
