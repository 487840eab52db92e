"""A recorded reply comes back as its provider can take it again, whole or streamed."""

import base64
import json
import os
import re
from pathlib import Path

import attrs
import pytest

import eventbus as bus
from eventbus.testing import capture_events, playback, scripted_models
from tests.ledger_vendors import aws_frame
from tests.playback.asking import client, httpx

TURNS = [{"role": "user", "content": "hi"}]
ASK = {"model": "m", "messages": TURNS}
CITED = {"type": "char_location", "cited_text": "Sunny", "document_index": 0}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{ "a":null,\n"b":"é" }'}}
ARGS = {"a": None, "b": "é"}
# A path, a request, where a whole reply has what a later request takes back, and a sample of that.
FORMATS = {
    "messages": (
        "/v1/messages",
        ASK,
        "content",
        [
            {"type": "compaction", "content": "So far", "encrypted_content": "E0"},
            {"type": "thinking", "thinking": "First, look.", "signature": "S1"},
            {"type": "redacted_thinking", "data": "R1"},
            {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}},
            {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [{"encrypted_content": "E1"}]},
            {"type": "text", "text": "It is "},
            {"type": "text", "text": "sunny.", "citations": [CITED, CITED]},
            {"type": "thinking", "thinking": "", "signature": "S2"},
            {"type": "tool_use", "id": "c1", "name": "f", "input": ARGS},
        ],
    ),
    "converse": (
        "/model/m/converse",
        {"messages": [{"role": "user", "content": [{"text": "hi"}]}]},
        "output.message.content",
        [
            {"reasoningContent": {"reasoningText": {"text": "First, look.", "signature": "S1"}}},
            {"reasoningContent": {"redactedContent": "UjE="}},
            {"toolUse": {"toolUseId": "s1", "name": "nova_grounding", "type": "server_tool_use", "input": {"q": 1}}},
            {"toolResult": {"toolUseId": "s1", "content": [{"text": "Sunny"}]}},
            {"text": "It is "},
            {"citationsContent": {"citations": [{"title": "Sky"}], "content": [{"text": "sunny."}]}},
            {"toolUse": {"toolUseId": "c1", "name": "f", "input": ARGS}},
        ],
    ),
    "gemini": (
        "/v1beta/models/m:generateContent",
        {"contents": [{"parts": [{"text": "hi"}]}]},
        "candidates.0.content.parts",
        [
            {"text": "First, look.", "thought": True},
            {"text": "It is "},
            {"text": "sunny.", "thoughtSignature": "S1"},
            {"functionCall": {"name": "f", "args": ARGS}, "thoughtSignature": "S2"},
            {"functionCall": {"name": "f", "args": {}}},
            {"text": "", "thoughtSignature": "S3"},
        ],
    ),
    "interactions": (
        "/v1beta/interactions",
        {"model": "m", "input": "hi"},
        "steps",
        [
            {"type": "thought", "signature": "S1", "summary": [{"type": "text", "text": "First, look."}]},
            {"type": "model_output", "content": [{"type": "text", "text": "It is sunny."}]},
            {"type": "function_call", "id": "c1", "name": "f", "arguments": ARGS},
        ],
    ),
    "responses": (
        "/v1/responses",
        {"model": "m", "input": "hi"},
        "output",
        [
            {"type": "reasoning", "id": "rs_1", "encrypted_content": "E1", "summary": []},
            {"type": "reasoning", "id": "rs_2", "summary": [{"type": "summary_text", "text": "First, look."}] * 2},
            {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}},
            {
                "type": "message",
                "id": "msg_1",
                "role": "assistant",
                "phase": "commentary",
                "content": [{"type": "output_text", "text": "It is sunny.", "annotations": []}],
            },
            {"type": "function_call", "id": "fc_1", "call_id": "c1", **CALL["function"]},
        ],
    ),
    "chat": (
        "/v1/chat/completions",
        ASK,
        "choices.0.message",
        {
            "role": "assistant",
            "content": "It is sunny.",
            "reasoning": "First, look.",
            "reasoning_details": [{"type": "reasoning.text", "text": "First, look.", "signature": "S1", "index": 0}],
            "tool_calls": [
                CALL | {"extra_content": {"google": {"thought_signature": "S2"}}},
                {"id": "c2", "type": "custom", "custom": {"name": "sh", "input": "ls -l"}},
            ],
        },
    ),
    "mistral": (
        "/v1/chat/completions",
        ASK,
        "choices.0.message",
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "First, look."}], "signature": "S1"},
                {"type": "text", "text": "It is sunny."},
            ],
        },
    ),
    "cohere": (
        "/v2/chat",
        ASK,
        "message",
        {
            "role": "assistant",
            "content": [{"type": "text", "text": "It is sunny."}],
            "tool_plan": "First, look.",
            "citations": [{"start": 0, "end": 2, "text": "It"}, {"start": 3, "end": 5, "text": "is"}],
            "tool_calls": [CALL],
        },
    ),
}
ENDINGS = {"id": "r1", "status": "completed", "stop_reason": "end_turn", "stopReason": "end_turn"}


@pytest.fixture(scope="module", autouse=True)
def _patched_once():
    with bus.instrument(libraries=["http"]):
        yield


def body_with(place, value):
    for name in reversed(place.split(".")):
        value = [value] if name == "0" else {name: value}
    return ENDINGS | value


def at(place, body):
    for name in place.split("."):
        body = body[0 if name == "0" else name]
    return body


def streamed(path, request):
    if path.endswith(("converse", ":generateContent")):
        return path.replace("converse", "converse-stream").replace(":g", ":streamG") + "?alt=sse", request
    return path, request | {"stream": True}


def heard(path, request, **response):
    mock = httpx.MockTransport(lambda request: httpx.Response(200, **response))
    with capture_events() as events, httpx.Client(transport=mock) as sender:
        sender.post(f"http://127.0.0.1:9{path}", json=request)
    return events.one(bus.LlmGenerationResponseEvent).completion


def written(reply, path, request):
    with scripted_models([reply]):
        return client().post(f"http://127.0.0.1:9{path}", json=request)


def played(recording, file, masking, path, request, **response):
    with recording(masking, ["http"]):
        heard(path, request, **response)
    with playback(file, match="order"):
        return client().post(f"http://127.0.0.1:9{path}", json=request)


@pytest.mark.parametrize("name", FORMATS)
def test_every_part_survives_a_recording_and_a_stream(name, recording, path):
    route, request, place, said = FORMATS[name]
    answer = played(recording, path, bus.UNMASKED, route, request, json=body_with(place, said))
    assert at(place, answer.json()) == said

    stream = written(heard(route, request, json=answer.json()), *streamed(route, request))
    reply = heard(*streamed(route, request), headers=stream.headers, content=stream.content)
    assert at(place, written(reply, route, request).json()) == said
    assert (str(reply), reply.reasoning[:12]) == ("It is sunny.", "First, look.")


@pytest.mark.parametrize("name", FORMATS)
def test_text_is_kept_once_and_a_plain_reply_needs_nothing_more(name):
    route, request, place, said = FORMATS[name]
    kept = json.dumps(heard(route, request, json=body_with(place, said)).provider_reply)
    assert "sunny" not in kept and "look" not in kept

    plain = bus.LlmCompletion(bus.Message("Hi there", "assistant", [bus.ToolRequest("f", ARGS)]))
    for ask in ((route, request), streamed(route, request)):
        answer = written(plain, *ask)
        assert heard(*ask, headers=answer.headers, content=answer.content).provider_reply is None


@pytest.mark.parametrize(
    ("masking", "thought"),
    [
        (bus.REDACTED, "Mail a@b.example now"),
        (bus.REDACTED, "Mail anna@bbb.example now"),  # as long as its marker
        (bus.UNMASKED.derive(secrets=["S1S1S1S1"]), "Look"),
    ],
)
def test_a_redacted_reply_is_not_passed_off_as_signed(masking, thought, recording, path):
    blocks = [{"type": "thinking", "thinking": thought, "signature": "S1S1S1S1"}, {"type": "text", "text": "Hi"}]
    answer = played(recording, path, masking, "/v1/messages", ASK, json=body_with("content", blocks))

    assert [block.get("signature") for block in answer.json()["content"]] == ["", None]


def test_a_marker_that_the_model_wrote_is_no_redaction(recording, path):
    blocks = [{"type": "thinking", "thinking": "It says [REDACTED:email]", "signature": "S1"}]
    answer = played(recording, path, bus.UNMASKED, "/v1/messages", ASK, json=body_with("content", blocks))

    assert answer.json()["content"] == blocks


def test_an_edited_reply_or_another_format_gets_the_plain_fields():
    route, request, place, said = FORMATS["messages"]
    reply = heard(route, request, json=body_with(place, said))

    edited = attrs.evolve(reply, message=bus.Message("It is sunny. Or not.", "assistant"), reasoning=None)
    assert written(edited, route, request).json()["content"] == [{"type": "text", "text": "It is sunny. Or not."}]
    assert written(reply, "/v1/chat/completions", ASK).json()["choices"][0]["message"]["content"] == "It is sunny."


def test_anthropics_own_client_rebuilds_the_streamed_blocks():
    route, request, place, said = FORMATS["messages"]
    sdk = pytest.importorskip("anthropic").Anthropic(base_url="http://127.0.0.1:9", api_key="none")
    reply = heard(route, request, json=body_with(place, said))
    with scripted_models([reply]), sdk.beta.messages.stream(max_tokens=9, **ASK) as stream:
        blocks = stream.get_final_message().content

    assert [block.to_dict(warnings=False) for block in blocks] == said


def test_openais_own_client_rebuilds_the_streamed_items():
    route, request, place, said = FORMATS["responses"]
    sdk = pytest.importorskip("openai").OpenAI(base_url="http://127.0.0.1:9/v1", api_key="none")
    with (
        scripted_models([heard(route, request, json=body_with(place, said))]),
        sdk.responses.stream(**request) as stream,
    ):
        items = [event.item.to_dict() for event in stream if event.type == "response.output_item.done"]

    assert items == said


def test_googles_own_client_reads_an_interaction():
    route, request, place, said = FORMATS["interactions"]
    genai = pytest.importorskip("google.genai")
    sdk = genai.Client(vertexai=False, api_key="none", http_options={"base_url": "http://127.0.0.1:9"})
    with scripted_models([heard(route, request, json=body_with(place, said))] * 2):
        steps = sdk.interactions.create(**request).steps
        deltas = [each.delta for each in sdk.interactions.create(**request, stream=True) if hasattr(each, "delta")]

    assert (steps[0].signature, steps[1].content[0].text, steps[2].arguments) == ("S1", "It is sunny.", ARGS)
    assert (deltas[1].signature, json.loads(deltas[-1].arguments)) == ("S1", ARGS)


def test_reasoning_that_a_router_streams_in_pieces_is_one_signed_item():
    detail = {"type": "reasoning.text", "index": 0}
    details = [detail | {"text": "First, "}, detail | {"text": "look."}, detail | {"signature": "S1"}]
    details.append({"type": "reasoning.encrypted", "data": "E1", "index": 1})
    deltas = [{"reasoning": each.get("text"), "reasoning_details": [each]} for each in details]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {"content": "Hi"}, "finish_reason": "stop"}]
    content = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    reply = heard(*streamed("/v1/chat/completions", ASK), content=content.encode())

    message = written(reply, "/v1/chat/completions", ASK).json()["choices"][0]["message"]
    assert message["reasoning_details"] == [detail | {"text": "First, look.", "signature": "S1"}, details[-1]]
    assert (message["reasoning"], "reasoning_content" in message) == ("First, look.", False)


def test_a_stream_that_never_says_where_its_text_belongs_loses_none():
    route, request, place, _ = FORMATS["converse"]
    deltas = [{"reasoningContent": {"signature": "S1"}}, {"text": "Hi"}]
    events = [{"contentBlockDelta": {"contentBlockIndex": n, "delta": delta}} for n, delta in enumerate(deltas)]
    reply = heard(*streamed(route, request), content=b"".join(map(aws_frame, [*events, {"metadata": {}}])))

    assert at(place, written(reply, route, request).json()) == [{"text": "Hi"}]


def test_every_real_signature_survives(recording, tmp_path):
    folder = Path(os.environ.get("EVENTBUS_TEST_RECORDINGS") or pytest.skip("EVENTBUS_TEST_RECORDINGS names no folder"))
    lines = [line for name in ("wire", "tool-loops") for line in (folder / f"{name}.jsonl").read_bytes().splitlines()]
    rows = [each for row in map(json.loads, lines) for each in row.get("exchanges", [row])]
    for file in folder.glob("anthropic_*thinking*"):
        request = ASK | {"stream": file.suffix == ".sse"}
        rows.append({"url": "/v1/messages", "request": request, "headers": {}, "reply": file.read_text("utf-8")})
    signature = re.compile(rb'"(?:\w*[sS]ignature|encrypted_content)": ?"([^"]+)"')
    signed = []
    for row in rows:
        content = row["reply"].encode() if "reply" in row else base64.b64decode(row["reply_base64"])
        if signatures := signature.findall(content):
            signed.append((httpx.URL(row["url"]).raw_path.decode(), row, content, signatures))

    with recording(bus.UNMASKED, ["http"]):
        for route, row, content, _ in signed:
            heard(route, row["request"], headers=row["headers"], content=content)
    with playback(tmp_path / "run.jsonl", match="order"):
        for route, row, _, signatures in signed:
            answer = client().post(f"http://127.0.0.1:9{route}", json=row["request"])
            assert signature.findall(answer.content) == signatures, row["url"]
    assert len(signed) >= 19
