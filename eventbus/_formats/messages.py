"""Anthropic's Messages format, and the legacy Text Completions."""

from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage, ToolResult
from eventbus._formats.reply import Json, Reply, Share, read_each
from eventbus._formats.values import anthropic_usage, field_at, in_a_region, reported_cost, text_or_none, tool_request
from eventbus._formats.writing import arguments_text, finish_word, known, pieces_of, spelled_calls, uncached_tokens

_UNKNOWN = TokenUsage()
# What a later request needs of a reply, beside its content.
_KEPT = ("container", "stop_sequence")


class MessagesReply(Reply):
    format_name = "messages"
    in_last_event = b"message_stop"

    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._counts: Json = {}

    def read_messages(self, request: Json) -> list[Message]:
        system = [Message(request["system"], "system")] if request.get("system") else []
        return [*system, *read_each(_messages, request["messages"])]

    def read_body(self, body: Json) -> None:
        self.response_id, self.model_id = body.get("id"), body.get("model")
        self.draft.finish_reason = body.get("stop_reason")
        self._head = dict(body)
        self._update_usage(body)
        for index, block in enumerate(body.get("content") or ()):
            self._read_block(index, block)
            self.draft.end_part(index)

    def read_event(self, event: Json) -> str | None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if delta["type"] == "text_delta":
                return self._add_text(delta["text"])
            self._read_delta(event["index"], delta)
        elif kind == "content_block_stop":
            self.draft.end_part(event.get("index"))
        elif kind == "content_block_start":
            return self._read_block(event["index"], event["content_block"])
        elif kind == "message_start":
            self.read_body(event["message"])
        elif kind == "message_delta":
            self.draft.finish_reason = event["delta"].get("stop_reason")
            self._head |= known(**event["delta"])
            self._update_usage(event)
        elif kind == "message_stop":
            self.is_over = True
        return None

    def _read_delta(self, index: int, delta: Json) -> None:
        if delta["type"] == "input_json_delta":
            if call := self.draft.calls.get(index):
                call.fragments.append(delta["partial_json"])
            return
        if delta["type"] == "thinking_delta":
            self.draft.reasoning.append(delta["thinking"])
        piece = {"citations": [delta["citation"]]} if "citation" in delta else delta | {"type": None}
        self.draft.add_piece(index, piece)

    def _read_block(self, index: int, block: Json) -> str | None:
        kind = block["type"]
        self.draft.add_piece(index, block | {"text": ""} if kind == "text" else block)
        if kind == "text":
            return self._add_text(block["text"])
        if kind == "thinking":
            self.draft.reasoning += ["\n\n" * any(self.draft.reasoning), block.get("thinking", "")]
        elif kind.endswith("tool_use"):
            self._add_call(index, block.get("name"), block.get("id"), block.get("input"), kind != "tool_use")
        return None

    def _update_usage(self, data: Json) -> None:
        # A stream's counts are running totals, and one that is absent has not changed.
        if isinstance(usage := data.get("usage"), dict):
            self._counts.update({key: value for key, value in usage.items() if value is not None})

    def completion(self) -> LlmCompletion:
        usage, model_id = anthropic_usage(self._counts), self.model_id
        own, others = self._iterations()
        if own or others:
            usage = _sum_of(own, overall=usage or _UNKNOWN)
        if own and any(field_at(part, "type") != "advisor_message" for part in others):
            model_id = field_at(own[0], "model")  # the reply names the fallback, and this usage is not the fallback's
        if usage and self._counts.get("inference_geo") not in (None, "", "global", "not_available"):
            usage = in_a_region(usage)
        tier = "fast" if self._counts.get("speed") == "fast" else text_or_none(self._counts.get("service_tier"))
        cost = reported_cost(self._counts)
        miss = text_or_none(field_at(self._head, "diagnostics", "cache_miss_reason", "type"))
        miss = None if miss in ("unavailable", "previous_message_not_found") else miss  # these diagnose nothing
        bill = {"model_id": text_or_none(model_id), "service_tier": tier, "reported_cost": cost}
        return self._drafted(usage, cache_miss_reason=miss, **bill)

    def _said(self) -> Json | None:
        blocks = self.draft.parts()
        for index, call in self.draft.calls.items():
            if call.fragments and index in blocks:
                blocks[index]["input"] = dict(call.request().args)
        return {"content": list(blocks.values()), **{name: self._head.get(name) for name in _KEPT}} if blocks else None

    def _spell(self, reply: LlmCompletion) -> Json:
        thinking = {"type": "thinking", "thinking": reply.reasoning, "signature": ""}
        blocks: list[Json] = [thinking] if reply.reasoning else []
        blocks += [{"type": "text", "text": str(reply)}] if str(reply) else []
        blocks += [{"type": "tool_use", **call} for call in spelled_calls(reply, "id", "input")]
        return {"content": blocks, **dict.fromkeys(_KEPT)}

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        usage = reply.token_usage or _UNKNOWN
        counts = known(  # the SDK requires the first two
            input_tokens=uncached_tokens(usage),
            output_tokens=usage.output_tokens or 0,
            cache_read_input_tokens=usage.cached_tokens,
            cache_creation_input_tokens=usage.cache_write_tokens,
            output_tokens_details=known(thinking_tokens=usage.reasoning_tokens),
        )
        head = {"id": reply.response_id, "type": "message", "role": "assistant", "model": reply.model_id}
        return {**head, **self._to_write(reply), "stop_reason": finish_word(reply, "messages"), "usage": counts}

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        whole = self.write_body(request, reply)
        events: list[Json] = [{"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}]
        for index, block in enumerate(whole["content"]):
            empty, deltas = _streamed(block)
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        ending = {name: whole[name] for name in ("stop_reason", *_KEPT)}
        return [*events, {"type": "message_delta", "delta": ending, "usage": whole["usage"]}, {"type": "message_stop"}]

    def shares(self) -> list[Share]:
        shares = []
        for part in self._iterations()[1]:
            operation = "advisor" if field_at(part, "type") == "advisor_message" else "fallback"
            shares.append(Share(operation, field_at(part, "model"), anthropic_usage(part)))
        return shares

    def _iterations(self) -> tuple[list[Any], list[Any]]:
        """Those of the model that was asked, compaction included, and those of other models."""
        parts = self._counts.get("iterations") or []
        if not isinstance(parts, list):
            return [None], []
        kinds = [(field_at(part, "type"), field_at(part, "model")) for part in parts]
        fallbacks = [model for kind, model in kinds if kind == "fallback_message"]
        asked = next((model for kind, model in kinds if kind == "message" and model not in fallbacks), None)
        own, others = list[Any](), list[Any]()
        for part, (kind, model) in zip(parts, kinds, strict=True):
            is_own = kind not in ("advisor_message", "fallback_message") and model in (None, asked)
            (own if is_own else others).append(part)
        return own, others


def _streamed(block: Json) -> tuple[Json, list[Json]]:
    """The fields that are empty when a block starts, and the deltas that fill them."""
    kind = block["type"]
    if kind.endswith("tool_use"):
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments_text(block.get("input"))}]
    if kind == "compaction":
        return {"content": None}, [block | {"type": "compaction_delta"}]
    if kind not in ("text", "thinking"):
        return {}, []
    deltas = [{"type": f"{kind}_delta", kind: piece} for piece in pieces_of(block.get(kind))]
    if kind == "thinking":
        signing = [{"type": "signature_delta", "signature": block["signature"]}] if block.get("signature") else []
        return {"thinking": "", "signature": ""}, deltas + signing
    cited = [{"type": "citations_delta", "citation": each} for each in block.get("citations") or ()]
    return known(text="", citations=[] if cited else None), cited + deltas


def _sum_of(iterations: list[Any], overall: TokenUsage) -> TokenUsage | None:
    """The overall counts leave out what compaction used, but only they have thinking and searches."""
    parts = [anthropic_usage(counts) or _UNKNOWN for counts in iterations]
    if any(part.total_tokens is None for part in parts):
        return None
    total = sum(parts, TokenUsage(0, 0))
    is_ours = total.reasoning_tokens is None and (overall.reasoning_tokens or 0) <= (total.output_tokens or 0)
    thinking = overall.reasoning_tokens if is_ours else None
    searches = {name: count for name, count in overall.details.items() if not name.endswith("_tokens")}
    return total + TokenUsage(reasoning_tokens=thinking, details=searches)


def _messages(turn: Json) -> list[Message]:
    """A turn's tool results each become a message, as they are in the other formats."""
    if isinstance(turn["content"], str):
        return [Message(turn["content"], turn["role"])]
    results, parts, requests = [], [], []
    for block in turn["content"]:
        kind = field_at(block, "type")
        if kind == "tool_result":
            content, call_id = block.get("content") or "", text_or_none(block.get("tool_use_id"))
            results.append(Message(content, "tool", tool_result=ToolResult(content, call_id) if call_id else None))
        elif kind == "tool_use":
            requests.append(tool_request(block.get("name"), block.get("input"), block.get("id")))
        else:
            parts.append(block)
    return [*results, Message(parts, turn["role"], requests)] if parts or requests else results


class TextCompletionReply(Reply):
    """The provider reports no usage in this format."""

    def read_messages(self, request: Json) -> list[Message]:
        return [Message(request["prompt"])]

    def read_event(self, event: Json) -> str | None:
        self.model_id = event.get("model") or self.model_id
        self.draft.finish_reason = event.get("stop_reason") or self.draft.finish_reason
        return self._add_text(text_or_none(event.get("completion")))

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        head = {"type": "completion", "id": reply.response_id, "model": reply.model_id}
        return head | {"completion": str(reply), "stop_reason": finish_word(reply, "messages")}

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        return [self.write_body(request, reply)]
