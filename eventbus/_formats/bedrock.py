"""Bedrock's Converse, and InvokeModel, whose bodies are each vendor's own with Bedrock's counts added."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from eventbus import LlmCompletion, Message, Prompt, TokenUsage, Tool, ToolResult
from eventbus._formats.chat import ChatReply
from eventbus._formats.framing import DONE, AwsEventStream, Framing
from eventbus._formats.media import EmbeddingsReply, OpaqueReply
from eventbus._formats.messages import MessagesReply
from eventbus._formats.reply import Json, Reply, ToolCallDraft, read_each
from eventbus._formats.values import anthropic_usage, field_at, joined, settings_of, text_or_none, tool_request
from eventbus._formats.writing import (
    arguments_text,
    finish_word,
    known,
    pieces_of,
    spelled_calls,
    uncached_tokens,
    vectors_as,
)

_SETTINGS = {"topP": "top_p", "stopSequences": "stop_sequences"}
_SETTINGS |= dict.fromkeys(["maxTokens", "max_new_tokens"], "max_tokens")
_PAID_UNITS = tuple(
    f"{name}Units"
    for name in "topicPolicy contentPolicy Image InformationPolicy GroundingPolicy ReasoningPolicy".split()
)
_CACHE = ("Read", "Write")
_AS_ANTHROPICS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def _usage_of(*counts: object, hour_long: object = None) -> TokenUsage | None:
    """Bedrock counts the cache apart from the other input, as Anthropic does."""
    named = dict(zip(_AS_ANTHROPICS, counts, strict=True))
    return anthropic_usage(named | {"cache_creation": {"ephemeral_1h_input_tokens": hour_long}})


class ConverseReply(Reply):
    format_name = "converse"
    framing: type[Framing] = AwsEventStream
    _metadata: Json | None = None
    _has_guardrail = False

    def read_messages(self, request: Json) -> list[Message]:
        system = _messages({"role": "system", "content": request.get("system") or ()})
        return [*system, *read_each(_messages, request.get("messages") or ())]

    def read_tools(self, request: Json) -> list[Tool]:
        offered = field_at(request, "toolConfig", "tools") or ()
        specs = filter(None, (tool.get("toolSpec") or tool.get("systemTool") for tool in offered))
        return [Tool(spec["name"], spec.get("description"), field_at(spec, "inputSchema", "json")) for spec in specs]

    def read_settings(self, request: Json) -> Json | None:
        self._has_guardrail = bool(request.get("guardrailConfig"))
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
                call = self.draft.calls.setdefault(changed.get("contentBlockIndex"), ToolCallDraft())
                call.fragments.append(use["input"])
            else:
                self.draft.reasoning.append(field_at(delta, "reasoningContent", "text"))
                self.draft.add_piece(changed.get("contentBlockIndex"), _piece(delta))
        elif begun := event.get("contentBlockStart"):
            self._begin_call(begun.get("contentBlockIndex"), field_at(begun, "start", "toolUse"))
            self.draft.add_piece(begun.get("contentBlockIndex"), begun.get("start") or {})
        elif ended := event.get("contentBlockStop"):
            self.draft.end_part(ended.get("contentBlockIndex"))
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
            self._add_call(index, use.get("name"), use.get("toolUseId"), use.get("input"), is_hosted)

    def completion(self) -> LlmCompletion:
        counts = field_at(self._metadata, "usage") or {}
        cache = [counts.get(f"cache{kind}InputTokens", counts.get(f"cache{kind}InputTokenCount")) for kind in _CACHE]
        hour_long = sum(each["inputTokens"] for each in counts.get("cacheDetails") or () if each.get("ttl") == "1h")
        usage = _usage_of(counts.get("inputTokens"), counts.get("outputTokens"), *cache, hour_long=hour_long)
        fees = {"executed_tools": len(self.draft.requests(hosted=True)), **self._guardrail_fees()}
        if usage and any(fees.values()):  # no list has these, so totals show the doubt
            usage += TokenUsage(details={name: count for name, count in fees.items() if count})
        is_fast = field_at(self._metadata, "performanceConfig", "latency") == "optimized"
        tier = "latency_optimized" if is_fast else text_or_none(field_at(self._metadata, "serviceTier", "type"))
        # A prompt router names the model that it chose by its ARN.
        routed = text_or_none(field_at(self._metadata, "trace", "promptRouter", "invokedModelId"))
        return self._drafted(usage, service_tier=tier, model_id=routed and routed.rpartition("/")[2])

    def _guardrail_fees(self) -> dict[str, int]:
        """A reply counts its guardrail's units only if the request asked for a trace."""
        trace = field_at(self._metadata, "trace", "guardrail") or {}
        outputs = [each for listed in (trace.get("outputAssessments") or {}).values() for each in listed]
        assessments = [*(trace.get("inputAssessment") or {}).values(), *outputs]
        counts = [usage for each in assessments if (usage := field_at(each, "invocationMetrics", "usage"))]
        units = sum(count for usage in counts for name, count in usage.items() if name.endswith(_PAID_UNITS))
        is_unreported = (self._has_guardrail or bool(trace)) and not counts
        return {"guardrail_units": units, "unreported_guardrails": int(is_unreported)}

    def _said(self) -> Any:
        if whole := field_at(self._metadata, "output", "message", "content"):
            return whole
        blocks = self.draft.parts()
        for index, block in blocks.items():
            if "toolUse" in block:
                block["toolUse"] = block["toolUse"] | {"input": dict(self.draft.calls[index].request().args)}
            elif "citationsContent" in block:
                block["citationsContent"] = block["citationsContent"] | {"content": [{"text": block.pop("text", "")}]}
        return joined([[], list(blocks.values())])  # Nova's own streams begin a block for each piece of text

    def _spell(self, reply: LlmCompletion) -> list[Json]:
        thought = {"reasoningContent": {"reasoningText": {"text": reply.reasoning}}}
        blocks: list[Json] = [thought] if reply.reasoning else []
        blocks += [{"text": str(reply)}] if str(reply) else []
        return blocks + [{"toolUse": call} for call in spelled_calls(reply, "toolUseId", "input")]

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        usage, blocks = reply.token_usage or TokenUsage(), self._to_write(reply)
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
            place, (start, deltas) = {"contentBlockIndex": index}, _streamed(block)
            events += [{"contentBlockStart": place | {"start": start}}] if start else []
            events += [{"contentBlockDelta": place | {"delta": delta}} for delta in deltas]
            events.append({"contentBlockStop": place})
        metadata = {"usage": whole["usage"], "metrics": whole["metrics"]}
        return [*events, {"messageStop": {"stopReason": whole["stopReason"]}}, {"metadata": metadata}]


def _piece(delta: Json) -> Json:
    """A stream's delta, under the names that a whole reply has for it."""
    if "citation" in delta:
        return {"citationsContent": {"citations": [delta["citation"]]}}
    if "toolResult" in delta:
        return {"toolResult": {"content": delta["toolResult"]}}
    thought = delta.get("reasoningContent")
    return {"reasoningContent": {"reasoningText": thought}} if thought and "redactedContent" not in thought else delta


def _streamed(block: Json) -> tuple[Json | None, list[Json]]:
    """A block's start, if it has one, and its deltas."""
    if use := block.get("toolUse"):
        return block, [{"toolUse": {"input": arguments_text(use.pop("input", None))}}]
    if result := block.get("toolResult"):
        return block, [{"toolResult": result.pop("content", [])}]
    if image := block.get("image"):
        return block, [{"image": {"source": image.pop("source", None)}}]
    if thought := block.get("reasoningContent"):
        fields = thought.get("reasoningText", thought)
        return None, [{"reasoningContent": {name: each}} for name, each in fields.items()]
    cited = [{"citation": each} for each in field_at(block, "citationsContent", "citations") or ()]
    return None, [*({"text": piece} for piece in pieces_of(_text_in(block))), *cited]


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


_METRICS = "amazon-bedrock-invocationMetrics"
_GUARDRAIL = "amazon-bedrock-guardrailAction"
# Each count's name in a stream's last chunk, and in a whole reply's headers.
_COUNTS = {
    "inputTokenCount": "x-amzn-bedrock-input-token-count",
    "outputTokenCount": "x-amzn-bedrock-output-token-count",
    "cacheReadInputTokenCount": "x-amzn-bedrock-cache-read-input-token-count",
    "cacheWriteInputTokenCount": "x-amzn-bedrock-cache-write-input-token-count",
}
_OUTPUT_CAPS = ("maxTokens", "maxTokenCount", "max_gen_len", "max_tokens_to_sample")
_NO_TEXT = {"rerank": "rerank", r"image|canvas|stability": "image", r"reel|luma": "video"}


class _Invoked(Reply):
    """Comes before a vendor's format among a class's bases, and adds what Bedrock says."""

    framing: type[Framing] = AwsEventStream
    _billed: TokenUsage | None = None
    _tier: str | None = None
    _is_guarded = False

    def read_headers(self, headers: Mapping[str, str]) -> None:
        self._read_counts({name: int(headers[header]) for name, header in _COUNTS.items() if header in headers})
        is_fast = headers.get("x-amzn-bedrock-performanceconfig-latency") == "optimized"
        self._tier = "latency_optimized" if is_fast else headers.get("x-amzn-bedrock-service-tier")

    def _read_counts(self, counts: Mapping[str, Any]) -> None:
        if counts:
            none_out = {"outputTokenCount": 0} if self.operation == "embeddings" else {}
            self._billed = _usage_of(*map((none_out | dict(counts)).get, _COUNTS))

    def read_body(self, body: Json) -> None:
        self._is_guarded = _GUARDRAIL in body
        super().read_body(body)

    def read_event(self, event: Json) -> str | None:
        if "error" in event and self.failure:  # an exception is a stream's last frame
            self.is_over = True
            return None
        text = super().read_event(event)  # type: ignore[safe-super]
        if _METRICS in event:
            self._read_counts(event[_METRICS])
            self.is_over, self._is_guarded = True, _GUARDRAIL in event
        return text

    def is_complete(self) -> bool:
        """The headers give the bill even of a body that is never read."""
        return self._billed is not None or super().is_complete()

    def completion(self) -> LlmCompletion:
        """The model's name in a vendor's body lacks the prefix that sets its price. Only Claude's can be priced so."""
        reply = super().completion()
        own, billed = reply.token_usage, self._billed
        usage = own if billed is None or (own and own.total_tokens == billed.total_tokens) else billed
        if usage and self._is_guarded:
            usage += TokenUsage(details={"unreported_guardrails": 1})
        model_id = reply.model_id if (reply.model_id or "").startswith("claude") else None
        return reply._with(token_usage=usage, model_id=model_id, service_tier=self._tier or reply.service_tier)

    def write_headers(self, reply: LlmCompletion) -> dict[str, str]:
        return {_COUNTS[name]: str(count) for name, count in _written_counts(reply).items()}

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        *events, last = (event for event in super().write_events(request, reply) if event is not DONE)
        return [{"chunk": event} for event in (*events, last | {_METRICS: _written_counts(reply)})]


def _written_counts(reply: LlmCompletion) -> Json:
    if (usage := reply.token_usage) is None:
        return {}
    counts = uncached_tokens(usage), usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens
    return known(**dict(zip(_COUNTS, counts, strict=True)))


class _PlainTextReply(Reply):
    """The older vendors' bodies: one prompt and one text, each under a name of the vendor's own."""

    _LISTS = ("results", "outputs", "generations", "completions", "choices")
    _TEXTS = ("outputText", "generation", "completion", "text")
    _REASONS = ("completionReason", "stop_reason", "finish_reason")

    def read_prompt(self, request: Json) -> Prompt:
        settings = request | (request.get("textGenerationConfig") or {})
        caps = known(max_tokens=next(filter(None, map(settings.get, _OUTPUT_CAPS)), None))
        text = request.get("prompt") or request.get("inputText") or request.get("message") or ""
        return Prompt([Message(text)], generation_config=settings_of(settings | caps), is_chat=False)

    def read_event(self, event: Json) -> str | None:
        first = next((event[name][0] for name in self._LISTS if event.get(name)), event)
        reason = next(filter(text_or_none, map(first.get, self._REASONS)), None)
        self.draft.finish_reason = reason or self.draft.finish_reason
        return self._add_text(next(filter(text_or_none, map((first.get("data") or first).get, self._TEXTS)), None))

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        return self._written(str(reply), reply.finish_reason)

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        pieces = [self._written(piece, None) | {"is_finished": False} for piece in pieces_of(str(reply))]
        return [*pieces, self._written("", reply.finish_reason)]

    def _written(self, text: str, reason: str | None) -> Json:
        """Under every vendor's names at once, as each client reads only its own."""
        one: Json = dict.fromkeys(self._TEXTS, text) | dict.fromkeys(self._REASONS, reason) | {"is_finished": True}
        return one | {name: [one | {"data": one}] for name in self._LISTS}


class _VendorEmbeddingsReply(EmbeddingsReply):
    """Titan's, Nova's and Cohere's."""

    def read_input(self, request: Json) -> object:
        novas = field_at(request, "singleEmbeddingParams", "text", "value")
        return request.get("inputText") or request.get("texts") or novas

    def read_body(self, body: Json) -> None:
        vectors = body.get("embeddings") or [body.get("embedding")]
        vectors = next(iter(vectors.values())) if isinstance(vectors, dict) else vectors
        self._take_vectors([each["embedding"] if isinstance(each, dict) else each for each in vectors])

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        vectors = self._vectors_for(request, request.get("output_dimension"))
        if "singleEmbeddingParams" in request:
            return {"embeddings": [{"embeddingType": "TEXT", "embedding": vectors[0]}]}
        if "texts" in request:
            typed = {kind: vectors_as(kind, vectors) for kind in request.get("embedding_types") or ()}
            return {"embeddings": typed or vectors}
        return {"embedding": vectors[0], "inputTextTokenCount": field_at(reply.token_usage, "input_tokens") or 0}


@functools.cache
def _invoked(vendors_format: type[Reply]) -> type[Reply]:
    return type(f"Invoked{vendors_format.__name__}", (_Invoked, vendors_format), {})


def invoked_reply(model_id: str, body: Json) -> Reply:
    """The format of one request. The body tells it where the model's name, such as a profile's, does not."""
    if "embed" in model_id or body.keys() & {"texts", "dimensions", "singleEmbeddingParams"}:
        return _invoked(_VendorEmbeddingsReply)()
    if operation := next((name for pattern, name in _NO_TEXT.items() if re.search(pattern, model_id)), None):
        return OpaqueReply(operation)
    if "messages" not in body:
        return _invoked(_PlainTextReply)()
    if "anthropic_version" in body:
        return _invoked(MessagesReply)()
    is_nova = "nova" in model_id or body.keys() & {"inferenceConfig", "schemaVersion", "toolConfig"}
    return _invoked(ConverseReply if is_nova else ChatReply)()
