"""Turns WayFlow's live objects into the catalogue's payloads."""

import re
from collections.abc import Callable
from typing import Any

import eventbus as bus
from eventbus._reading.usage import field_at
from eventbus.adapters import chat_completion, openai_usage, provider_of, responses_completion, settings_of

_PROVIDERS = {"OpenAIModel": "openai", "GeminiModel": "gcp.gemini", "OCIGenAIModel": "oci", "OllamaModel": "ollama"}
_BILL = "_eventbus_bill"
_KEPT = "token_usage reported_cost finish_reason model_id service_tier reasoning hosted_tool_calls".split()
_BILLED_BY = ("model", "service_tier", "usage", "status", "output", "tool_usage")


def keep_bill(counts: Any, data: dict[str, Any]) -> None:
    """WayFlow keeps only a part of a reply's usage. The rest goes along with that, to the end of the span."""
    whole = (responses_completion if "output" in data else chat_completion)(
        data if "usage" in data else {"usage": data}
    )
    vars(counts)[_BILL] = {name: getattr(whole, name) for name in _KEPT}


def add_to_reply(reply: dict[str, Any], event: dict[str, Any]) -> None:
    """Fold a stream's event into the body that a whole reply would have had, as far as the bill needs."""
    body = event.get("response") or event
    reply.update({key: body[key] for key in _BILLED_BY if body.get(key)})
    for choice in event.get("choices") or ():
        if choice.get("finish_reason") and not choice.get("index"):
            reply["choices"] = [choice]
    if "response" in event:
        reply.setdefault("output", [])


def completion(reply: Any) -> bus.LlmCompletion:
    counts, bill = reply.token_usage, dict[str, Any]()
    if counts is not None and counts.exact_count:  # otherwise it is WayFlow's guess from the text's length
        details = {"input_tokens_details": vars(counts), "output_tokens_details": vars(counts)}
        bill = vars(counts).pop(_BILL, None) or {"token_usage": openai_usage(vars(counts) | details)}
    return bus.LlmCompletion(message(reply.message), **bill)


def model(llm: Any) -> bus.LlmModel:
    return bus.LlmModel(llm.model_id, provider_of(field_at(llm, "base_url")) or _PROVIDERS.get(type(llm).__name__))


def prompt(given: Any) -> bus.Prompt:
    settings = given.generation_config and settings_of(vars(given.generation_config))
    return bus.Prompt(list(map(message, given.messages)), list(map(tool, given.tools or ())), settings)


def message(given: Any) -> bus.Message:
    result = given.tool_result and tool_result(given.tool_result)
    requests = list(map(request, given.tool_requests or ()))
    return bus.Message(given.content, "tool" if result else given.role, requests, result)


def tool(given: Any) -> bus.Tool:
    return bus.Tool(given.name, given.description)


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
