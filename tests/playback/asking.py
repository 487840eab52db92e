"""A small application on plain httpx. Its server is a ledger, which shows whether anything was sent."""

import functools
import json

import pytest

import eventbus as bus

httpx = pytest.importorskip("httpx")


@functools.cache
def client():
    return httpx.Client()


def post(url, *messages, **options):
    turns = [each if isinstance(each, dict) else {"role": "user", "content": each} for each in messages]
    return client().post(f"{url}/v1/chat/completions", json={"model": "gpt-4o", "messages": turns, **options})


def ask(url, *messages):
    return post(url, *messages).raise_for_status().json()["choices"][0]["message"]["content"]


def embed(url, *texts, **options):
    reply = client().post(f"{url}/v1/embeddings", json={"model": "text-embedding-3-small", "input": texts, **options})
    return [each["embedding"] for each in reply.json()["data"]]


def agent(url, question, tools, name="agent"):
    """Asks, runs the tools that the model asks for, and repeats."""
    messages = [{"role": "user", "content": question}]
    with bus.agent_span(name):
        while (said := post(url, *messages).json()["choices"][0]["message"]).get("tool_calls"):
            messages.append(said)
            for call in said["tool_calls"]:
                try:
                    result = tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                except LookupError as error:
                    result = repr(error)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
        return said["content"]
