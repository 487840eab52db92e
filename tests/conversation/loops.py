"""Tool loops as they are written by hand, with no span, on a transport that needs no server."""

import json

import pytest

httpx = pytest.importorskip("httpx")
URL = "https://api.openai.com/v1/chat/completions"
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def asks(name, call_id="call_1", **args):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result(text, call_id="call_1"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def offered(*names):
    return [{"type": "function", "function": {"name": name, "parameters": {}}} for name in names]


def _echo(request):
    message = json.loads(request.headers["x-reply"])
    return httpx.Response(200, json={"choices": [{"message": message, "finish_reason": "stop"}], "usage": USAGE})


_client = httpx.Client(transport=httpx.MockTransport(_echo))


def call(messages, reply, **fields):
    """Send a request that the model answers with `reply`, and return that."""
    body = {"model": "gpt-4o", "messages": messages, **fields}
    return _client.post(URL, json=body, headers={"x-reply": json.dumps(reply)}).json()["choices"][0]["message"]


def play(conversation, **fields):
    """Each assistant message is the reply to the messages before it."""
    for at, message in enumerate(conversation):
        if message["role"] == "assistant":
            call(conversation[:at], message, **fields)
