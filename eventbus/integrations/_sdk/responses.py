"""OpenAI's Responses format, and Decisions, which takes the same input."""

from collections import Counter
from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage, ToolResult
from eventbus._reading.responses import hosted_tool_fees
from eventbus._reading.usage import field_at
from eventbus._reading.values import text_or_none
from eventbus.adapters import openai_usage, reported_cost, tool_request
from eventbus.integrations._sdk.reply import Json, MessageDraft, Reply, Share, ToolCallDraft, read_each

UNFINISHED = ("queued", "in_progress")
_CLIENT_CALLS = ("function", "custom_tool", "computer", "shell", "local_shell", "apply_patch")
_ARGUMENTS = ("action", "actions", "operation", "queries", "code", "revised_prompt")
_ARGUMENT_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# The reasons for an incomplete reply that Chat Completions has a word for.
_REASONS = {"max_output_tokens": "length"}


class ResponsesReply(Reply):
    def __init__(self) -> None:
        super().__init__()
        self._body: Json = {}
        #: The hosted calls, by their keys.
        self._hosted: dict[object, Json] = {}

    def read_messages(self, request: Json) -> list[Message]:
        system = [Message(request["instructions"], "system")] if request.get("instructions") else []
        items = request.get("input") or []
        return [*system, Message(items)] if isinstance(items, str) else [*system, *read_each(_messages, items)]

    def read_body(self, body: Json) -> None:
        self._read_head(body)
        if body.get("output"):  # some servers do not repeat what they have streamed
            self.draft, self._hosted = MessageDraft(), {}
            for position, item in enumerate(body["output"]):
                self._read_item(position, item)
        self.draft.finish_reason = body.get("status")
        if body.get("status") == "failed":
            self.fail(body.get("error"))

    def _read_head(self, body: Json) -> None:
        self._body, self.response_id, self.model_id = body, body.get("id"), body.get("model")

    def read_event(self, event: Json) -> str | None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            text: str = "" + event["delta"]
            self.draft.texts.append(text)
            return text
        if kind in _ARGUMENT_DELTAS:
            self.draft.calls.setdefault(_key(event), ToolCallDraft()).fragments.append(event["delta"])
        elif kind in _REASONING_DELTAS:
            self.draft.reasoning.append(event["delta"])
        elif kind == "response.refusal.delta":
            self.draft.refusal.append(event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done") and _is_call(event["item"]):
            self._read_item(_key(event), event["item"])
        elif kind in ("response.created", "response.queued"):
            self._read_head(event["response"])
        elif kind in _LAST_EVENTS:
            self.read_body({"status": kind.removeprefix("response."), **event["response"]})
            self.is_over = True
        elif kind == "error":
            self.fail(event.get("error") or {**event, "type": None})
        elif kind is None and event.get("event") == "error":  # as old releases of the SDK wrap it
            return self.read_event(event["data"])
        return None

    def _read_item(self, key: object, item: Json) -> None:
        draft = self.draft
        if _is_call(item):
            draft.calls[key] = call = _call(item)
            if call.is_hosted:
                self._hosted[key] = item
        elif item.get("type") == "message":
            draft.texts += [part["text"] for part in item["content"] if part["type"] == "output_text"]
            draft.refusal += [part["refusal"] for part in item["content"] if part["type"] == "refusal"]
        elif item.get("type") == "reasoning":
            for part in item.get("content") or item.get("summary") or ():
                draft.reasoning += ["\n\n" * any(draft.reasoning), field_at(part, "text")]

    @property
    def goes_on(self) -> bool:
        """Whether the provider is still at work on it, in the background."""
        status = self.draft.finish_reason
        return status in UNFINISHED or (status is None and self._body.get("background") is True)

    def completion(self) -> LlmCompletion:
        reported = None if self.goes_on else self._body.get("usage")
        usage = openai_usage(reported)
        if usage and (fees := self._fees()):
            usage += TokenUsage(details={name: count for name, count in fees.items() if name not in usage.details})
        tier, cost = text_or_none(self._body.get("service_tier")), reported_cost(reported)
        return self._drafted(usage, finish_reason=self._finish_reason(), service_tier=tier, reported_cost=cost)

    def _finish_reason(self) -> str | None:
        status = text_or_none(self.draft.finish_reason)
        if reason := text_or_none(field_at(self._body, "incomplete_details", "reason")):
            return _REASONS.get(reason, reason)
        if status == "completed" and len(self.draft.calls) > len(self._hosted):
            return "tool_calls"
        return status or ("in_progress" if self.goes_on else None)

    def _fees(self) -> Counter[str]:
        fees = hosted_tool_fees(self._body, self._hosted.values())
        if self._image_usage():
            del fees["image_generations"]
        return +fees

    def _image_usage(self) -> TokenUsage | None:
        usage = image_usage(field_at(self._body, "tool_usage", "image_gen"))
        return usage if usage and usage.total_tokens else None

    def shares(self) -> list[Share]:
        shares = [share for item in self._hosted.values() for share in svg_shares(item)]
        if usage := self._image_usage():
            tools = [tool for tool in self._body.get("tools") or () if field_at(tool, "type") == "image_generation"]
            shares.append(Share("image", tools[0].get("model") if tools else None, usage))
        return [] if self.goes_on else shares


class DecisionsReply(ResponsesReply):
    def read_messages(self, request: Json) -> list[Message]:
        return [*super().read_messages(request), Message(request.get("questions") or "")]

    def completion(self) -> LlmCompletion:
        # Decisions has rates of its own for the same models, which the tier selects.
        reply, usage = Message(self._body.get("answers") or "", "assistant"), self._body.get("usage")
        return LlmCompletion(
            reply,
            openai_usage(usage),
            model_id=text_or_none(self.model_id),
            service_tier="decisions",
            reported_cost=reported_cost(usage),
        )


def image_usage(reported: object) -> TokenUsage | None:
    """An image model's output is image tokens, unless it says how they divide."""
    usage = openai_usage(reported)
    if usage and usage.output_tokens and field_at(reported, "output_tokens_details") is None:
        return usage + TokenUsage(details={"output_image_tokens": usage.output_tokens})
    return usage


def svg_shares(image: Json) -> list[Share]:
    """A text model writes an SVG image."""
    usage = image.get("svg_usage")
    return [Share("svg", field_at(usage, "model"), openai_usage(usage))] if usage else []


def _key(event: Json) -> object:
    return event.get("item_id") or event.get("item", {}).get("id") or event.get("output_index")


def _is_call(item: Json) -> bool:
    return str(item.get("type")).endswith("_call")


def _call(item: Json) -> ToolCallDraft:
    tool = item["type"].removesuffix("_call")
    is_in_container = field_at(item, "environment", "type") == "container_reference"
    is_hosted = is_in_container or not (tool in _CLIENT_CALLS or item.get("execution") == "client")
    call = ToolCallDraft(item.get("name") or tool, item.get("call_id") or item.get("id"), is_hosted=is_hosted)
    arguments: Any = item.get("arguments") or item.get("input")
    if isinstance(arguments, str):
        call.fragments.append(arguments)
    else:
        call.whole = arguments or {name: item[name] for name in _ARGUMENTS if item.get(name)}
    return call


def _messages(item: Json) -> list[Message]:
    if _is_call(item) and not (call := _call(item)).is_hosted:
        return [Message("", "assistant", [tool_request(call.name, call.arguments, call.request_id)])]
    if str(item.get("type")).endswith("_call_output"):
        output, call_id = item.get("output") or "", text_or_none(item.get("call_id") or item.get("id"))
        content = [output] if isinstance(output, dict) else output
        return [Message(content, "tool", tool_result=ToolResult(output, call_id) if call_id else None)]
    if "role" in item:
        return [Message(item.get("content") or "", item["role"])]
    return [Message([item], "assistant")]  # reasoning, or the work of a hosted tool
