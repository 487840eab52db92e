"""What a format's writer spells, its reader reads back the same, wherever the bytes are split."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eventbus as bus
from eventbus import LlmCompletion, Message, TokenUsage, ToolRequest
from eventbus.testing import capture_events, scripted_models
from tests.playback.asking import client, httpx

TURNS = [{"role": "user", "content": "hi"}]
CHAT, STREAM = {"model": "m", "messages": TURNS}, {"stream": True}
BLOCKS, PARTS = (
    {"messages": [{"role": "user", "content": [{"text": "hi"}]}]},
    {"contents": [{"parts": [{"text": "hi"}]}]},
)
CLAUDE, INVOKE, INVOKE_STREAM = (
    {"anthropic_version": "1", "messages": TURNS},
    "/model/m/invoke",
    "/model/m/invoke-with-response-stream",
)
# The path and the body of a whole request and of a streamed one, and what the format cannot carry.
FORMATS = {
    "chat": (("/v1/chat/completions", CHAT), ("/v1/chat/completions", CHAT | STREAM), ""),
    "completions": (
        ("/v1/completions", {"model": "m", "prompt": "hi"}),
        ("/v1/completions", {"model": "m", "prompt": "hi"} | STREAM),
        "calls reasoning",
    ),
    "responses": (
        ("/v1/responses", {"model": "m", "input": "hi"}),
        ("/v1/responses", {"model": "m", "input": "hi"} | STREAM),
        "",
    ),
    "messages": (("/v1/messages", CHAT), ("/v1/messages", CHAT | STREAM), ""),
    "gemini": (
        ("/v1beta/models/m:generateContent", PARTS),
        ("/v1beta/models/m:streamGenerateContent?alt=sse", PARTS),
        "written",
    ),
    "converse": (("/model/m/converse", BLOCKS), ("/model/m/converse-stream", BLOCKS), "thought"),
    "invoke-claude": ((INVOKE, CLAUDE), (INVOKE_STREAM, CLAUDE), ""),
    "invoke-nova": (
        (INVOKE, BLOCKS | {"schemaVersion": "1"}),
        (INVOKE_STREAM, BLOCKS | {"schemaVersion": "1"}),
        "thought",
    ),
    "invoke-chat": ((INVOKE, CHAT), (INVOKE_STREAM, CHAT), ""),
    "invoke-text": ((INVOKE, {"prompt": "hi"}), (INVOKE_STREAM, {"prompt": "hi"}), "calls reasoning thought"),
    "cohere": (("/v2/chat", CHAT), ("/v2/chat", CHAT | STREAM), "cached written thought"),
    "ollama": (("/api/chat", CHAT | {"stream": False}), ("/api/chat", CHAT), "cached written thought"),
}
TEXT = st.text(max_size=12)
VALUES = st.one_of(st.integers(-9, 9), TEXT, st.none(), st.lists(st.booleans(), max_size=2))
CALLS = st.lists(st.tuples(st.sampled_from(["a", "b_c"]), st.dictionaries(TEXT, VALUES, max_size=2)), max_size=3)
COUNTS = st.tuples(*[st.integers(1, 999)] * 5)


@pytest.fixture(scope="module", autouse=True)
def _patched_once():
    with bus.instrument(libraries="all"):
        yield


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=12)
@given(text=TEXT, reasoning=TEXT, calls=CALLS, counts=COUNTS, size=st.integers(1, 200))
def test_what_is_written_reads_back_the_same(name, is_streamed, text, reasoning, calls, counts, size):
    (path, body), lacks = FORMATS[name][is_streamed], FORMATS[name][2].split()
    parts = {
        part: None if part in lacks else count
        for part, count in zip(("cached", "written", "thought"), counts, strict=False)
    }
    usage = TokenUsage(2000 + counts[3], 1000 + counts[4], *parts.values())
    requests = [ToolRequest(*call, f"call_{at}") for at, call in enumerate(calls) if "calls" not in lacks]
    reply = LlmCompletion(
        Message(text, "assistant", requests), usage, reasoning=None if "reasoning" in lacks else reasoning or None
    )
    with scripted_models([reply]):
        answer = client().post(f"http://127.0.0.1:9{path}", json=body)

    # Outside the block, so that only the bytes can tell the reader anything.
    def serve(request):
        pieces = (answer.content[at : at + size] for at in range(0, len(answer.content), size))
        return httpx.Response(200, headers=answer.headers, content=pieces)

    with capture_events() as events, httpx.Client(transport=httpx.MockTransport(serve)) as other:
        other.post(f"http://127.0.0.1:9{path}", json=body)
    end = events.one(bus.LlmGenerationResponseEvent)
    assert (end.outcome, end.completion.message, end.completion.reasoning) == ("ok", reply.message, reply.reasoning)
    assert end.completion.token_usage == usage
