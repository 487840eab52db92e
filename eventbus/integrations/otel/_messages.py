"""Prompts and completions, already masked, in the GenAI conventions' form. Any value may be a marker."""

from collections.abc import Mapping
from typing import Any

from eventbus._text.describe import unless_masked

_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed")
_SETTING_NAMES = {
    **{name: name for name in _SETTINGS},
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
}
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "completed": "stop",
    "max_tokens": "length",
    "max_output_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
    "safety": "content_filter",
    "function_call": "tool_call",
    "tool_calls": "tool_call",
    "tool_use": "tool_call",
}


def prompt_attributes(prompt: dict[str, Any]) -> dict[str, Any]:
    tools = [{"type": "function", **tool} for tool in _as_list(prompt.get("tools")) if isinstance(tool, dict)]
    attributes: dict[str, Any] = {
        "gen_ai.input.messages": [_message(each) for each in _as_list(prompt.get("messages"))],
        "gen_ai.tool.definitions": tools,
    }
    if isinstance(config := prompt.get("generation_config"), dict):
        for given, name in _SETTING_NAMES.items():
            if isinstance(config.get(given), int | float):
                attributes[f"gen_ai.request.{name}"] = config[given]
        stops = _as_list(config.get("stop") or config.get("stop_sequences"))
        attributes["gen_ai.request.stop_sequences"] = [stop for stop in stops if isinstance(unless_masked(stop), str)]
    return attributes


def shape_attributes(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a request's own settings say of the form of its reply. No text of theirs is copied."""
    attributes: dict[str, Any] = {}
    if config.get("stream") is True:  # a stream of tool calls has no chunks to tell by
        attributes["gen_ai.request.stream"] = True
    if type(choices := config.get("n")) is int and 1 < choices < 1 << 63:
        attributes["gen_ai.request.choice.count"] = choices
    holders = [each for each in map(config.get, ("text", "output_config")) if isinstance(each, Mapping)]
    formats = [config.get("response_format"), *(each.get(key) for each in holders for key in ("format", "textFormat"))]
    if asked := next(filter(None, formats), None):
        kind = asked.get("type") if isinstance(asked, Mapping) else asked
        attributes["gen_ai.output.type"] = "text" if kind == "text" else "json"
    return attributes


def completion_attributes(completion: dict[str, Any], outcome: object) -> dict[str, Any]:
    messages = [_message(each) for each in (completion.get("message"), *_as_list(completion.get("alternatives")))]
    reasons = iter([completion.get("finish_reason"), *_as_list(completion.get("alternative_finish_reasons"))])
    for message in messages:
        reason = str(next(reasons, None) or ("stop" if outcome == "ok" else "error")).lower()
        message["finish_reason"] = _FINISH_REASONS.get(reason, reason)
    hosted = [_hosted_call(each) for each in _as_list(completion.get("hosted_tool_calls")) if isinstance(each, dict)]
    thought = unless_masked(completion.get("reasoning"))
    messages[0]["parts"][:0] = [{"type": "reasoning", "content": thought}, *hosted] if thought else hosted
    return {"gen_ai.output.messages": messages}


def _hosted_call(request: dict[str, Any]) -> dict[str, Any]:
    call = {"type": request.get("name"), "arguments": request.get("inputs")}
    return {"type": "server_tool_call", "id": request.get("id"), "name": request.get("name"), "server_tool_call": call}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        message = {"content": message}
    if isinstance(result := message.get("tool_result"), dict):
        parts = [{"type": "tool_call_response", "id": result.get("tool_request_id"), "response": result.get("output")}]
    else:
        parts = [_part(part) for part in _as_list(message.get("content"))]
    for request in _as_list(message.get("tool_requests")):
        if isinstance(request, dict):
            call = {"id": request.get("id"), "name": request.get("name"), "arguments": request.get("inputs")}
            parts.append({"type": "tool_call", **call})
    return {"role": message.get("role", "user"), "parts": parts}


def _part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "content": str(part)}
    if isinstance(part.get("text"), str):
        return {"type": "text", "content": part["text"]}
    return {"type": "unknown", **part}  # the conventions allow a provider's own part types
