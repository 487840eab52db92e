"""How each API spells a scripted reply: as one body, and as the events of a stream.

Ids derive from the request's bytes, so that two equal runs send equal requests.
"""

import base64
import json
import struct
import zlib

VECTOR = [0.25, 0.5, 0.75]


def error_body(status, message):
    return {"type": "error", "error": {"code": status, "message": message, "type": "api_error", "status": "UNKNOWN"}}


def reply_id(prefix, request, index=0):
    return f"{prefix}_{zlib.crc32(request.body):08x}{index}"


def tool_calls_of(request, reply):
    return [(reply_id("call", request, index), name, args) for index, (name, args) in enumerate(reply.tool_calls)]


def chat(request, reply):
    head = {"id": reply_id("chatcmpl", request), "created": 1, "model": reply.model or request.model}
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for call_id, name, args in tool_calls_of(request, reply)
    ]
    usage = {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
    finish = "tool_calls" if calls else "stop"
    message = {"role": "assistant", "content": reply.content or None} | ({"tool_calls": calls} if calls else {})
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    whole = head | {"object": "chat.completion", "choices": choices, "usage": usage}

    head["object"] = "chat.completion.chunk"
    deltas = [{"role": "assistant", "content": ""}, *({"content": piece} for piece in reply.pieces)]
    deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(calls)]
    events = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    if (request.json.get("stream_options") or {}).get("include_usage"):  # as OpenAI: only when asked
        events.append(head | {"choices": [], "usage": usage})
    elif request.headers.get("user-agent", "").startswith("Groq"):  # these two send it unasked, each in its own place
        events[-1]["x_groq"] = {"id": "req_1", "usage": usage}
    elif request.headers.get("user-agent", "").startswith("mistral"):
        events[-1]["usage"] = usage
    return whole, [*events, "[DONE]"]


def responses(request, reply):
    part = {"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}
    message = {"type": "message", "id": reply_id("msg", request), "role": "assistant", "content": [part]}
    items = [message] if reply.content else []
    for call_id, name, args in tool_calls_of(request, reply):
        call = {"id": f"fc_{call_id}", "call_id": call_id, "name": name, "arguments": json.dumps(args)}
        items.append(call | {"type": "function_call"})
    items = [item | {"status": "completed"} for item in items]
    head = {
        "id": reply_id("resp", request),
        "object": "response",
        "created_at": 1,
        "model": reply.model or request.model,
    }
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None}
    usage = {
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
    whole = head | {"status": "completed", "output": items, "usage": usage}

    events = [("created", {"response": head | {"status": "in_progress", "output": [], "usage": None}})]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        empty = {"content": []} if item["type"] == "message" else {"arguments": ""}
        events.append(("output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}))
        if item["type"] == "message":
            at["content_index"] = 0
            events.append(("content_part.added", at | {"part": part | {"text": ""}}))
            events += [("output_text.delta", at | {"delta": piece, "logprobs": []}) for piece in reply.pieces]
            events.append(("output_text.done", at | {"text": reply.content, "logprobs": []}))
            events.append(("content_part.done", at | {"part": part}))
        else:
            events.append(("function_call_arguments.delta", at | {"delta": item["arguments"]}))
            events.append(("function_call_arguments.done", at | {"name": item["name"], "arguments": item["arguments"]}))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append(("completed", {"response": whole}))
    return whole, [{"type": f"response.{kind}", "sequence_number": n} | data for n, (kind, data) in enumerate(events)]


def embeddings(request, reply):
    inputs = request.json["input"]
    count = len(inputs) if isinstance(inputs, list) and not isinstance(inputs[0], int) else 1
    is_packed = request.json.get("encoding_format") == "base64"
    vector = base64.b64encode(struct.pack("<3f", *VECTOR)).decode() if is_packed else VECTOR
    data = [{"object": "embedding", "index": index, "embedding": vector} for index in range(count)]
    usage = {"prompt_tokens": reply.input_tokens, "total_tokens": reply.input_tokens}
    return {"object": "list", "model": reply.model or request.model, "data": data, "usage": usage}, []


def messages(request, reply):
    blocks = [{"type": "text", "text": reply.content}] if reply.content else []
    blocks += [
        {"type": "tool_use", "id": i, "name": name, "input": args} for i, name, args in tool_calls_of(request, reply)
    ]
    usage = {
        "input_tokens": reply.input_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.output_tokens,
    }
    stop = {"stop_reason": "tool_use" if reply.tool_calls else "end_turn", "stop_sequence": None}
    head = {
        "id": reply_id("msg", request),
        "type": "message",
        "role": "assistant",
        "model": reply.model or request.model,
    }

    opening = head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": opening}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": piece} for piece in reply.pieces]
        else:
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": reply.output_tokens}})
    return head | stop | {"content": blocks, "usage": usage}, [*events, {"type": "message_stop"}]


def gemini(request, reply):
    def body(parts, usage, **finish):
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}} | finish
        head = {"modelVersion": reply.model or request.model, "responseId": reply_id("reply", request)}
        return head | {"candidates": [candidate], "usageMetadata": usage}

    so_far = {"promptTokenCount": reply.input_tokens, "totalTokenCount": reply.input_tokens}
    usage = so_far | {
        "candidatesTokenCount": reply.output_tokens - reply.reasoning_tokens,
        "totalTokenCount": reply.input_tokens + reply.output_tokens,
    }
    optional = {"thoughtsTokenCount": reply.reasoning_tokens, "cachedContentTokenCount": reply.cached_tokens}
    usage |= {name: count for name, count in optional.items() if count}
    calls = [{"functionCall": {"id": i, "name": name, "args": args}} for i, name, args in tool_calls_of(request, reply)]
    whole = body([{"text": reply.content}] * bool(reply.content) + calls, usage, finishReason="STOP")
    *first, last = [[{"text": piece}] for piece in reply.pieces] + [calls] * bool(calls) or [[{"text": ""}]]
    return whole, [*(body(parts, so_far) for parts in first), body(last, usage, finishReason="STOP")]


def gemini_embeddings(request, reply):
    usage = {"usageMetadata": {"promptTokenCount": reply.input_tokens}}
    if "requests" in request.json:
        return {"embeddings": [{"values": VECTOR} for _ in request.json["requests"]]} | usage, []
    return {"embedding": {"values": VECTOR}} | usage, []


FORMATS = {
    "chat": chat,
    "responses": responses,
    "embeddings": embeddings,
    "messages": messages,
    "gemini": gemini,
    "gemini-embeddings": gemini_embeddings,
}
