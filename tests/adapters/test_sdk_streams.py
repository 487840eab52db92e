"""However a stream ends, its span ends once, with the right outcome and what had arrived."""

import asyncio
import gc
import threading
from contextvars import Context

import pytest

from eventbus import (
    CancellationToken,
    ConversationMessageStreamChunkEvent,
    GenericEventListener,
    LlmGenerationResponseEvent,
    RunCancelled,
    TokenUsage,
    span,
)
from eventbus.integrations import instrument
from tests.adapters import sdk_samples as samples
from tests.adapters.sdk_marks import each_api, each_mode
from tests.adapters.sdk_samples import (
    CHAT,
    MESSAGES,
    RESPONSES,
    WORDS,
    Server,
    chat_chunk,
    listening,
    read_all,
    read_some,
    result,
    sse,
    within,
)


@pytest.fixture(autouse=True)
def instrumented():
    with instrument():
        yield


async def open_stream(api, pieces, is_async=False):
    return await result(api.create(api.client(Server(pieces), is_async), stream=True))


async def read_items(api, pieces, is_async=False):
    return await read_all(await open_stream(api, pieces, is_async))


async def read_lines(api, pieces, is_async=False):
    resource = api.resource(api.client(Server(pieces), is_async))
    manager = resource.with_streaming_response.create(**api.request, stream=True)
    return await within(manager, lambda response: read_all(response.iter_lines()))


each_reader = pytest.mark.parametrize("read", [read_items, read_lines])


def ending(heard):
    return heard.response.outcome, str(heard.response.completion)


@each_api
@each_mode
@pytest.mark.parametrize("is_read", [False, True], ids=["unread", "begun"])
def test_closed_early(api, is_async, is_read):
    async def main():
        stream = await open_stream(api, api.stream(), is_async)
        await read_some(stream, api.to_first_word * is_read)
        assert heard.chunks == WORDS[:is_read] and not heard.of(LlmGenerationResponseEvent)
        await result(stream.close())
        assert ending(heard) == ("cancelled", WORDS[0] * is_read)
        await result(stream.close())

    with listening() as heard:
        asyncio.run(main())
    assert len(heard) == 2 + is_read


@each_api
@each_mode
@pytest.mark.above_floor
def test_the_stream_helper_left_early(api, is_async):
    manager = api.resource(api.client(Server(api.stream()), is_async)).stream(**api.request)
    with listening() as heard:
        asyncio.run(within(manager, lambda stream: read_some(stream, 1)))
    assert heard.response.outcome == "cancelled"


@each_api
@each_mode
@pytest.mark.parametrize("is_read", [False, True], ids=["unread", "begun"])
def test_dropped_in_another_request_it_ends_in_its_own(api, is_async, is_read):
    async def other_request(holder):
        with listening() as other:
            holder.clear()
            gc.collect(1)
            await asyncio.sleep(0.01)  # the loop closes dropped async generators
        return other

    async def main():
        holder = [await open_stream(api, api.stream(), is_async)]
        await read_some(holder[0], api.to_first_word * is_read)
        assert await asyncio.create_task(other_request(holder), context=Context()) == []
        assert ending(heard) == ("cancelled", WORDS[0] * is_read)

    gc.disable()  # so that the stream stays young enough for a quick collection
    try:
        with listening() as heard:
            asyncio.run(main())
    finally:
        gc.enable()


@each_api
@each_mode
@each_reader
def test_cut_off_in_silence(api, is_async, read):
    with listening() as heard:
        asyncio.run(read(api, api.stream()[: api.to_first_word], is_async))
    assert ending(heard) == ("error", WORDS[0])
    assert isinstance(heard.response.exception, ConnectionError)
    assert heard.response.completion.token_usage == (TokenUsage(23, None, 12, 8) if api is MESSAGES else None)


@each_api
@each_mode
@each_reader
def test_the_connection_breaks(api, is_async, read):
    pieces = [*api.stream()[: api.to_first_word], samples.http.ReadError]
    with pytest.raises((api.sdk.APIError, samples.http.ReadError)) as unobserved:
        asyncio.run(read(api, pieces, is_async))
    with listening() as heard, pytest.raises(unobserved.type):
        asyncio.run(read(api, pieces, is_async))
    assert (*ending(heard), heard.response.exception.type_name) == ("error", WORDS[0], "ReadError")


@each_api
@each_mode
def test_an_error_event_after_status_200(api, is_async):
    pieces = api.stream()[: api.to_first_word] + api.error_event
    with listening() as heard, pytest.raises(api.sdk.APIError, match="overloaded"):
        asyncio.run(read_items(api, pieces, is_async))
    assert ending(heard) == ("error", WORDS[0])
    assert "overloaded" in str(heard.response.exception)
    with listening() as heard:
        asyncio.run(read_lines(api, pieces, is_async))
    assert ending(heard) == ("error", WORDS[0])
    assert "overloaded" in str(heard.response.exception)


@each_reader
@pytest.mark.parametrize(
    "event",
    [
        {"type": "response.failed", "response": {"output": [], "error": {"code": "server_error", "message": "oh"}}},
        {"type": "error", "code": "server_error", "message": "oh"},
    ],
)
def test_a_failure_that_the_sdk_does_not_raise(read, event):
    with listening() as heard:
        asyncio.run(read(RESPONSES, RESPONSES.stream()[:4] + sse([event])))
    assert (*ending(heard), str(heard.response.exception)) == ("error", WORDS[0], "server_error: oh")


@each_mode
@each_reader
def test_a_server_that_gives_no_finish_reason_is_not_cut_off(is_async, read):
    with listening() as heard:
        asyncio.run(read(CHAT, sse([chat_chunk({"content": "Hi"})], samples.DONE), is_async))
    assert ending(heard) == ("ok", "Hi")


@pytest.mark.parametrize("api", [RESPONSES, MESSAGES], ids=["responses", "messages"])
def test_the_span_ends_with_the_last_event_though_the_stream_stays_open(api):
    with listening() as heard:
        stream = api.create(api.client(Server(api.stream())), stream=True)
        next(event for event in stream if event.type in ("response.completed", "message_stop"))
        assert ending(heard) == ("ok", samples.TEXT)


@each_api
def test_a_task_cancelled_while_it_waits(api):
    async def main():
        stream = await open_stream(api, [*api.stream()[: api.to_first_word], None], True)
        await read_some(stream, api.to_first_word)
        async with asyncio.timeout(0.02):
            await read_all(stream)

    with listening() as heard, pytest.raises(TimeoutError):
        asyncio.run(main())
    assert ending(heard) == ("cancelled", WORDS[0])


@each_api
@each_mode
@each_reader
def test_a_token_stops_a_stream_at_its_next_chunk(api, is_async, read):
    token = CancellationToken()
    canceller = GenericEventListener(ConversationMessageStreamChunkEvent, lambda event: token.cancel())
    with listening(token, canceller) as heard, pytest.raises(RunCancelled):
        asyncio.run(read(api, api.stream(), is_async))
    assert ending(heard) == ("cancelled", "".join(WORDS[:2]))


@each_api
def test_read_in_another_thread_it_stays_in_its_span(api):
    def read_elsewhere():
        with listening() as other:
            list(stream)
        strays.extend(other)

    strays = []
    with listening() as heard:
        with span("request") as request:
            stream = api.create(api.client(Server(api.stream())), stream=True)
        thread = threading.Thread(target=read_elsewhere)
        thread.start()
        thread.join()
    assert (heard.chunks, strays) == (WORDS, [])
    assert {event.span for event in heard.of(ConversationMessageStreamChunkEvent)} == {heard.response.span}
    assert heard.response.span.parent_span_id == request.span.span_id


@each_api
def test_streams_swapped_between_tasks_stay_in_their_spans(api):
    async def request(word, mine, theirs):
        with listening() as heard:
            mine.set_result(await open_stream(api, api.stream([word]), is_async=True))
            await read_all(await theirs)
            await both_read.wait()
        return heard.chunks, str(heard.response.completion)

    async def main():
        first, second = asyncio.Future(), asyncio.Future()
        return await asyncio.gather(request("a", first, second), request("b", second, first))

    both_read = asyncio.Barrier(2)
    assert asyncio.run(main()) == [(["a"], "a"), (["b"], "b")]


@each_reader
def test_a_chunk_that_cannot_be_read_costs_only_the_usage(read):
    pieces = CHAT.stream()
    pieces.insert(2, sse([{**chat_chunk({}), "choices": [5]}])[0])
    unobserved = asyncio.run(read(CHAT, pieces))
    with listening() as heard:
        assert repr(asyncio.run(read(CHAT, pieces))) == repr(unobserved)
    assert (*ending(heard), heard.response.completion.token_usage) == ("ok", samples.TEXT, None)


@each_api
def test_a_body_that_was_read_in_advance_is_reported_at_once(api):
    server = Server(lambda: samples.http.Response(200, content=b"".join(api.stream())))
    with listening() as heard:
        stream = api.create(api.client(server), stream=True)
        assert (heard.chunks, heard.response.completion.token_usage) == (WORDS, samples.USAGE)
        assert len(list(stream)) > len(WORDS)
    assert len(heard) == 2 + len(WORDS)


@each_api
def test_a_watched_response_still_knows_how_long_it_took(api):
    with listening():
        stream = api.create(api.client(Server(api.stream())), stream=True)
        list(stream)
    assert stream.response.elapsed.total_seconds() > 0
