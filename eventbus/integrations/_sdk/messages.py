"""Anthropic's Messages format."""

from collections.abc import Iterator

from eventbus import Message, TokenUsage, ToolResult
from eventbus.adapters import count_at, sum_known, tool_request, usage_or_none
from eventbus.integrations._sdk.reply import Json, Reply, ToolCallDraft


class MessagesReply(Reply):
    def __init__(self) -> None:
        super().__init__()
        self._usage: Json = {}

    @staticmethod
    def read_messages(request: Json) -> list[Message]:
        system = [Message(request["system"], "system")] if request.get("system") else []
        return [*system, *(message for turn in request["messages"] for message in _messages(turn))]

    def read_body(self, body: Json) -> None:
        self.response_id, self.model_id = body.get("id"), body.get("model")
        self.draft.finish_reason = body.get("stop_reason")
        self._update_usage(body)
        for index, block in enumerate(body.get("content") or ()):
            self._read_block(index, block)

    def read_event(self, event: Json) -> str | None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if delta["type"] == "text_delta":
                text: str = "" + delta["text"]
                self.draft.texts.append(text)
                return text
            # The provider's own tools stream their input too, and have no draft.
            if delta["type"] == "input_json_delta" and (call := self.draft.calls.get(event["index"])):
                call.fragments.append(delta["partial_json"])
        elif kind == "content_block_start":
            return self._read_block(event["index"], event["content_block"])
        elif kind == "message_start":
            self.read_body(event["message"])
        elif kind == "message_delta":
            self.draft.finish_reason = event["delta"].get("stop_reason")
            self._update_usage(event)
        elif kind == "message_stop":
            self.is_over = True
        return None

    def _read_block(self, index: int, block: Json) -> str | None:
        if block["type"] == "text":
            text: str = "" + block["text"]
            self.draft.texts.append(text)
            return text
        if block["type"] == "tool_use":
            self.draft.calls[index] = ToolCallDraft(block.get("name"), block.get("id"), whole=block.get("input"))
        return None

    def _update_usage(self, data: Json) -> None:
        # A stream's counts are running totals, and one that is absent has not changed.
        self._usage.update({key: value for key, value in (data.get("usage") or {}).items() if value is not None})

    def usage(self) -> TokenUsage | None:
        overall = _usage(self._usage)
        # The overall counts leave out what compaction used.
        iterations = [usage for counts in self._usage.get("iterations") or () if (usage := _usage(counts))]
        if not iterations:
            return overall
        total = sum(iterations, TokenUsage())
        if overall and total.reasoning_tokens is None:
            total += TokenUsage(reasoning_tokens=overall.reasoning_tokens)
        return total


def _usage(counts: Json) -> TokenUsage | None:
    fresh = count_at(counts, "input_tokens")
    read, written = count_at(counts, "cache_read_input_tokens"), count_at(counts, "cache_creation_input_tokens")
    thinking = count_at(counts, "output_tokens_details", "thinking_tokens")
    whole_input = None if fresh is None else sum_known(fresh, read, written)
    return usage_or_none(whole_input, count_at(counts, "output_tokens"), read, written, thinking)


def _messages(turn: Json) -> Iterator[Message]:
    """A turn's tool results each become a message, as they are in the other formats."""
    if isinstance(turn["content"], str):
        yield Message(turn["content"], turn["role"])
        return
    parts, requests = [], []
    for block in turn["content"]:
        if block.get("type") == "tool_result":
            content = block.get("content") or ""
            yield Message(content, "tool", tool_result=ToolResult(content, block["tool_use_id"]))
        elif block.get("type") == "tool_use":
            requests.append(tool_request(block.get("name"), block.get("input"), block.get("id")))
        else:
            parts.append(block)
    if parts or requests:
        yield Message(parts, turn["role"], requests)
