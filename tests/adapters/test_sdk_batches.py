"""Chunks that nobody wants are read in batches, and the call ends just as it does when each is read as it comes."""

import asyncio
import contextlib
import gc
import random

import pytest

import eventbus as bus
from tests.adapters import sdk_samples as samples
from tests.adapters.sdk_marks import each_api, each_mode
from tests.adapters.sdk_samples import CHAT, Server, read_all, read_some, result

WORDS = [f"wörd{number} " for number in range(200)]
TEXT = "".join(WORDS)


@pytest.fixture(autouse=True)
def instrumented():
    with bus.instrument(libraries=["openai", "anthropic"]):
        yield


class Ends(bus.EventListener):
    def __init__(self, first_chunk_only):
        self.first_chunk_only, self.ends, self.chunks = first_chunk_only, [], []

    def __call__(self, event):
        if isinstance(event, bus.ConversationMessageStreamChunkEvent):
            self.chunks.append(event.chunk)
        elif isinstance(event, bus.LlmGenerationResponseEvent):
            self.ends.append(event)


def ending(api, pieces, is_async, read=read_all, **options):
    """The call's end, once it is known to be the same with batches and without, and to come at the same piece."""

    async def call(listener):
        sent, ended_at = [], []
        body = (sent.append(piece) or piece for piece in pieces)
        client = api.client(Server(body), is_async, **options)
        at_end = bus.GenericEventListener([bus.LlmGenerationResponseEvent], lambda event: ended_at.append(len(sent)))
        with bus.register_event_listeners([listener, at_end]), contextlib.suppress(Exception):
            await read(stream := await result(api.create(client, stream=True)))
        [end] = listener.ends
        del stream
        return end.outcome, end.completion, end.chunk_count, ended_at

    every, first = Ends(first_chunk_only=False), Ends(first_chunk_only=True)
    assert asyncio.run(call(every)) == asyncio.run(call(first))
    assert first.chunks == every.chunks[:1] == WORDS[:1]
    return first.ends[0]


@each_api
@each_mode
@pytest.mark.parametrize("seed", range(3))
def test_a_stream_that_comes_in_any_pieces(api, is_async, seed):
    chance, pieces = random.Random(seed), []
    for event in api.stream(WORDS):
        cut = chance.choice([len(event)] * 20 + [len(event) - 1, chance.randrange(len(event))])
        pieces += filter(None, [event[:cut], event[cut:]])
    end = ending(api, pieces, is_async)
    assert (end.outcome, str(end.completion), end.chunk_count) == ("ok", TEXT, len(WORDS))
    assert end.completion.token_usage.total_tokens > 0


@each_mode
def test_a_stream_whose_usage_is_hidden_from_the_application(is_async):
    async def read(stream):
        assert all(chunk.choices for chunk in await read_all(stream))
        was_read.append(True)

    was_read = []
    end = ending(CHAT, CHAT.stream(WORDS), is_async, read, base_url="https://api.openai.com/v1")  # a mock transport
    assert (str(end.completion), len(was_read)) == (TEXT, 2)
    assert end.completion.token_usage.total_tokens > 0


@each_api
@each_mode
@pytest.mark.parametrize("fault", ["an error event", "a broken connection", "an early end"])
def test_a_stream_that_fails_keeps_its_text(api, is_async, fault):
    last = {"an error event": api.error_event, "a broken connection": [samples.http.ReadError], "an early end": []}
    end = ending(api, api.stream(WORDS)[: api.to_first_word + 99] + last[fault], is_async)
    assert (end.outcome, str(end.completion)) == ("error", "".join(WORDS[:100]))


@each_api
@each_mode
def test_a_block_that_closes_reads_what_is_left(api, is_async):
    end = ending(api, api.stream(WORDS), is_async, lambda stream: read_some(stream, api.to_first_word + 99))
    assert str(end.completion) == "".join(WORDS[:100])


def test_one_bad_event_costs_a_batch_no_other_text():
    pieces = CHAT.stream(WORDS)
    pieces.insert(30, b"data: {broken\n\n")

    def lines(client):
        with client.chat.completions.with_streaming_response.create(**CHAT.request, stream=True) as response:
            return list(response.iter_lines())

    with bus.register_event_listeners([listener := Ends(first_chunk_only=True)]):
        lines(CHAT.client(Server(pieces)))
    assert [(str(end.completion), end.completion.token_usage) for end in listener.ends] == [(TEXT, None)]


def test_a_failed_try_that_is_collected_during_the_next_does_not_end_it(monkeypatch):
    monkeypatch.setattr(samples.openai._base_client, "INITIAL_RETRY_DELAY", 0.001)
    whole = b"".join(samples.respond(CHAT.body())().stream)

    def second_body():
        yield whole[:20]
        gc.collect()
        yield whole[20:]

    def reply(pieces):
        return samples.respond(pieces, content_type="application/json")

    client = CHAT.client(Server(reply([whole[:20], samples.http.ReadError]), reply(second_body())), max_retries=1)
    gc.disable()
    try:
        with samples.listening() as heard:
            CHAT.create(client)
    finally:
        gc.enable()
    assert heard.response.completion.token_usage.total_tokens == samples.CHAT_USAGE["total_tokens"]
