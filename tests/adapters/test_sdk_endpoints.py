"""Every endpoint that bills is a call that totals and guards see."""

import asyncio
import base64
import os
from contextvars import Context

import pytest

from eventbus import ModelCallEndEvent, ModelCallStartEvent, RetryEvent, TokenUsage, model_span
from eventbus.integrations import instrument
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters import sdk_samples as samples
from tests.adapters.sdk_bills import billing, client_of, exactly, gaps, queue, response, tokens
from tests.adapters.sdk_marks import each_mode
from tests.adapters.sdk_samples import CHAT, DONE, MESSAGES, RESPONSES, Server, respond, result, sse

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK deprecates some of these

FILE = ("sound.wav", b"\0" * 5000)
VECTOR = base64.b64encode(bytes(4 * 7)).decode()
EMBEDDED = {"data": [{"embedding": VECTOR}] * 2, "usage": {"prompt_tokens": 1_000_000, "total_tokens": 1_000_000}}
IMAGE_USAGE = tokens(RESPONSES, 300, 1000, input_tokens_details={"text_tokens": 100, "image_tokens": 200})
IMAGE = {"data": [{"b64_json": "AAAA"}], "usage": IMAGE_USAGE}
HEARD_USAGE = tokens(RESPONSES, 1000, 100, type="tokens", input_token_details={"audio_tokens": 900})
AUDIO = respond([b"\xff" * 100, b"\xfb" * 23], content_type="audio/mpeg")


def embed(client):
    return client.embeddings.create(model="text-embedding-3-large", input=["a", "b"])


def draw(client, **options):
    return client.images.generate(model="gpt-image-1.5", prompt="a cat", **options)


def edit(client):
    return client.images.edit(model="gpt-image-1", prompt="a cat", image=FILE)


def vary(client):
    return client.images.create_variation(model="dall-e-2", image=FILE)


def speak(client, model="tts-1", **options):
    return client.audio.speech.create(model=model, voice="alloy", input="x" * 2000, **options)


def transcribe(client, model="whisper-1", **options):
    return client.audio.transcriptions.create(model=model, file=FILE, **options)


def transcribe_by_token(client, **options):
    return transcribe(client, "gpt-4o-transcribe", **options)


def translate(client):
    return client.audio.translations.create(model="whisper-1", file=FILE, response_format="verbose_json")


def film(client):
    return client.videos.create(model="sora-2", prompt="a cat")


def remix(client):
    return client.videos.remix("video-1", prompt="a dog")


PRICED = [
    (embed, EMBEDDED, "embeddings", {"vectors": 2, "dimensions": 7}, "0.13"),
    (draw, IMAGE, "image", {"images": 1}, "0.0341"),
    (edit, IMAGE, "image", {"images": 1}, "0.0425"),
    (speak, AUDIO, "speech", "[123 bytes]", "0.03"),
    (transcribe, {"text": "Hi", "usage": {"type": "duration", "seconds": 90}}, "transcription", "Hi", "0.009"),
    (transcribe_by_token, {"text": "Hi", "usage": HEARD_USAGE}, "transcription", "Hi", "0.00665"),
    (translate, {"text": "Hi", "duration": 30.0}, "transcription", "Hi", "0.003"),
]


@each_mode
@pytest.mark.parametrize(("call", "reply", "operation", "output", "cost"), PRICED)
def test_a_call_that_generates_no_text_is_priced(call, reply, operation, output, cost, is_async):
    with billing() as heard:
        asyncio.run(result(call(client_of(CHAT, reply, is_async=is_async))))
    start, end = heard
    assert (start.operation, start.model.provider, end.output, end.outcome) == (operation, "openai", output, "ok")
    assert start.input and len(str(start.input)) <= 2000
    assert (heard.stats.llm_calls.total, heard.stats.model_calls.total) == (0, 1)
    exactly(heard.stats, cost)


@pytest.mark.parametrize("call", [row[0] for row in PRICED])
def test_a_spent_budget_refuses_it_before_it_is_sent(call):
    server = Server({})
    with billing(Budget(cost=0)), pytest.raises(BudgetExceeded):
        call(CHAT.client(server))
    assert server.requests == []


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        (vary, {"data": [{"url": "x"}]}),
        (lambda client: speak(client, "gpt-4o-mini-tts"), AUDIO),
        (lambda client: transcribe(client, response_format="text"), respond([b"Hi"], content_type="text/plain")),
        (embed, {**EMBEDDED, "usage": {"prompt_tokens": "many"}}),
        pytest.param(film, {"id": "video-1", "status": "queued"}, marks=pytest.mark.above_floor),
        pytest.param(remix, {"id": "video-2", "status": "queued"}, marks=pytest.mark.above_floor),
    ],
)
def test_a_call_that_reports_no_usage_is_a_gap(call, reply):
    with billing() as heard:
        call(client_of(CHAT, reply))
    assert (heard.stats.model_calls.succeeded, heard.stats.cost, gaps(heard.stats)) == (1, None, (1, 1, 0))


@pytest.mark.above_floor
@pytest.mark.parametrize(
    ("call", "events", "cost"),
    [
        (
            lambda client: list(draw(client, stream=True, n=2)),
            [
                {"type": "image_generation.partial_image"},
                *[{"type": "image_generation.completed", "usage": IMAGE_USAGE}] * 2,
            ],
            "0.0682",
        ),
        (
            lambda client: list(transcribe_by_token(client, stream=True)),
            [{"type": "transcript.text.delta", "delta": "Hi"}, {"type": "transcript.text.done", "usage": HEARD_USAGE}],
            "0.00665",
        ),
        (
            lambda client: speak(client, "gpt-4o-mini-tts", stream_format="sse"),
            [{"type": "speech.audio.delta"}, {"type": "speech.audio.done", "usage": tokens(RESPONSES, 100, 1000)}],
            "0.01206",
        ),
    ],
    ids=["image", "transcription", "speech"],
)
def test_streamed_media_is_priced(call, events, cost):
    with billing() as heard:
        call(client_of(CHAT, sse(events)))
    assert heard.stats.model_calls.succeeded == 1
    exactly(heard.stats, cost)


def test_speech_that_is_read_in_pieces_passes_through():
    speech = client_of(CHAT, AUDIO).audio.speech.with_streaming_response
    with billing() as heard, speech.create(model="tts-1", voice="alloy", input="x" * 2000) as reply:
        assert len(b"".join(reply.iter_bytes())) == 123
    exactly(heard.stats, "0.03")


def test_an_embedding_joins_ones_own_span_with_its_retries():
    client = client_of(CHAT, respond({}, 429, retry_after_ms="1"), EMBEDDED).with_options(max_retries=1)
    with billing() as heard, model_span("embeddings", "mine"):
        embed(client)
    assert [type(event) for event in heard] == [ModelCallStartEvent, RetryEvent, ModelCallEndEvent]
    exactly(heard.stats, "0.13")


@pytest.mark.parametrize("stream", [False, True])
def test_a_legacy_completion_is_a_call_of_plain_text(stream):
    body = {
        "id": "c",
        "choices": [{"index": 0, "text": "Hi", "finish_reason": "stop"}],
        "usage": tokens(CHAT, 1000, 100),
    }
    client = client_of(CHAT, sse([body], DONE) if stream else body)
    with billing() as heard:
        list(client.completions.create(model="gpt-3.5-turbo-instruct", prompt="Say hi", stream=stream))
    assert (str(heard[0].prompt), heard[0].prompt.is_chat, str(heard.response.completion)) == ("Say hi", False, "Hi")
    assert heard.chunks == ["Hi"] * stream
    exactly(heard.stats, "0.0017")


def test_anthropics_legacy_completion_is_a_call_without_usage():
    client = client_of(MESSAGES, {"completion": "Hi", "stop_reason": "stop_sequence"})
    with billing() as heard:
        client.post("/v1/complete", body={"model": "claude-2.1", "prompt": "Say hi"}, cast_to=object)
    assert (str(heard[0].prompt), str(heard.response.completion), gaps(heard.stats)) == ("Say hi", "Hi", (1, 1, 0))


@pytest.mark.above_floor
def test_a_decision_is_guarded_and_has_its_own_rates():
    answers = [{"type": "predicate", "probability": 0.9}]
    client = client_of(CHAT, {"model": "gpt-6-luna", "answers": answers, "usage": tokens(RESPONSES, 100_000, 50)})
    request = {"model": "gpt-6-luna", "input": "Rain.", "questions": [{"type": "predicate", "instructions": "Wet?"}]}
    with billing(Budget(llm_calls=0)), pytest.raises(BudgetExceeded):
        client.decisions.create(**request)
    with billing() as heard:
        client.decisions.create(**request)
    assert list(heard.response.completion.message.content) == answers
    exactly(heard.stats, "0.01")


@pytest.fixture
def job(request):
    """Makes the bodies of one background response."""
    return lambda **fields: response(id=f"job-{abs(hash(request.node.name))}", background=True, **fields)


@each_mode
def test_a_background_response_counts_once_when_it_is_found_finished(job, is_async):
    waiting = [job(status=status, usage=None, output=[]) for status in ("queued", "in_progress")]
    client = client_of(RESPONSES, *waiting, job(service_tier="flex"), is_async=is_async)

    async def main():
        queued = await result(queue(client))
        await result(client.responses.retrieve(queued.id))
        assert gaps(heard.stats) == (1, 1, 0) and len(heard) == 2
        for _ in range(2):
            await result(client.responses.retrieve(queued.id))

    with billing(Budget(llm_calls=1)) as heard:
        asyncio.run(main())
    exactly(heard.stats, "0.001125")
    assert (heard.stats.usage.total_tokens, heard.stats.llm_calls.total) == (1100, 1)


@pytest.mark.parametrize("was_heard", [True, False])
def test_a_later_request_that_fetches_it_gets_its_usage_and_no_other_fetch_does(job, was_heard):
    client = client_of(RESPONSES, job(status="queued", usage=None), job())
    with billing() if was_heard else instrument(client):
        queued = queue(client)
    with billing() as heard:
        client.responses.retrieve("queued-elsewhere")
        assert heard == []
        client.responses.retrieve(queued.id)
    exactly(heard.stats, "0.00225")


def test_a_poller_with_no_listeners_reports_to_the_block_that_queued_it(job):
    client = client_of(RESPONSES, job(status="queued", usage=None), job())
    with billing() as heard:
        Context().run(client.responses.retrieve, queue(client).id)
    exactly(heard.stats, "0.00225")


def test_fetching_a_response_that_was_counted_reports_nothing(job):
    client = client_of(RESPONSES, job())
    with billing() as heard:
        client.responses.retrieve(RESPONSES.create(client).id)
    exactly(heard.stats, "0.00225")


def test_a_forked_child_does_not_count_its_parents_response(job):
    client = client_of(RESPONSES, job(status="queued", usage=None), job())
    with billing():
        queued = queue(client)
    if (child := os.fork()) == 0:
        status = 1
        try:
            with billing() as heard:
                client.responses.retrieve(queued.id)
            status = len(heard)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.above_floor
@pytest.mark.parametrize("resume", ["stream", "cancel"])
def test_a_background_stream_that_broke_is_settled_by_a_later_fetch(job, resume):
    created = sse([{"type": "response.created", "response": job(status="queued", usage=None, output=[])}])
    rest = sse(
        [{"type": "response.output_text.delta", "delta": "Hi"}, {"type": "response.completed", "response": job()}]
    )
    client = client_of(
        RESPONSES, [*created, samples.http.ReadError], rest if resume == "stream" else job(status="cancelled")
    )
    with billing() as heard:
        with pytest.raises(Exception, match=r"(?i)connection"):
            list(queue(client, stream=True))
        if resume == "stream":
            list(client.responses.retrieve(job()["id"], stream=True))
        else:
            client.responses.cancel(job()["id"])
    exactly(heard.stats, "0.00225")
    assert (heard.stats.usage, heard.chunks) == (TokenUsage(1000, 100), [])
