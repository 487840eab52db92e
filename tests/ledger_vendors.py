"""How Bedrock, Cohere and Ollama spell a scripted reply. This shares no code with the package's own writers."""

import base64
import json
import struct
import zlib

from tests.ledger_formats import VECTOR, chat, messages, reply_id, tool_calls_of


def converse(request, reply):
    blocks = [{"text": reply.content}] if reply.content else []
    blocks += [
        {"toolUse": {"toolUseId": i, "name": name, "input": args}} for i, name, args in tool_calls_of(request, reply)
    ]
    usage = {
        "inputTokens": reply.input_tokens - reply.cached_tokens,
        "outputTokens": reply.output_tokens,
        "totalTokens": reply.input_tokens + reply.output_tokens,
    } | ({"cacheReadInputTokens": reply.cached_tokens} if reply.cached_tokens else {})
    stop = {"stopReason": "tool_use" if reply.tool_calls else "end_turn"}
    metadata = {"usage": usage, "metrics": {"latencyMs": 1}}

    events = [{"messageStart": {"role": "assistant"}}]
    for index, block in enumerate(blocks):
        at = {"contentBlockIndex": index}
        deltas = [{"text": piece} for piece in reply.pieces]
        if use := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
            events.append({"contentBlockStart": at | {"start": start}})
            deltas = [{"toolUse": {"input": half}} for half in _halves(json.dumps(use["input"]))]
        events += [*({"contentBlockDelta": at | {"delta": delta}} for delta in deltas), {"contentBlockStop": at}]
    whole = {"output": {"message": {"role": "assistant", "content": blocks}}} | stop | metadata
    return whole, [*events, {"messageStop": stop}, {"metadata": metadata}]


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _llama(request, reply):
    last = {"generation": "", "stop_reason": "stop"}
    pieces = [{"generation": piece, "stop_reason": None} for piece in reply.pieces]
    return last | {"generation": reply.content}, [*pieces, last]


def _titan(request, reply):
    last = {"outputText": "", "completionReason": "FINISH"}
    pieces = [{"outputText": piece, "index": 0} for piece in reply.pieces]
    return {"results": [last | {"outputText": reply.content}]}, [*pieces, last]


def invoke(request, reply):
    """Each vendor's own body. Bedrock adds its counts to a stream's last chunk."""
    vendors = {"anthropic": messages, "nova": converse, "llama": _llama, "titan": _titan, "": chat}
    whole, events = next(write for name, write in vendors.items() if name in request.model)(request, reply)
    *events, last = (event for event in events if event != "[DONE]")
    counts = {"inputTokenCount": reply.input_tokens - reply.cached_tokens, "outputTokenCount": reply.output_tokens}
    counts |= {"cacheReadInputTokenCount": reply.cached_tokens} if reply.cached_tokens else {}
    events.append(last | {"amazon-bedrock-invocationMetrics": counts | {"invocationLatency": 1}})
    return whole, [{"chunk": {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}} for event in events]


def invoke_embeddings(request, reply):
    if "texts" in request.json:
        return {"embeddings": [VECTOR for _ in request.json["texts"]], "response_type": "embeddings_floats"}, []
    return {"embedding": VECTOR, "inputTextTokenCount": reply.input_tokens}, []


def count_headers(request, reply):
    """InvokeModel states the bill of a whole reply in its headers."""
    counts = {"input": reply.input_tokens - reply.cached_tokens} if request.api.startswith("invoke") else {}
    if request.api == "invoke":
        counts |= {"output": reply.output_tokens, "cache-read-input": reply.cached_tokens}
    return {f"x-amzn-bedrock-{kind}-token-count": count for kind, count in counts.items()}


def aws_frame(event):
    """An event of AWS's binary stream, from `{type: payload}`. A type that ends in "Exception" is sent as one."""
    [(kind, payload)] = event.items()
    category = "exception" if kind.endswith("Exception") else "event"
    headers = b""
    for name, value in {
        f":{category}-type": kind,
        ":content-type": "application/json",
        ":message-type": category,
    }.items():
        headers += struct.pack(
            f"!B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode()
        )
    body = json.dumps(payload).encode()
    frame = struct.pack("!II", 12 + len(headers) + len(body) + 4, len(headers))
    frame += struct.pack("!I", zlib.crc32(frame)) + headers + body
    return frame + struct.pack("!I", zlib.crc32(frame))


def cohere(request, reply):
    calls = [
        {"id": i, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for i, name, args in tool_calls_of(request, reply)
    ]
    billed = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
    # Cohere also counts the tokens of its own template, which nobody pays for.
    usage = {"billed_units": billed, "tokens": {name: count + 500 for name, count in billed.items()}}
    ending = {"finish_reason": "TOOL_CALL" if calls else "COMPLETE", "usage": usage}
    message = {"role": "assistant"} | ({"tool_calls": calls} if calls else {})
    message |= {"content": [{"type": "text", "text": reply.content}]} if reply.content else {}
    head = {"id": reply_id("reply", request)}

    def event(kind, index, **fields):
        return {"type": kind, "index": index} | ({"delta": {"message": fields}} if fields else {})

    events = [head | {"type": "message-start", "delta": {"message": {"role": "assistant"}}}]
    if reply.content:
        events.append(event("content-start", 0, content={"type": "text", "text": ""}))
        events += [*(event("content-delta", 0, content={"text": p}) for p in reply.pieces), event("content-end", 0)]
    for index, call in enumerate(calls):
        function = call["function"]
        events.append(event("tool-call-start", index, tool_calls=call | {"function": function | {"arguments": ""}}))
        for half in _halves(function["arguments"]):
            events.append(event("tool-call-delta", index, tool_calls={"function": {"arguments": half}}))
        events.append(event("tool-call-end", index))
    return head | ending | {"message": message}, [*events, {"type": "message-end", "delta": ending}, "[DONE]"]


def cohere_embeddings(request, reply):
    vectors = {"float": [VECTOR for _ in request.json["texts"]]}
    meta = {"billed_units": {"input_tokens": reply.input_tokens}}
    return {"id": reply_id("reply", request), "embeddings": vectors, "meta": meta}, []


def ollama(request, reply):
    def line(text, **more):
        said = {"message": {"role": "assistant", "content": text} | more}
        head = {"model": reply.model or request.model, "created_at": "2025-01-01T00:00:00Z", "done": False}
        return head | (said if "messages" in request.json else {"response": text})

    calls = [{"function": {"name": name, "arguments": args}} for name, args in reply.tool_calls]
    called = {"tool_calls": calls} if calls else {}
    counts = {"prompt_eval_count": reply.input_tokens, "eval_count": reply.output_tokens}
    ending = {"done": True, "done_reason": "stop"} | counts
    events = [*map(line, reply.pieces), *[line("", **called)] * bool(calls), line("") | ending]
    return line(reply.content, **called) | ending, events


def ollama_embeddings(request, reply):
    inputs = request.json["input"]
    vectors = [VECTOR] * (len(inputs) if isinstance(inputs, list) else 1)
    return {"model": request.model, "embeddings": vectors, "prompt_eval_count": reply.input_tokens}, []


VENDOR_FORMATS = {
    "converse": converse,
    "invoke": invoke,
    "invoke-embeddings": invoke_embeddings,
    "cohere": cohere,
    "cohere-embeddings": cohere_embeddings,
    "ollama": ollama,
    "ollama-embeddings": ollama_embeddings,
}
