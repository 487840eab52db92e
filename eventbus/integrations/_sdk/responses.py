"""OpenAI's Responses format."""

from eventbus import Message, TokenUsage, ToolResult
from eventbus.adapters import count_at, tool_request, usage_or_none
from eventbus.integrations._sdk.reply import Json, MessageDraft, Reply, ToolCallDraft

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_ARGUMENT_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReply(Reply):
    _usage: object = None

    @staticmethod
    def read_messages(request: Json) -> list[Message]:
        system = [Message(request["instructions"], "system")] if request.get("instructions") else []
        items = request.get("input") or []
        return [*system, Message(items)] if isinstance(items, str) else [*system, *map(_message, items)]

    def read_body(self, body: Json) -> None:
        self.response_id, self.model_id, self._usage = body.get("id"), body.get("model"), body.get("usage")
        if body.get("output"):  # some servers do not repeat what they have streamed
            self.draft = MessageDraft()
            for position, item in enumerate(body["output"]):
                self._read_item(position, item)
        self.draft.finish_reason = body.get("status")
        if body.get("status") == "failed":
            self.fail(body.get("error"))

    def read_event(self, event: Json) -> str | None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            text: str = "" + event["delta"]
            self.draft.texts.append(text)
            return text
        if kind in _ARGUMENT_DELTAS:
            self.draft.calls.setdefault(_key(event), ToolCallDraft()).fragments.append(event["delta"])
        elif kind == "response.refusal.delta":
            self.draft.refusal.append(event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done") and event["item"]["type"] in _CALLS:
            self._read_item(_key(event), event["item"])
        elif kind == "response.created":
            self.response_id, self.model_id = event["response"].get("id"), event["response"].get("model")
        elif kind in _LAST_EVENTS:
            self.read_body({"status": kind.removeprefix("response."), **event["response"]})
            self.is_over = True
        elif kind == "error":
            self.fail(event.get("error") or {**event, "type": None})
        elif kind is None and event.get("event") == "error":  # as old releases of the SDK wrap it
            return self.read_event(event["data"])
        return None

    def _read_item(self, key: object, item: Json) -> None:
        if item.get("type") in _CALLS:
            self.draft.calls[key] = ToolCallDraft(item.get("name"), item.get("call_id"), [_arguments(item)])
        elif item.get("type") == "message":
            self.draft.texts += [part["text"] for part in item["content"] if part["type"] == "output_text"]
            self.draft.refusal += [part["refusal"] for part in item["content"] if part["type"] == "refusal"]

    def usage(self) -> TokenUsage | None:
        return usage_or_none(
            count_at(self._usage, "input_tokens"),
            count_at(self._usage, "output_tokens"),
            count_at(self._usage, "input_tokens_details", "cached_tokens"),
            count_at(self._usage, "input_tokens_details", "cache_write_tokens"),
            count_at(self._usage, "output_tokens_details", "reasoning_tokens"),
        )


def _key(event: Json) -> object:
    return event.get("item_id") or event.get("item", {}).get("id") or event.get("output_index")


def _arguments(item: Json) -> str:
    return item.get("arguments") or item.get("input") or ""


def _message(item: Json) -> Message:
    if item.get("type") in _CALLS:
        return Message("", "assistant", [tool_request(item.get("name"), _arguments(item), item.get("call_id"))])
    if item.get("type") in _RESULTS:
        return Message(item["output"], "tool", tool_result=ToolResult(item["output"], item["call_id"]))
    if "role" in item:
        return Message(item.get("content") or "", item["role"])
    return Message([item], "assistant")  # reasoning, or the work of a hosted tool
