"""pydantic-ai's messages and usage, as ours."""

from collections.abc import Iterator
from typing import Any

from eventbus import LlmCompletion, LlmModel, Message, Prompt, TokenUsage, Tool, ToolRequest, ToolResult
from eventbus._formats.values import text_or_none, usage_or_none
from eventbus.adapters import prefixed_model, reported_cost, settings_of, tool_request

_PARTS = ("cache_read_tokens", "cache_write_tokens", "output_reasoning_tokens")
# pydantic-ai's other counts have genai-prices' names, as our details do.
_NOT_DETAILS = {"input_tokens", "output_tokens", "unmeasured_requests", "cost", *_PARTS}
_OPENAI_FEES = {
    "code_execution": "code_executions",
    "file_search": "storage_searches",
    "image_generation": "image_generations",
}
_TIER_SETTINGS = {
    "anthropic_speed": "speed",
    **{f"{api}_service_tier": "service_tier" for api in ("openai", "groq", "google_interactions")},
}


def model_of(model: Any) -> LlmModel:
    return prefixed_model(f"{model.system}/{model.model_name}", model.base_url)


def request_of(call: Any) -> ToolRequest:
    return tool_request(call.tool_name, call.args, call.tool_call_id)


def prompt_of(model: Any, history: list[Any], settings: Any, parameters: Any, is_streamed: bool) -> Prompt:
    instructions = "\n\n".join(part.content for part in parameters.instruction_parts or ())
    instructions = instructions or (history and getattr(history[-1], "instructions", None)) or ""
    messages = [Message(instructions, "system")] if instructions else []
    for turn in history:
        messages += [_reply_of(turn)] if turn.kind == "response" else _messages_of(turn)
    definitions = [*parameters.function_tools, *parameters.output_tools]
    tools = [Tool(tool.name, tool.description, tool.parameters_json_schema) for tool in definitions]
    tools += [Tool(tool.kind) for tool in parameters.native_tools]
    given = {**(model.settings or {}), **(settings or {}), "stream": is_streamed or None}
    given |= {name: given[key] for key, name in _TIER_SETTINGS.items() if key in given}
    if parameters.output_object and not parameters.output_tools:  # an output tool has the same schema
        given["response_format"] = parameters.output_object.json_schema
    return Prompt(messages, tools, settings_of(given))


def _messages_of(request: Any) -> Iterator[Message]:
    for part in request.parts:
        content = getattr(part, "content", None)
        if hasattr(part, "model_response_str"):
            yield Message(part.model_response_str(), "tool", tool_result=ToolResult(content, part.tool_call_id))
        elif hasattr(part, "model_response"):
            yield Message(part.model_response())
        elif isinstance(content, str):
            yield Message(content, "system" if part.part_kind == "system-prompt" else "user")
        elif part.part_kind == "user-prompt":
            yield Message([_content_part(item) for item in content or ()])


def _content_part(item: Any) -> dict[str, Any]:
    text = item if isinstance(item, str) else text_or_none(getattr(item, "content", None))
    return {"type": getattr(item, "kind", "unknown")} if text is None else {"type": "text", "text": text}


def _reply_of(response: Any) -> Message:
    return Message(response.text or "", "assistant", [request_of(call) for call in response.tool_calls])


def usage_of(usage: Any) -> TokenUsage | None:
    """pydantic-ai says 0 for what it was not told."""
    if getattr(usage, "unmeasured_requests", 0) or not (usage.input_tokens or usage.output_tokens):
        return None
    details = {
        name: count
        for name, count in vars(usage).items()
        if name not in _NOT_DETAILS and type(count) in (int, float) and "text_" not in name
    }
    parts = [getattr(usage, name, 0) or None for name in _PARTS]
    return usage_or_none(usage.input_tokens, usage.output_tokens, *parts, details=details)


def is_in_background(response: Any) -> bool:
    return getattr(response, "state", None) == "suspended" and bool((response.provider_details or {}).get("background"))


def _uncounted(response: Any, usage: TokenUsage) -> dict[str, int]:
    """What is billed and is not in the library's counts. The last two have no rate, so totals show a gap."""
    calls = [part.tool_name for part in response.parts if part.part_kind == "builtin-tool-call"]
    is_openai = response.provider_name in ("openai", "azure")
    counts = {detail: calls.count(tool) for tool, detail in _OPENAI_FEES.items() if is_openai}
    region = (response.provider_details or {}).get("inference_geo")
    counts["regional_requests"] = int(region not in (None, "", "global", "not_available"))
    counts["advisor_requests"] = response.usage.details.get("advisor_iterations", 0)  # the advisor's model is lost
    return {name: count for name, count in counts.items() if count and name not in usage.details}


def completion_of(response: Any) -> LlmCompletion:
    details, is_pending = response.provider_details or {}, is_in_background(response)
    usage = None if is_pending else usage_of(response.usage)
    hosted = [request_of(part) for part in response.parts if part.part_kind == "builtin-tool-call"]
    if usage and (extras := _uncounted(response, usage)):
        usage += TokenUsage(details=extras)
    return LlmCompletion(
        _reply_of(response),
        usage,
        "in_progress" if is_pending else text_or_none(details.get("finish_reason")) or response.finish_reason,
        text_or_none(response.model_name),
        text_or_none(response.provider_response_id),
        service_tier=text_or_none(details.get("service_tier")),
        reported_cost=reported_cost(details),
        reasoning=response.thinking or None,
        hosted_tool_calls=hosted or None,
    )


def text_in(event: Any) -> str | None:
    """The text that an event of a stream adds to the reply."""
    if event.event_kind == "part_start" and event.part.part_kind == "text":
        return text_or_none(event.part.content)
    if event.event_kind == "part_delta" and event.delta.part_delta_kind == "text":
        return text_or_none(event.delta.content_delta)
    return None
