"""Turns WayFlow's live objects into the catalogue's payloads."""

import re
from collections.abc import Callable
from typing import Any

import eventbus as bus
from eventbus.adapters import field_at, openai_usage, provider_of, settings_of

_PROVIDERS = {"OpenAIModel": "openai", "GeminiModel": "gcp.gemini", "OCIGenAIModel": "oci", "OllamaModel": "ollama"}


def completion(reply: Any) -> bus.LlmCompletion:
    """WayFlow keeps only a part of a reply's usage. The request beneath its span gives the rest."""
    counts, usage = reply.token_usage, None
    if counts is not None and counts.exact_count:  # otherwise it is WayFlow's guess from the text's length
        usage = openai_usage(
            vars(counts) | {"input_tokens_details": vars(counts), "output_tokens_details": vars(counts)}
        )
    return bus.LlmCompletion(message(reply.message), usage)


def model(llm: Any) -> bus.LlmModel:
    return bus.LlmModel(llm.model_id, provider_of(field_at(llm, "base_url")) or _PROVIDERS.get(type(llm).__name__))


def prompt(given: Any) -> bus.Prompt:
    schema = given.response_format and given.response_format.to_json_schema()
    settings = settings_of(getattr(given.generation_config, "__dict__", {}) | {"response_format": schema})
    return bus.Prompt(list(map(message, given.messages)), list(map(tool, given.tools or ())), settings)


def message(given: Any) -> bus.Message:
    result = given.tool_result and tool_result(given.tool_result)
    requests = list(map(request, given.tool_requests or ()))
    return bus.Message(given.content, "tool" if result else given.role, requests, result)


def tool(given: Any) -> bus.Tool:
    return bus.Tool(given.name, given.description, {"type": "object", "properties": given.parameters})


def request(given: Any) -> bus.ToolRequest:
    answer = given._tool_execution_confirmed, given._tool_rejection_reason
    return bus.ToolRequest(given.name, given.args, given.tool_request_id, *answer)


def tool_result(given: Any) -> bus.ToolResult:
    return bus.ToolResult(given.content, given.tool_request_id)


def step_result(given: Any) -> bus.StepResult:
    return bus.StepResult(given.outputs, given.branch_name, given.step_type.name.lower())


def component(given: Any) -> bus.ConversationalComponent:
    return bus.ConversationalComponent(given.name, given.id, type(given).__name__)


def status(given: Any) -> str:
    """Such as "tool_request" for a `ToolRequestStatus`."""
    return re.sub("(?<!^)(?=[A-Z])", "_", type(given).__name__.removesuffix("Status")).lower()


def _state(given: Any) -> bus.AgentExecutionState | bus.FlowExecutionState:
    if hasattr(given, "step_history"):
        return bus.FlowExecutionState(
            given.current_step_name, given.step_history, given.variable_store, given.nesting_level
        )
    queue, current, tools = given.tool_call_queue, given.current_tool_request, given.current_retrieved_tools
    work = list(map(request, queue)), current and request(current), tools and list(map(tool, tools))
    return bus.AgentExecutionState(given.curr_iter, given.memory, given.plan, *work)


def _messages(given: Any) -> list[bus.Message]:
    """WayFlow takes text, a message, a list of them or a `MessageList`."""
    given = getattr(given, "messages", given)
    items = given if isinstance(given, list) else [given]
    return [bus.Message(each) if isinstance(each, str) else message(each) for each in items]


#: By the name of an event's field. Any other field is plain data.
READERS: dict[str, Callable[[Any], object]] = {
    "completion": completion,
    "conversational_component": component,
    "execution_state": _state,
    "execution_status": status,
    "llm": model,
    "message": message,
    "messages": _messages,
    "prompt": prompt,
    "step_result": step_result,
    "tool": tool,
    "tool_request": request,
    "tool_result": tool_result,
    **dict.fromkeys(["step", "context_provider"], lambda given: given.name),
    "conversation": lambda given: given.conversation_id,
}
