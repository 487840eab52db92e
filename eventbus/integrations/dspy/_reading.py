"""Reads DSPy's requests and responses, which are the same for every engine."""

from typing import Any

from eventbus import LlmCompletion, Message, Prompt, Tool, ToolResult
from eventbus.adapters import openai_usage, settings_of, tool_request

_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "service_tier")


def model_id(name: str) -> str:
    """Without the prefix by which DSPy chooses a client. The wire tells the provider."""
    return name.partition("/")[2] or name


def prompt_of(request: Any) -> Prompt:
    messages = [Message(_content(request.system), "system")] if request.system else []
    for message in request.messages:
        results = [ToolResult(_content(part.content), part.id) for part in message.parts if part.type == "tool_result"]
        messages += [Message(each.content, "tool", tool_result=each) for each in results] or [_message(message)]
    tools = [
        Tool(each.name, getattr(each, "description", None), getattr(each, "parameters", None)) for each in request.tools
    ]
    return Prompt(messages, tools, settings_of({name: getattr(request.config, name, None) for name in _SETTINGS}))


def completion_of(result: Any) -> LlmCompletion:
    response = result.responses[0]
    return LlmCompletion(_message(response.message), openai_usage(result.usage), finish_reason=response.finish_reason)


def _message(message: Any) -> Message:
    calls = [tool_request(part.name, part.input, part.id) for part in message.parts if part.type == "tool_call"]
    return Message(_content(message.parts), message.role, calls)


def _content(parts: Any) -> Any:
    """Media keeps only its kind."""
    if isinstance(parts, str):
        return parts
    said = [part for part in parts if part.type not in ("tool_call", "thinking")]
    if all(part.type == "text" for part in said):
        return "".join(part.text for part in said)
    return [{"type": "text", "text": part.text} if part.type == "text" else {"type": part.type} for part in said]
