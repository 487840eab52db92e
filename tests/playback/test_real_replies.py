"""Each real reply that generates text is recorded, and then plays through its own client with nothing lost."""

import base64
import json
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import eventbus as bus
from eventbus.testing import capture_events, playback
from tests.playback.asking import httpx

FOLDER = Path(os.environ.get("EVENTBUS_TEST_RECORDINGS") or "")
ASK = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
REQUESTS = {
    "openai_chat": ("https://api.openai.com/v1/chat/completions", ASK),
    "openai_responses": ("https://api.openai.com/v1/responses", {"model": "m", "input": "hi"}),
    "anthropic": ("https://api.anthropic.com/v1/messages", ASK),
}


def rows():
    if not (FOLDER / "wire.jsonl").is_file():
        return [
            pytest.param(None, marks=pytest.mark.skip(reason="EVENTBUS_TEST_RECORDINGS names no folder of recordings"))
        ]
    found = [json.loads(line) for line in (FOLDER / "wire.jsonl").read_text("utf-8").splitlines()]
    for entry in json.loads((FOLDER / "manifest.json").read_text("utf-8"))["recordings"]:
        url, request = next(REQUESTS[api] for api in REQUESTS if entry["api"].startswith(api))
        headers = {"content-type": "text/event-stream" if entry["stream"] else "application/json"}
        reply = (FOLDER / entry["file"]).read_text("utf-8")
        found.append({"url": url, "request": request | {"stream": entry["stream"]}, "headers": headers, "reply": reply})
    # The demo server only echoes its request.
    return [
        pytest.param(row, id=str(at))
        for at, row in enumerate(found)
        if not re.search("embed|demo-endpoints", row["url"])
    ]


def by_openai(url, path, request):
    with pytest.importorskip("openai").OpenAI(base_url=url, api_key="none") as sdk:
        is_streamed, others = bool(request.get("stream")), {"model": "m", "extra_body": request}
        if path.endswith("/responses"):
            reply = sdk.responses.create(stream=is_streamed, **others)
            return (list(reply)[-1].response if is_streamed else reply).output_text
        reply = sdk.chat.completions.create(messages=[], stream=is_streamed, **others)
        said = [each.delta for chunk in reply for each in chunk.choices] if is_streamed else [reply.choices[0].message]
        return "".join(str(bus.Message(each.content or "")) for each in said)


def by_anthropic(url, path, request):
    with pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="none") as sdk:
        if not request.get("stream"):
            reply = sdk.messages.create(**ASK)
        else:
            with sdk.messages.stream(**ASK) as stream:
                reply = stream.get_final_message()
        return "".join(block.text for block in reply.content if block.type == "text")


def by_genai(url, path, request):
    genai = pytest.importorskip("google.genai")
    with genai.Client(vertexai=False, api_key="none", http_options={"base_url": url}) as sdk:
        ask = {"model": "m", "contents": "hi"}
        pieces = (
            sdk.models.generate_content_stream(**ask) if ":stream" in path else [sdk.models.generate_content(**ask)]
        )
        return "".join(part.text or "" for piece in pieces for part in piece.parts if not part.thought)


def by_cohere(url, path, request):
    sdk, ask = pytest.importorskip("cohere").ClientV2("none", base_url=url), {"model": "m", "messages": ASK["messages"]}
    if request.get("stream"):
        parts = [event.delta.message.content for event in sdk.chat_stream(**ask) if event.type == "content-delta"]
    else:
        parts = sdk.chat(**ask).message.content or ()
    return "".join(getattr(part, "text", None) or "" for part in parts)


def by_ollama(url, path, request):
    sdk, is_streamed = pytest.importorskip("ollama").Client(url), request["stream"]
    reply = (
        sdk.chat("m", ASK["messages"], stream=is_streamed)
        if "chat" in path
        else sdk.generate("m", "hi", stream=is_streamed)
    )
    return "".join(
        each.get("response") or each.get("message", {}).get("content", "")
        for each in (reply if is_streamed else [reply])
    )


def by_boto3(url, path, request):
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    sdk = pytest.importorskip("boto3").client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    _, model, method = path[1:].split("/")
    ask = {"modelId": unquote(model), "messages": [{"role": "user", "content": [{"text": "hi"}]}]}
    if method == "converse":
        return "".join(block.get("text", "") for block in sdk.converse(**ask)["output"]["message"]["content"])
    if method == "converse-stream":
        deltas = [
            each["contentBlockDelta"]["delta"]
            for each in sdk.converse_stream(**ask)["stream"]
            if "contentBlockDelta" in each
        ]
        return "".join(delta.get("text", "") for delta in deltas)
    ask = {"modelId": unquote(model), "body": json.dumps(request)}
    if method == "invoke":
        body = json.load(sdk.invoke_model(**ask)["body"])
        parts = body.get("content") or body.get("output", {}).get("message", {}).get("content") or [body]
    else:
        chunks = [json.loads(each["chunk"]["bytes"]) for each in sdk.invoke_model_with_response_stream(**ask)["body"]]
        parts = [chunk.get("delta", chunk) for chunk in chunks]
    return "".join(part.get("outputText") or part.get("text", "") for part in parts)


CLIENTS = {"^/model/": by_boto3, "/v1/messages": by_anthropic, "enerateContent": by_genai, "/v2/chat$": by_cohere}
CLIENTS |= {"^/api/(chat|generate)": by_ollama, "": by_openai}


def essence(end, body):
    """An id that the provider did not give is made anew each time."""
    reply = end.completion
    calls = [
        (call.name, call.args, call.tool_request_id.encode() in body and call.tool_request_id)
        for call in reply.message.tool_requests
    ]
    return end.outcome, str(reply), calls, reply.reasoning, reply.token_usage, reply.reported_cost


@pytest.mark.parametrize("row", rows())
def test_a_real_reply_plays_through_its_client(row, ledger, recording, path):
    body = row["reply"].encode() if "reply" in row else base64.b64decode(row["reply_base64"])
    mock = httpx.MockTransport(lambda request: httpx.Response(200, headers=row["headers"], content=body))
    with recording(bus.UNMASKED), capture_events() as live, httpx.Client(transport=mock) as recorded_by:
        recorded_by.post(row["url"], json=row["request"])
    route = urlsplit(row["url"]).path
    ask = next(client for pattern, client in CLIENTS.items() if re.search(pattern, route))
    with playback(path, match="order"), capture_events() as played:
        text = ask(ledger.url, route, row["request"])
    expected = essence(live.one(bus.LlmGenerationResponseEvent), body)
    assert essence(played.one(bus.LlmGenerationResponseEvent), body) == expected
    assert (text, ledger.requests) == (expected[1], []) and (expected[1] or expected[2] or expected[3])
