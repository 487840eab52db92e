"""However a reply comes and is read, its call ends once, and the application gets what it would without us."""

import gc
import gzip
import json
import zlib

import pytest

import eventbus as bus
from eventbus.recording import Recorder
from tests.adapters.run import Run
from tests.ledger import Reply
from tests.wire.canned import ASK, ASK_STREAM, CHAT, Response, scripted
from tests.wire.readers import STREAMED, for_each_library, for_each_reader, httpx_whole, outcome, read

LIMIT = 64 * 2**20
whole_and_streamed = pytest.mark.parametrize("body", [ASK, ASK_STREAM], ids=["whole", "streamed"])


def heard(reader, canned, body, response):
    """The run, once it is known that the request and what the reader got are the same with the wire off and on."""
    canned.responses = [response]
    unheard = outcome(reader, canned.url + CHAT, body)
    with bus.instrument(libraries=["http"]), Run().listening() as run:
        assert outcome(reader, canned.url + CHAT, body) == unheard
    assert canned.bodies[0] == canned.bodies[1]
    run.assert_each_span_ended_once()
    return run


def in_pieces(content, size=7):
    return [content[start : start + size] for start in range(0, len(content), size)]


@for_each_reader
@whole_and_streamed
@pytest.mark.parametrize(
    ("encoding", "compress", "is_chunked"),
    [(None, bytes, True), (None, bytes, False), ("gzip", gzip.compress, True), ("deflate", zlib.compress, False)],
)
def test_a_sound_reply_is_counted(reader, canned, body, encoding, compress, is_chunked):
    plain = scripted(body)
    headers = plain.headers | ({"content-encoding": encoding} if encoding else {})
    run = heard(reader, canned, body, Response(in_pieces(compress(b"".join(plain.pieces))), headers, 200, is_chunked))

    [end] = run.of(bus.LlmGenerationResponseEvent)
    assert (end.outcome, str(end.completion), run.totals) == ("ok", Reply().content, (1, 10, 100))


@for_each_reader
@whole_and_streamed
@pytest.mark.parametrize("fault", ["cut", "cut with a length", "short", "not JSON", "not gzip", "a list", "empty"])
def test_a_damaged_reply_is_a_gap(reader, canned, body, fault):
    sound = scripted(body)
    half = (content := b"".join(sound.pieces))[: len(content) // 2]
    response = {
        "cut": Response([half], sound.headers, is_cut=True),
        "cut with a length": Response([half], sound.headers, is_chunked=False, is_cut=True),
        "short": Response([half], sound.headers),
        "not JSON": Response([b"data: {\xff\n\n", content], sound.headers),
        "not gzip": Response([content], sound.headers | {"content-encoding": "gzip"}),
        "a list": Response([b"data: [1]\n\n" if body.get("stream") else b"[1]"], sound.headers),
        "empty": Response([], sound.headers),
    }[fault]
    run = heard(reader, canned, body, response)

    assert (run.totals, run.stats.calls_missing_usage) == ((1, 0, 0), 1)


@for_each_reader
def test_a_lost_connection_is_a_gap_and_an_error_status_is_told(reader, canned):
    assert heard(reader, canned, ASK, None).stats.calls_missing_usage == 1
    run = heard(reader, canned, ASK, Response([b"busy"], status=503))
    [end] = run.of(bus.LlmGenerationResponseEvent)
    assert (end.outcome, end.exception.status_code) == ("error", 503)


@pytest.mark.parametrize("reader", STREAMED)
def test_a_reply_that_is_left_ends_as_cancelled(reader, canned, wire):
    class Leaving(list):
        def append(self, piece):
            raise InterruptedError

    canned.responses = [scripted(ASK_STREAM, Reply("word " * 20_000))]
    with Run().listening() as run, pytest.raises(InterruptedError):
        read(reader, canned.url + CHAT, ASK_STREAM, Leaving())

    run.assert_each_span_ended_once()
    assert (run.outcomes(bus.LlmGenerationResponseEvent), run.stats.calls_missing_usage) == (["cancelled"], 1)


def test_a_response_that_is_dropped_unread_ends_as_cancelled(canned, wire):
    requests = pytest.importorskip("requests")
    canned.responses = [scripted(ASK_STREAM)]
    with Run().listening() as run:
        requests.post(canned.url + CHAT, json=ASK_STREAM, stream=True)
    gc.collect()

    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["cancelled"]


def test_a_reader_may_peek_and_then_go_on(canned, wire):
    sound = scripted(ASK_STREAM)
    canned.responses = [Response(sound.pieces, sound.headers, is_chunked=False)]
    with Run().listening() as run:
        response = pytest.importorskip("requests").post(canned.url + CHAT, json=ASK_STREAM, stream=True)
        assert next(response.iter_content(9)) + b"".join(response.iter_content(9)) == b"".join(sound.pieces)

    assert run.totals == (1, 10, 100)


@for_each_library
def test_a_reply_past_the_limit_is_not_kept_and_is_a_gap(reader, canned, wire):
    sound = scripted(ASK)
    canned.responses = [Response(pieces := [*sound.pieces, b" " * LIMIT], sound.headers)]
    with Run().listening() as run:
        assert len(read(reader, canned.url + CHAT, ASK)) == sum(map(len, pieces))

    [end] = run.of(bus.LlmGenerationResponseEvent)
    assert (end.outcome, str(end.completion), run.stats.calls_missing_usage) == ("ok", "", 1)


def test_a_request_past_the_limit_is_counted_without_its_prompt(canned, wire):
    canned.responses = [scripted(ASK)]
    with Run().listening() as run:
        read(httpx_whole, canned.url + CHAT, ASK | {"messages": [{"role": "user", "content": "a" * LIMIT}]})

    [start] = run.of(bus.LlmGenerationRequestEvent)
    assert (start.llm.model_id, list(start.prompt.messages), run.totals) == ("gpt-4o", [], (1, 10, 100))


@pytest.mark.parametrize(("library", "keyword"), [("httpx", "content"), ("requests", "data")])
def test_a_body_that_can_be_read_only_once_is_sent_whole(canned, wire, library, keyword):
    canned.responses = [scripted(ASK)]
    with Run().listening():
        pytest.importorskip(library).post(canned.url + CHAT, **{keyword: iter(in_pieces(json.dumps(ASK).encode()))})

    assert list(map(json.loads, canned.bodies)) == [ASK]


@for_each_library
def test_no_url_or_header_reaches_even_an_unmasked_recording(reader, canned, wire, tmp_path):
    sound, path = scripted(ASK), tmp_path / "run.jsonl"
    headers = sound.headers | {"set-cookie": "secret-cookie", "x-request-id": "secret-id"}
    canned.responses = [Response(sound.pieces, headers), Response([b""], headers, 401), None]
    url = canned.url.replace("//", "//secret-user:secret-word@") + f"/secret-tenant{CHAT}?key=secret-key"
    with Recorder(path, masking=bus.UNMASKED) as recorder, Run().listening(recorder) as run:
        for _ in range(3):
            outcome(reader, url, ASK)

    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["ok", "error", "error"]
    assert not [word for word in ("secret-", "127.0.0.1") if word in path.read_text()]
