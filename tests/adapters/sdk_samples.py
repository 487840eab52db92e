"""Replies in each API's wire format, and real SDK clients that a mock transport answers."""

import asyncio
import inspect
import json
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import openai

from eventbus import (
    ConversationMessageStreamChunkEvent,
    LlmGenerationResponseEvent,
    TokenUsage,
    register_event_listeners,
)

# The HTTP library of both SDKs: httpx2, or httpx in old releases.
http = getattr(openai._base_client, "httpx2", None) or openai._base_client.httpx

KEY = "key-" + "k" * 20
WORDS = ["Sunny ", "in ", "Bogotá ☀"]
TEXT = "".join(WORDS)
USAGE = TokenUsage(input_tokens=30, output_tokens=9, cached_tokens=12, cache_write_tokens=8, reasoning_tokens=4)
QUESTION = [{"role": "user", "content": "Weather?"}]
FRAGMENTS = ['{"city":', ' "Bogotá"}']


def sse(events, end=""):
    """One piece of bytes for each event."""
    named = [(f"event: {event['type']}\n" if "type" in event else "", event) for event in events]
    pieces = [f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n" for name, event in named]
    return [piece.encode() for piece in (*pieces, end) if piece]


CHAT_USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 9,
    "total_tokens": 39,
    "prompt_tokens_details": {"cached_tokens": 12, "cache_write_tokens": 8},
    "completion_tokens_details": {"reasoning_tokens": 4},
}
CHAT_HEAD = {"id": "reply-1", "created": 1, "model": "model-2026"}
DONE = "data: [DONE]\n\n"


def chat_chunk(delta, finish_reason=None, index=0):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return {**CHAT_HEAD, "object": "chat.completion.chunk", "choices": [choice]}


def chat_stream(words=WORDS, calls_tool=True):
    opening = {"index": 0, "id": "call-1", "type": "function", "function": {"name": "weather", "arguments": ""}}
    parts = [opening, *({"index": 0, "function": {"arguments": text}} for text in FRAGMENTS)] if calls_tool else []
    events = [
        chat_chunk({"role": "assistant", "content": ""}),
        *(chat_chunk({"content": word}) for word in words),
        *(chat_chunk({"tool_calls": [part]}) for part in parts),
        chat_chunk({}, "tool_calls" if calls_tool else "stop"),
        {**chat_chunk({}), "choices": [], "usage": CHAT_USAGE},
    ]
    return sse(events, DONE)


def chat_body(calls_tool=True, finish_reason=None):
    call = {"id": "call-1", "type": "function", "function": {"name": "weather", "arguments": "".join(FRAGMENTS)}}
    message = {"role": "assistant", "content": TEXT, "tool_calls": [call] if calls_tool else None}
    reason = finish_reason or ("tool_calls" if calls_tool else "stop")
    choices = [{"index": 0, "message": message, "finish_reason": reason}]
    return {**CHAT_HEAD, "object": "chat.completion", "choices": choices, "usage": CHAT_USAGE}


def responses_body(text=TEXT):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    call = {"type": "function_call", "id": "item-2", "call_id": "call-1", "name": "weather"}
    output = [
        {"type": "message", "id": "item-1", "role": "assistant", "status": "completed", "content": content},
        {**call, "arguments": "".join(FRAGMENTS)},
    ]
    usage = {
        "input_tokens": 30,
        "output_tokens": 9,
        "input_tokens_details": {"cached_tokens": 12, "cache_write_tokens": 8},
        "output_tokens_details": {"reasoning_tokens": 4},
    }
    head = {"id": "reply-1", "object": "response", "model": "model-2026"}
    return {**head, "status": "completed", "output": output, "usage": usage}


def responses_stream(words=WORDS):
    body = responses_body("".join(words))
    message, call = body["output"]
    in_text, in_call = (
        {"item_id": "item-1", "output_index": 0, "content_index": 0},
        {"item_id": "item-2", "output_index": 1},
    )
    events = [
        {"type": "response.created", "response": {**body, "status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**message, "content": []}},
        {"type": "response.content_part.added", **in_text, "part": {**message["content"][0], "text": ""}},
        *({"type": "response.output_text.delta", **in_text, "delta": word, "logprobs": []} for word in words),
        {"type": "response.output_item.added", "output_index": 1, "item": {**call, "arguments": ""}},
        *({"type": "response.function_call_arguments.delta", **in_call, "delta": text} for text in FRAGMENTS),
        {"type": "response.completed", "response": body},
    ]
    return sse({**event, "sequence_number": number} for number, event in enumerate(events))


def messages_body():
    call = {"type": "tool_use", "id": "call-1", "name": "weather", "input": {"city": "Bogotá"}}
    usage = {"input_tokens": 10, "cache_read_input_tokens": 12, "cache_creation_input_tokens": 8, "output_tokens": 9}
    return {
        "id": "reply-1",
        "type": "message",
        "role": "assistant",
        "model": "model-2026",
        "stop_reason": "tool_use",
        "content": [{"type": "text", "text": TEXT}, call],
        "usage": {**usage, "output_tokens_details": {"thinking_tokens": 4}},
    }


def messages_stream(words=WORDS):
    """Its input count grows on the way, and its last counts leave out the cache."""
    body = messages_body()
    first = {"input_tokens": 3, "cache_read_input_tokens": 12, "cache_creation_input_tokens": 8, "output_tokens": 1}
    last = {**body["usage"], "cache_read_input_tokens": None, "cache_creation_input_tokens": None}
    delta = {"type": "content_block_delta"}
    events = [
        {"type": "message_start", "message": {**body, "content": [], "stop_reason": None, "usage": first}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({**delta, "index": 0, "delta": {"type": "text_delta", "text": word}} for word in words),
        {"type": "content_block_stop", "index": 0},
        {"type": "ping"},
        {"type": "content_block_start", "index": 1, "content_block": {**body["content"][1], "input": {}}},
        *({**delta, "index": 1, "delta": {"type": "input_json_delta", "partial_json": text}} for text in FRAGMENTS),
        {"type": "content_block_stop", "index": 1},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": last},
        {"type": "message_stop"},
    ]
    return sse(events)


class Pieces(http.SyncByteStream, http.AsyncByteStream):
    """A body that arrives in pieces. A piece may be an exception to raise, or None to hang."""

    def __init__(self, pieces):
        self._pieces = pieces

    def __iter__(self):
        for piece in self._pieces:
            if isinstance(piece, type):
                raise piece("the connection broke")
            yield piece

    async def __aiter__(self):
        for piece in self:
            yield await asyncio.Future() if piece is None else piece


def respond(body, status=200, **headers):
    """A dict is a JSON body, and a list is the pieces of a stream."""
    content_type = "application/json" if isinstance(body, dict) else "text/event-stream"
    headers = {"content-type": content_type, **{name.replace("_", "-"): value for name, value in headers.items()}}
    pieces = [json.dumps(body).encode()] if isinstance(body, dict) else body
    return lambda: http.Response(status, headers=headers, stream=Pieces(pieces))


class Server:
    """Gives its replies in order, then repeats the last. Each is what `respond` takes or gives, or an error class."""

    def __init__(self, *replies):
        self._replies = replies
        self.requests = []

    def __call__(self, request):
        reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
        self.requests.append(request)
        if isinstance(reply, type):
            raise reply("no answer")
        return reply() if callable(reply) else respond(reply)()

    def http_client(self, is_async=False):
        return (http.AsyncClient if is_async else http.Client)(transport=http.MockTransport(self))


class Api(SimpleNamespace):
    def client(self, server, is_async=False, **options):
        options = {"api_key": KEY, "base_url": "http://127.0.0.1:9", "max_retries": 0, **options}
        if "open_telemetry" in inspect.signature(self.classes[0]).parameters:
            options.setdefault("open_telemetry", False)  # a global tracer provider would add a header
        return self.classes[is_async](http_client=server.http_client(is_async), **options)

    def create(self, client, **options):
        return self.resource(client).create(**{**self.request, **options})


CHAT = Api(
    name="openai_chat",
    sdk=openai,
    classes=(openai.OpenAI, openai.AsyncOpenAI),
    resource=lambda client: client.chat.completions,
    request={"model": "model", "messages": QUESTION},
    body=chat_body,
    stream=chat_stream,
    # How many events take a stream up to and including its first word.
    to_first_word=2,
    error_event=sse([{"error": {"message": "overloaded"}}]),
)
RESPONSES = Api(
    **{**vars(CHAT), "name": "openai_responses", "resource": lambda client: client.responses, "to_first_word": 4}
    | {"request": {"model": "model", "input": QUESTION}, "body": responses_body, "stream": responses_stream}
)
MESSAGES = Api(
    name="anthropic_messages",
    sdk=anthropic,
    classes=(anthropic.Anthropic, anthropic.AsyncAnthropic),
    resource=lambda client: client.messages,
    request={"model": "model", "messages": QUESTION, "max_tokens": 50},
    body=messages_body,
    stream=messages_stream,
    to_first_word=3,
    error_event=sse([{"type": "error", "error": {"type": "overloaded_error", "message": "overloaded"}}]),
)
APIS = {api.name: api for api in (CHAT, RESPONSES, MESSAGES)}


class Heard(list):
    def of(self, event_class):
        return [event for event in self if isinstance(event, event_class)]

    @property
    def chunks(self):
        return [event.chunk for event in self.of(ConversationMessageStreamChunkEvent)]

    @property
    def response(self):
        (only,) = self.of(LlmGenerationResponseEvent)
        return only


@contextmanager
def listening(*others):
    heard = Heard()
    with register_event_listeners([heard.append, *others], raise_errors=True):
        yield heard


# These let one coroutine drive a sync or an async client.


async def result(value):
    return await value if inspect.isawaitable(value) else value


async def read_all(items):
    return [item async for item in items] if hasattr(items, "__aiter__") else list(items)


async def read_some(stream, count):
    return [await anext(stream) if hasattr(stream, "__anext__") else next(stream) for _ in range(count)]


async def within(manager, use):
    if hasattr(manager, "__aenter__"):
        async with manager as entered:
            return await use(entered)
    with manager as entered:
        return await use(entered)
