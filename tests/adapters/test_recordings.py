"""Replies recorded from the real services give the figures in their manifest, however they arrive."""

import asyncio
import gzip
import json
import os
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus.integrations import instrument
from tests.adapters import sdk_samples as samples
from tests.adapters.sdk_samples import APIS, Server, listening, read_all, respond, result, within

FOLDER = Path(os.environ.get("EVENTBUS_TEST_RECORDINGS") or "")
MANIFEST = FOLDER / "manifest.json"
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="EVENTBUS_TEST_RECORDINGS names no folder of recordings"))
RECORDINGS = (
    [pytest.param(entry, id=entry["file"]) for entry in json.loads(MANIFEST.read_text("utf-8"))["recordings"]]
    if MANIFEST.is_file()
    else [ABSENT]
)
ENCODINGS = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}


async def through_the_sdk(resource, request):
    reply = await result(resource.create(**request))
    return await read_all(reply) if request["stream"] else reply


async def as_bytes(resource, request):
    await within(resource.with_streaming_response.create(**request), lambda reply: read_all(reply.iter_bytes()))


def replay(api, pieces, *, is_stream, encoding="identity", read=through_the_sdk, is_async=False):
    content_type = "text/event-stream" if is_stream else "application/json"
    client = api.client(Server(respond(pieces, content_type=content_type, content_encoding=encoding)), is_async)
    with instrument(client), listening() as heard:
        asyncio.run(read(api.resource(client), {**api.request, "stream": is_stream}))
    assert heard.response.outcome == "ok"
    assert "".join(heard.chunks) == (str(heard.response.completion) if is_stream else "")
    return heard.response.completion


def expected_figures(recording, body):
    expected = dict(recording["expected"])
    if expected["finish_reason"] == "completed" and expected["tool_call_names"]:  # the manifest has the raw status
        expected["finish_reason"] = "tool_calls"
    if summed := expected.pop("summed_over_iterations", None):
        writes = sum(part["cache_creation_input_tokens"] for part in json.loads(body)["usage"]["iterations"])
        expected.update(summed, cache_write_tokens=writes)
    return expected


def figures(completion):
    counts = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")
    return {
        **{name: getattr(completion.token_usage, name, None) for name in counts},
        "tool_call_names": [request.name for request in completion.message.tool_requests],
        "server_tool_names": [request.name for request in completion.hosted_tool_calls or ()],
        "finish_reason": completion.finish_reason,
        "final_text": str(completion),
    }


@pytest.mark.parametrize("recording", RECORDINGS)
@pytest.mark.parametrize("read", [through_the_sdk, as_bytes])
@pytest.mark.parametrize(
    ("encoding", "size", "is_async"),
    [("identity", 10**9, False), ("identity", 1, False), ("gzip", 1, True), ("deflate", 97, False)],
)
def test_a_recording_gives_its_figures(recording, read, encoding, size, is_async):
    body = (FOLDER / recording["file"]).read_bytes()
    sent = ENCODINGS[encoding](body)
    pieces = [sent[start : start + size] for start in range(0, len(sent), size)]
    api = APIS[recording["api"]]
    completion = replay(api, pieces, is_stream=recording["stream"], encoding=encoding, read=read, is_async=is_async)
    assert figures(completion) == expected_figures(recording, body)
    assert completion.model_id == recording["model"]
    assert all("arguments" not in request.args for request in completion.message.tool_requests)


@settings(max_examples=60)
@given(
    st.sampled_from(list(APIS.values())),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from(list(ENCODINGS)),
    st.data(),
)
def test_neither_line_ends_nor_splits_change_what_is_read(api, line_end, encoding, data):
    # A comment, and an event whose data takes two lines.
    body = b": keep-alive\n\n" + b"".join(api.stream()).replace(b'data: {"', b'data: {\ndata: "')
    sent = ENCODINGS[encoding](body.replace(b"\n", line_end))
    cuts = sorted(data.draw(st.sets(st.integers(2, len(sent) - 1), max_size=200)))
    pieces = [sent[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    completion = replay(api, pieces, is_stream=True, encoding=encoding, read=as_bytes)
    assert (str(completion), completion.token_usage) == (samples.TEXT, samples.USAGE)
