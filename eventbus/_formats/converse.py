"""Bedrock's Converse, which is also the body of Amazon's Nova models under InvokeModel."""

import json
from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage, Tool, ToolResult
from eventbus._formats.framing import AwsEventStream, Framing
from eventbus._formats.reply import Json, Reply, ToolCallDraft, read_each
from eventbus._formats.usage import anthropic_usage, field_at
from eventbus._formats.values import settings_of, text_or_none, tool_request
from eventbus._formats.writing import finish_word, known, pieces_of, uncached_tokens

_SETTINGS = {
    "maxTokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}


def bedrock_usage(
    fresh: object, output: object, read: object, written: object, hour_long: object = None
) -> TokenUsage | None:
    """Bedrock counts the cache apart from the other input, as Anthropic does."""
    counts = {
        "input_tokens": fresh,
        "output_tokens": output,
        "cache_creation": {"ephemeral_1h_input_tokens": hour_long},
    }
    return anthropic_usage(counts | {"cache_read_input_tokens": read, "cache_creation_input_tokens": written})


class ConverseReply(Reply):
    framing: type[Framing] = AwsEventStream
    _metadata: Json | None = None

    def read_messages(self, request: Json) -> list[Message]:
        system = _messages({"role": "system", "content": request.get("system") or ()})
        return [*system, *read_each(_messages, request.get("messages") or ())]

    def read_tools(self, request: Json) -> list[Tool]:
        specs = [
            tool.get("toolSpec") or tool.get("systemTool") for tool in field_at(request, "toolConfig", "tools") or ()
        ]
        return [
            Tool(spec["name"], spec.get("description"), field_at(spec, "inputSchema", "json")) for spec in specs if spec
        ]

    def read_settings(self, request: Json) -> Json | None:
        settings = {_SETTINGS.get(name, name): value for name, value in (request.get("inferenceConfig") or {}).items()}
        settings["thinking"] = field_at(request, "additionalModelRequestFields", "thinking")
        settings["service_tier"] = field_at(request, "serviceTier", "type")
        return settings_of(settings | {"output_config": request.get("outputConfig"), "stream": request.get("stream")})

    def read_body(self, body: Json) -> None:
        self.draft.finish_reason, self._metadata = body.get("stopReason"), body
        for index, block in enumerate(field_at(body, "output", "message", "content") or ()):
            self._add_text(_text_in(block))
            self.draft.reasoning.append(field_at(block, "reasoningContent", "reasoningText", "text"))
            self._begin_call(index, block.get("toolUse"))

    def read_event(self, event: Json) -> str | None:
        if changed := event.get("contentBlockDelta"):
            delta = changed["delta"]
            if "text" in delta:
                return self._add_text(delta["text"])
            if use := delta.get("toolUse"):
                self.draft.calls.setdefault(changed.get("contentBlockIndex"), ToolCallDraft()).fragments.append(
                    use["input"]
                )
            self.draft.reasoning.append(field_at(delta, "reasoningContent", "text"))
        elif begun := event.get("contentBlockStart"):
            self._begin_call(begun.get("contentBlockIndex"), field_at(begun, "start", "toolUse"))
        elif "messageStop" in event:
            self.draft.finish_reason = event["messageStop"].get("stopReason")
        elif "metadata" in event:
            self._metadata, self.is_over = event["metadata"], True
        elif "error" in event:  # an exception is a stream's last frame
            self.is_over = True
        return None

    def _begin_call(self, index: object, use: Json | None) -> None:
        if use:
            is_hosted = use.get("type") == "server_tool_use"
            self.draft.calls[index] = ToolCallDraft(
                use.get("name"), use.get("toolUseId"), [], use.get("input"), is_hosted
            )

    def completion(self) -> LlmCompletion:
        counts = field_at(self._metadata, "usage") or {}
        cache = [
            counts.get(f"cache{kind}InputTokens", counts.get(f"cache{kind}InputTokenCount"))
            for kind in ("Read", "Write")
        ]
        hour_long = sum(each["inputTokens"] for each in counts.get("cacheDetails") or () if each.get("ttl") == "1h")
        usage = bedrock_usage(counts.get("inputTokens"), counts.get("outputTokens"), cache[0], cache[1], hour_long)
        if usage and (hosted := self.draft.requests(hosted=True)):  # no list has their fees, so totals show the doubt
            usage += TokenUsage(details={"executed_tools": len(hosted)})
        is_fast = field_at(self._metadata, "performanceConfig", "latency") == "optimized"
        tier = "latency_optimized" if is_fast else text_or_none(field_at(self._metadata, "serviceTier", "type"))
        # A prompt router names the model that it chose by its ARN.
        routed = text_or_none(field_at(self._metadata, "trace", "promptRouter", "invokedModelId"))
        return self._drafted(usage, service_tier=tier, model_id=routed and routed.rpartition("/")[2])

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        blocks: list[Json] = (
            [{"reasoningContent": {"reasoningText": {"text": reply.reasoning}}}] if reply.reasoning else []
        )
        blocks += [{"text": str(reply)}] if str(reply) else []
        blocks += [
            {"toolUse": {"toolUseId": call.tool_request_id, "name": call.name, "input": dict(call.args)}}
            for call in reply.message.tool_requests
        ]
        usage = reply.token_usage or TokenUsage()
        counts = known(
            inputTokens=uncached_tokens(usage),
            outputTokens=usage.output_tokens or 0,
            totalTokens=usage.total_tokens or 0,
            cacheReadInputTokens=usage.cached_tokens,
            cacheWriteInputTokens=usage.cache_write_tokens,
        )
        output, reason = {"message": {"role": "assistant", "content": blocks}}, finish_word(reply, "messages")
        return {"output": output, "stopReason": reason, "usage": counts, "metrics": {"latencyMs": 0}}

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        whole = self.write_body(request, reply)
        events: list[Json] = [{"messageStart": {"role": "assistant"}}]
        for index, block in enumerate(whole["output"]["message"]["content"]):
            place = {"contentBlockIndex": index}
            deltas: list[Json] = [{"text": piece} for piece in pieces_of(block.get("text"))]
            if use := block.get("toolUse"):
                deltas = [{"toolUse": {"input": json.dumps(use.pop("input"))}}]
                events.append({"contentBlockStart": place | {"start": block}})
            elif "reasoningContent" in block:
                deltas = [{"reasoningContent": {"text": reply.reasoning}}]
            events += [
                *({"contentBlockDelta": place | {"delta": delta}} for delta in deltas),
                {"contentBlockStop": place},
            ]
        metadata = {"usage": whole["usage"], "metrics": whole["metrics"]}
        return [*events, {"messageStop": {"stopReason": whole["stopReason"]}}, {"metadata": metadata}]


def _text_in(block: Json) -> str:
    cited = field_at(block, "citationsContent", "content") or ()
    return "".join(each.get("text") or "" for each in (block, *cited))


def _part(block: Json) -> Json:
    """As the other formats spell it. Media keeps only its kind, as it can hold a bucket's URL and account."""
    if "text" in block or "json" in block:
        return {"type": "text", "text": block["text"] if "text" in block else json.dumps(block["json"])}
    return {"type": next(iter(block))}


def _content(blocks: list[Json]) -> str | list[Json]:
    parts = [_part(block) for block in blocks if not block.keys() & {"cachePoint", "reasoningContent"}]
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""


def _messages(turn: Json) -> list[Message]:
    """A turn's tool results each become a message, as they are in the other formats."""
    results, blocks, requests = [], [], []
    for block in turn["content"]:
        if result := block.get("toolResult"):
            content = _content(result.get("content") or [])
            results.append(Message(content, "tool", tool_result=ToolResult(content, result.get("toolUseId"))))
        elif use := block.get("toolUse"):
            requests.append(tool_request(use.get("name"), use.get("input"), use.get("toolUseId")))
        else:
            blocks.append(block)
    content = _content(blocks)
    return [*results, Message(content, turn["role"], requests)] if content or requests else results
