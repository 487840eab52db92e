"""OpenAI's Responses format, and Decisions, which takes the same input.

Prompts and whole replies may be mappings or objects with attributes.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage, Tool, ToolRequest, ToolResult
from eventbus._formats.chat import written_tool_calls
from eventbus._formats.gemini import HostedTools
from eventbus._formats.interactions import interaction_usage
from eventbus._formats.media import image_usage, svg_shares
from eventbus._formats.reply import Json, MessageDraft, Reply, Share, ToolCallDraft, read_each
from eventbus._formats.values import count_at, field_at, openai_usage, plain, reported_cost, text_or_none
from eventbus._formats.writing import finish_word, known, pieces_of

UNFINISHED = ("queued", "in_progress")
_CLIENT_CALLS = ("function", "custom_tool", "computer", "shell", "local_shell", "apply_patch")
_ARGUMENTS = ("action", "actions", "operation", "queries", "code", "revised_prompt")
_ARGUMENT_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
# By an item's type, the fields that start empty in a stream.
_STREAMED = {"function_call": ("arguments",), "message": ("content",), "reasoning": ("summary", "content")}
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# The hosted tools that have a fee, and the details that count them.
_FEES = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
    "shell_call": "code_executions",
    "image_generation_call": "image_generations",
}
# On these models, which do not reason, `web_search_preview` costs more than the listed rate for a search.
_DEARER_PREVIEW = re.compile(r"gpt-4|\bchat\b")


def responses_messages(instructions: object, items: object) -> list[Message]:
    """A request's instructions and input. An item that cannot be read is left out, with a warning."""
    messages = [Message(instructions, "system")] if isinstance(instructions, str | list) and instructions else []
    if not isinstance(items, list | tuple):  # an iterator is for the library to consume
        return [*messages, Message(items)] if isinstance(items, str) else messages
    return messages + read_each(_messages, items)


def responses_completion(reply: object) -> LlmCompletion:
    """A whole reply, with its usage, tier, reported cost, reasoning and hosted tool calls."""
    reading = ResponsesReply()
    reading.read_body(reply)
    return reading.completion()


def responses_tool_request(item: object) -> ToolRequest:
    """The call that an item asks for. One with no name, such as a `shell_call`, is named for its type."""
    return _call(item).request()


class ResponsesReply(Reply):
    format_name = "responses"
    in_last_event = b'"response"'

    def __init__(self) -> None:
        super().__init__()
        self._body: Any = None
        #: The hosted calls, by their keys.
        self._hosted: dict[object, Any] = {}
        self._offered: list[str] = []
        #: The items that a stream has finished.
        self._items: list[Json] = []

    def read_tools(self, request: Json) -> list[Tool]:
        tools = super().read_tools(request)
        self._offered = [tool.name for tool in tools]
        return tools

    def read_messages(self, request: Json) -> list[Message]:
        return responses_messages(request.get("instructions"), request.get("input"))

    def read_body(self, body: Any) -> None:
        self._read_head(body)
        if output := field_at(body, "output"):  # some servers do not repeat what they have streamed
            self.draft, self._hosted = MessageDraft(), {}
            for position, item in enumerate(output):
                self._read_item(position, item)
        self.draft.finish_reason = field_at(body, "status")
        if self.draft.finish_reason == "failed":
            self.fail(plain(field_at(body, "error")))

    def _read_head(self, body: Any) -> None:
        self._body, self.response_id, self.model_id = body, field_at(body, "id"), field_at(body, "model")

    def read_event(self, event: Json) -> str | None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            return self._add_text(event["delta"])
        if kind in _ARGUMENT_DELTAS:
            self.draft.calls.setdefault(_key(event), ToolCallDraft()).fragments.append(event["delta"])
        elif kind in _REASONING_DELTAS:
            self.draft.reasoning.append(event["delta"])
        elif kind == "response.refusal.delta":
            self.draft.refusal.append(event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done"):
            if _is_call(item := event["item"]):
                self._read_item(_key(event), item)
            if kind.endswith("done"):
                self._items.append(item)
        elif kind in ("response.created", "response.queued"):
            self._read_head(event["response"])
        elif kind in LAST_EVENTS:
            self.read_body({"status": kind.removeprefix("response."), **event["response"]})
            self.is_over = True
        elif kind == "error":
            self.fail(event.get("error") or {**event, "type": None})
        return None

    def _read_item(self, key: object, item: object) -> None:
        draft, parts = self.draft, field_at(item, "content") or field_at(item, "summary") or ()
        if _is_call(item):
            draft.calls[key] = call = _call(item)
            if call.is_hosted:
                self._hosted[key] = item
        elif field_at(item, "type") == "message":
            draft.texts += _texts(parts, "text")
            draft.refusal += _texts(parts, "refusal")
        elif field_at(item, "type") == "reasoning":
            for thought in _texts(parts, "text"):
                draft.reasoning += ["\n\n" * any(draft.reasoning), thought]

    @property
    def goes_on(self) -> bool:
        """Whether the provider is still at work on it, in the background."""
        status = self.draft.finish_reason
        return status in UNFINISHED or (status is None and field_at(self._body, "background") is True)

    def completion(self) -> LlmCompletion:
        reported = None if self.goes_on else field_at(self._body, "usage")
        usage = openai_usage(reported)
        if usage and (fees := self._fees()):
            usage += TokenUsage(details={name: count for name, count in fees.items() if name not in usage.details})
        tier, cost = text_or_none(field_at(self._body, "service_tier")), reported_cost(reported)
        miss, reason = text_or_none(field_at(self._body, "prompt_cache_diagnostics", "reason")), self._finish_reason()
        return self._drafted(usage, finish_reason=reason, service_tier=tier, reported_cost=cost, cache_miss_reason=miss)

    def _said(self) -> Any:
        """A library's own objects are not what the provider said, and a stream that broke off has not said it all."""
        is_whole = type(self._body) is dict and self.draft.finish_reason is not None
        items = (self._body.get("output") or self._items) if is_whole else ()
        return items if all(type(item) is dict for item in items) else None

    def _finish_reason(self) -> str | None:
        status = text_or_none(self.draft.finish_reason)
        if reason := text_or_none(field_at(self._body, "incomplete_details", "reason")):
            return "length" if reason == "max_output_tokens" else reason  # as Chat Completions says it
        if status == "completed" and len(self.draft.calls) > len(self._hosted):
            return "tool_calls"
        return status or ("in_progress" if self.goes_on else None)

    def _fees(self) -> Counter[str]:
        """What is billed for the items that the provider ran itself, under the names of usage details."""
        fees = Counter(_FEES[field_at(item, "type")] for item in self._hosted.values() if _has_fee(item))
        if (searches := count_at(self._body, "tool_usage", "web_search", "num_requests")) is not None:
            fees["web_searches"] = searches
        if self._image_usage():
            del fees["image_generations"]
        if fees["web_searches"] and _DEARER_PREVIEW.search(str(self.model_id)):
            echoed = [str(field_at(tool, "type")) for tool in field_at(self._body, "tools") or ()]
            if any(name.startswith("web_search_preview") for name in (*self._offered, *echoed)):
                fees["preview_web_searches"] = fees.pop("web_searches")
        return +fees

    def _image_usage(self) -> TokenUsage | None:
        usage = image_usage(field_at(self._body, "tool_usage", "image_gen"))
        return usage if usage and usage.total_tokens else None

    def shares(self) -> list[Share]:
        shares = [share for item in self._hosted.values() for share in svg_shares(item)]
        if usage := self._image_usage():
            offered = field_at(self._body, "tools") or ()
            tool = next((each for each in offered if field_at(each, "type") == "image_generation"), None)
            shares.append(Share("image", field_at(tool, "model"), usage))
        return [] if self.goes_on else shares

    def _spell(self, reply: LlmCompletion) -> list[Json]:
        text, refusal, items = str(reply), field_at(reply.message.extra, "refusal"), list[Json]()
        if reply.reasoning:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": reply.reasoning}]})
        if text or refusal or not reply.message.tool_requests:
            said = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            part = {"type": "refusal", "refusal": refusal} if refusal and not text else said
            items.append({"type": "message", "role": "assistant", "content": [part]})
        for call in written_tool_calls(reply.message):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
        return [item | {"id": f"{reply.response_id}_{at}", "status": "completed"} for at, item in enumerate(items)]

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        word = finish_word(reply, "responses")
        reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(word)
        body = {"id": reply.response_id, "object": "response", "created_at": 1, "model": reply.model_id, "error": None}
        ending = known(status="incomplete" if reason else "completed", incomplete_details=known(reason=reason))
        offer = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return body | offer | ending | {"output": self._to_write(reply), "usage": _written_usage(reply.token_usage)}

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        whole = self.write_body(request, reply)
        events: list[Any] = [("created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}})]
        for index, item in enumerate(whole["output"]):
            empty = {name: type(item[name])() for name in _STREAMED.get(item["type"], ()) if name in item}
            place = {"output_index": index, "item_id": item.get("id")}
            begun = item | empty | {"status": "in_progress"}
            events.append(("output_item.added", {"output_index": index, "item": begun}))
            events += [(kind, place | fields) for kind, fields in _item_events(item)]
            events.append(("output_item.done", {"output_index": index, "item": item}))
        events.append((whole["status"], {"response": whole}))
        return [{"type": f"response.{kind}", "sequence_number": n} | each for n, (kind, each) in enumerate(events)]


class DecisionsReply(ResponsesReply):
    def read_messages(self, request: Json) -> list[Message]:
        return [*super().read_messages(request), Message(_as_content(request.get("questions")))]

    def completion(self) -> LlmCompletion:
        reply, usage = Message(_as_content(field_at(self._body, "answers")), "assistant"), field_at(self._body, "usage")
        if field_at(usage, "total_input_tokens") is not None:  # Gemini's API of this name has models of its own
            return LlmCompletion(reply, interaction_usage(usage, "", HostedTools()))
        # OpenAI's has rates of its own for the same models, which the tier selects.
        bill: Json = {"service_tier": "decisions", "reported_cost": reported_cost(usage)}
        return LlmCompletion(reply, openai_usage(usage), model_id=text_or_none(self.model_id), **bill)

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        raise NotImplementedError


def _as_content(value: Any) -> Any:
    """OpenAI has a list of questions or answers, and other providers have a mapping by name."""
    return [value] if isinstance(value, Mapping) else value or ""


def _item_events(item: Json) -> list[tuple[str, Json]]:
    if item["type"] == "function_call":
        done = {"name": item["name"], "arguments": item["arguments"]}
        return [("function_call_arguments.delta", {"delta": item["arguments"]}), ("function_call_arguments.done", done)]
    names = _STREAMED.get(item["type"], ())
    return [each for name in names for at, part in enumerate(item.get(name) or ()) for each in _events(name, at, part)]


def _events(name: str, index: int, part: Json) -> list[tuple[str, Json]]:
    """Those of one part of an item's content or summary."""
    holder, place = "content_part", dict[str, Any](content_index=index, logprobs=[])
    kind, key = part["type"], "refusal" if part["type"] == "refusal" else "text"
    if name == "summary":
        holder, place, kind = "reasoning_summary_part", {"summary_index": index}, "reasoning_summary_text"
    return [
        (f"{holder}.added", place | {"part": part | {key: ""}}),
        *((f"{kind}.delta", place | {"delta": piece}) for piece in pieces_of(part.get(key))),
        (f"{kind}.done", place | {key: part.get(key)}),
        (f"{holder}.done", place | {"part": part}),
    ]


def _written_usage(usage: TokenUsage | None) -> Json | None:
    """The SDK's types require the details."""
    if usage is None:
        return None
    return known(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        input_tokens_details={name: getattr(usage, name) or 0 for name in ("cached_tokens", "cache_write_tokens")},
        output_tokens_details={"reasoning_tokens": usage.reasoning_tokens or 0},
    )


def _key(event: Json) -> object:
    return event.get("item_id") or event.get("item", {}).get("id") or event.get("output_index")


def _is_call(item: object) -> bool:
    return str(field_at(item, "type")).endswith("_call")


def _call(item: object) -> ToolCallDraft:
    tool = str(field_at(item, "type")).removesuffix("_call")
    is_in_container = str(field_at(item, "environment", "type")).startswith("container")
    is_hosted = is_in_container or not (tool in _CLIENT_CALLS or field_at(item, "execution") == "client")
    request_id = field_at(item, "call_id") or field_at(item, "id")
    call = ToolCallDraft(field_at(item, "name") or tool, request_id, is_hosted=is_hosted)
    arguments = field_at(item, "arguments") or field_at(item, "input")
    if isinstance(arguments, str):
        call.fragments.append(arguments)
    else:
        call.whole = plain(arguments) or {name: plain(value) for name in _ARGUMENTS if (value := field_at(item, name))}
    return call


def _messages(item: object) -> list[Message]:
    if _is_call(item) and not _call(item).is_hosted:
        return [Message("", "assistant", [responses_tool_request(item)])]
    if str(field_at(item, "type")).endswith("_call_output"):
        output = field_at(item, "output") or ""
        call_id = text_or_none(field_at(item, "call_id") or field_at(item, "id"))
        content = output if isinstance(output, str | list) else [output]
        return [Message(content, "tool", tool_result=ToolResult(output, call_id) if call_id else None)]
    if role := field_at(item, "role"):
        return [Message(field_at(item, "content") or "", role)]
    if not (isinstance(item, Mapping) or field_at(item, "type")):
        raise TypeError("not an item")
    return [Message([item], "assistant")]  # reasoning, or the work of a hosted tool


def _has_fee(item: object) -> bool:
    """Whether a hosted call is billed. Opening a page that a search found is not."""
    is_browsing = field_at(item, "action", "type") in ("open_page", "find_in_page", "find")
    return field_at(item, "type") in _FEES and field_at(item, "status") != "failed" and not is_browsing


def _texts(parts: Any, name: str) -> list[str]:
    return [text for part in parts or () if (text := text_or_none(field_at(part, name)))]
