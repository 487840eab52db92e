"""The stream parsers on seeded damage: the application gets its bytes, and the call ends once."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eventbus as bus
from tests.adapters.run import Run
from tests.ledger import Reply
from tests.ledger_vendors import aws_frame
from tests.wire.canned import ASK, ASK_STREAM, CHAT, scripted

httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.usefixtures("wire")
REPLY = Reply("Año nuevo 🌞 in Lima", [("lookup", {"city": "Lima"})])
APIS = {
    "chat": (CHAT, ASK_STREAM),
    "cohere": ("/v2/chat", ASK_STREAM),
    "ollama": ("/api/chat", ASK),
    "converse": ("/model/nova/converse-stream", {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}),
    "invoke": ("/model/anthropic.claude/invoke-with-response-stream", ASK | {"anthropic_version": "1", "model": None}),
}
KEYS = (
    "type delta message content text tool_calls function usage done error metadata messageStop contentBlockDelta "
    "contentBlockStart toolUse start input inputTokens billed_units eval_count bytes choices index cacheDetails"
).split()
LEAVES = st.none() | st.booleans() | st.integers() | st.sampled_from(["", "a", "content-delta", "message-end"])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
PLACES = st.lists(st.integers(0, 3000), max_size=8)
for_each_api = pytest.mark.parametrize("api", APIS)


def sound_pieces(api):
    return scripted(APIS[api][1], REPLY, api, APIS[api][0]).pieces


def heard(api, content, places=()):
    (path, body), places = APIS[api], [0, *sorted(places), None]
    pieces = (content[start:end] for start, end in pairwise(places))
    headers = scripted(body, REPLY, api, path).headers
    transport = httpx.MockTransport(lambda request: httpx.Response(200, headers=headers, content=pieces))
    with httpx.Client(transport=transport) as client, Run().listening() as run:
        assert client.post(f"http://127.0.0.1{path}", json=body).content == content
    assert len(run.of(bus.LlmGenerationRequestEvent)) == len(run.of(bus.LlmGenerationResponseEvent)) == 1
    return run


@for_each_api
@given(
    places=PLACES,
    line_end=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    start=st.sampled_from([b"", b"\xef\xbb\xbf", b": hi\n\n"]),
)
def test_any_cuts_and_line_ends_give_the_same_reply(api, places, line_end, start):
    content = b"".join(sound_pieces(api))
    if api in ("chat", "cohere"):  # the first event says nothing, so without it the mark stands before some text
        content = (start + b"".join(sound_pieces(api)[1:])).replace(b"\n", line_end)
    run = heard(api, content, places)

    reply = run.of(bus.LlmGenerationResponseEvent)[0].completion
    assert (str(reply), reply.message.tool_requests[0].args, run.totals) == (REPLY.text, {"city": "Lima"}, (1, 10, 100))


@for_each_api
@given(at=st.integers(0, 3000), size=st.integers(0, 40), noise=st.binary(max_size=20), places=PLACES)
def test_damaged_bytes_break_nothing(api, at, size, noise, places):
    content = b"".join(sound_pieces(api))
    at %= len(content)
    run = heard(api, content[:at] + noise + content[at + size :], places)

    if api in ("converse", "invoke"):  # checksums show any damage
        assert run.totals == (1, 10, 100) or run.stats.calls_missing_usage == 1


@for_each_api
@given(at=st.integers(0, 12), kind=st.sampled_from([*KEYS, "chunk"]), value=VALUES)
def test_an_event_of_any_shape_breaks_nothing(api, at, kind, value):
    text = json.dumps(value).encode()
    event = {"chat": b"data: %s\n\n" % text, "cohere": b"data: %s\n\n" % text, "ollama": text + b"\n"}.get(api)
    pieces = sound_pieces(api)
    heard(api, b"".join([*pieces[:at], event or aws_frame({kind: value}), *pieces[at:]]))
