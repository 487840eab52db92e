"""Records smolagents' agents, with their steps, model calls, tools and managed agents."""

import contextlib
from collections.abc import Generator, Iterator
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import eventbus as bus
from eventbus._formats.routes import unless_zero
from eventbus._formats.values import text_or_none
from eventbus._support.patches import Function, holding, require, through
from eventbus.adapters import (
    Adapter,
    Patches,
    Refusals,
    chat_messages,
    contained,
    denial_in,
    field_at,
    openai_usage,
    prefixed_model,
    provider_of,
    read_or,
    settings_of,
    tool_request,
)
from eventbus.integrations._frameworks import call_tool, hear_requests_beneath, request_span, runs_tools

__all__ = ["instrument", "uninstrument"]

_smolagents = require("smolagents", "smolagents", __name__)
_PROVIDERS = {"AzureOpenAIModel": "azure.ai.openai", "OpenAIModel": "openai", "AmazonBedrockModel": "aws.bedrock"}
_ARGUMENTS = ("messages", "stop_sequences", "response_format", "tools_to_call_from")
_refusals = Refusals()
_END = object()
_Items = Generator[Any, None, None]


class _Step(NamedTuple):
    agent: object
    #: The calls that the model asked for. A tool is not told its call's id.
    requests: list[bus.ToolRequest]


_current_step: ContextVar[_Step | None] = ContextVar("eventbus.smolagents_step", default=None)
_running_tool: ContextVar[object] = ContextVar("eventbus.smolagents_tool", default=None)


def _in_own_context(items: _Items) -> _Items:
    """Keeps a generator's open spans from its consumer. Unlike `bind`, it takes the blocks of its first step."""
    context = copy_context()
    try:
        while (item := context.run(next, items, _END)) is not _END:
            yield item
    finally:
        context.run(items.close)


def _run(
    patches: Patches, original: Function, /, agent: Any, task: Any, stream: bool = False, *args: Any, **kwargs: Any
) -> Any:
    if stream:  # the blocks that count are those around its first step
        return _streamed_run(patches, agent, task, original(agent, task, stream, *args, **kwargs))
    if not _adapter.is_heard:
        return original(agent, task, stream, *args, **kwargs)
    with _agent(patches, agent, task) as block:
        result = original(agent, task, stream, *args, **kwargs)
        block.set_result(result.output if isinstance(result, _smolagents.RunResult) else result)
        return result


def _streamed_run(patches: Patches, agent: Any, task: Any, items: _Items) -> _Items:
    def observed() -> _Items:
        with _agent(patches, agent, task) as block:
            for item in items:
                is_last = isinstance(item, _smolagents.FinalAnswerStep)
                if is_last:
                    block.set_result(item.output)
                try:
                    yield item
                except GeneratorExit as leaving:
                    try:
                        items.close()
                    except RuntimeError:  # smolagents yields once more as it is closed
                        block.end(leaving)
                        raise
                    if not is_last:
                        raise
                    return

    yield from _in_own_context(observed()) if _adapter.is_heard else items


@contextlib.contextmanager
def _agent(patches: Patches, agent: Any, task: Any) -> Iterator[bus.RunSpanBlock]:
    with contained("a smolagents agent's own classes"):
        _wrap_classes(patches, type(agent), type(agent.model), *map(type, agent.tools.values()))
    block = bus.agent_span(text_or_none(agent.name) or type(agent).__name__, task)
    with _refusals.carried(block, catches=True):
        yield block
        last = agent.memory.steps[-1] if agent.memory.steps else None
        if isinstance(field_at(last, "error"), _smolagents.AgentMaxStepsError):
            block.set_status("max_steps")


def _step(name: str, original: Function, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    items = original(agent, *args, **kwargs)
    if not _adapter.is_heard or field_at(_current_step.get(), "agent") is agent:  # a subclass has called its base
        return items
    return _watch_step(name, agent, args[0] if args else None, items)


def _watch_step(name: str, agent: Any, memory: Any, items: _Items) -> _Items:
    block = bus.step_span(name, {"step_number": agent.step_number})
    state, is_action, is_over = bus.AgentExecutionState(agent.step_number), name == "action", False
    step = _Step(agent, requests := list[bus.ToolRequest]())
    with _refusals.carried(block, catches=True), contextlib.closing(items), holding(_current_step, step):
        runs_tools(block.span)
        try:
            if is_action:
                bus.record_event(bus.AgentExecutionIterationStartedEvent(execution_state=state))
            for item in items:
                is_over = _read_step(block, agent, item, requests)
                yield item
        except GeneratorExit:
            if not is_over:  # else the step is done, and a check of its answer has failed, say
                raise
        except (_smolagents.AgentParsingError, _smolagents.AgentToolCallError) as error:
            text = field_at(memory, "model_output") or [request.args for request in requests]
            bus.record_event(bus.LlmOutputParseErrorEvent(text=str(text), exception=error))
            raise
        finally:
            if is_action:
                block.record(bus.AgentExecutionIterationFinishedEvent, execution_state=state)


def _read_step(block: bus.SpanBlock, agent: Any, item: Any, requests: list[bus.ToolRequest]) -> bool:
    """Returns whether the item is the step's last."""
    if isinstance(item, _smolagents.ToolCall):
        if isinstance(agent, _smolagents.CodeAgent):
            block.record(bus.LlmOutputParsedEvent, output={"code": item.arguments})
        else:
            requests.append(request := tool_request(item.name, item.arguments, item.id))
            block.record(bus.LlmOutputParsedEvent, output={"tool": request.name, "args": request.args})
            if request.name not in agent.tools and request.name not in agent.managed_agents:
                block.record(bus.ToolNotFoundEvent, tool_request=request)
    elif isinstance(item, _smolagents.PlanningStep):
        block.set_result(bus.StepResult({"plan": item.plan}, step_type="planning"))
        return True
    elif isinstance(item, _smolagents.agents.ActionOutput):
        branch = "final_answer" if item.is_final_answer else None
        block.set_result(bus.StepResult({"output": item.output}, branch, "action"))
        return True
    return False


def _tool(original: Function, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Also around a managed agent, which is a tool to its manager."""
    # Answering is no tool call, and so no limit refuses a reply that has been paid for.
    if not _adapter.is_heard or _running_tool.get() is tool or field_at(tool, "name") == "final_answer":
        return original(tool, *args, **kwargs)
    block = _tool_block(tool, args, {key: kwargs[key] for key in kwargs if key != "sanitize_inputs_outputs"})
    with holding(_running_tool, tool):  # a subclass's `__call__` may go on to its base's
        return call_tool(_refusals, block, lambda: original(tool, *args, **kwargs))


def _tool_block(tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bus.SpanBlock:
    name = text_or_none(field_at(tool, "name")) or type(tool).__name__
    inputs = field_at(tool, "inputs") or {"task": None}
    is_packed = len(args) == 1 and not kwargs and isinstance(args[0], dict) and all(key in inputs for key in args[0])
    request = _request_for(name, args[0] if is_packed else dict(zip(inputs, args, strict=False)) | kwargs)
    return bus.tool_span(bus.Tool(name, text_or_none(field_at(tool, "description"))), request)


def _telling_denials(execute_tool_call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """As an error, one call's denial would keep the results of the calls beside it from the model."""
    try:
        return execute_tool_call(*args, **kwargs)
    except _smolagents.AgentToolExecutionError as error:
        if not (denial := denial_in(error)):
            raise
        return f"Error: {denial}"


def _request_for(name: str, args: dict[str, Any]) -> bus.ToolRequest:
    waiting = field_at(_current_step.get(), "requests") or []

    def differs(request: bus.ToolRequest) -> bool:
        # Not by equality: an argument may have been replaced by a variable's value, such as an array.
        return any(args.get(key) is not value for key, value in request.args.items())

    for request in sorted((each for each in waiting.copy() if each.name == name), key=differs):
        with contextlib.suppress(ValueError):  # a parallel call has taken it
            waiting.remove(request)
            return bus.ToolRequest(name, args, request.tool_request_id)
    return bus.ToolRequest(name, args)


def _timeout(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A `CodeAgent` runs its code, and so its tools, on a thread that has no context."""
    limit = original(*args, **kwargs)
    return lambda code: limit(bus.bind(_refusals.carried(catches=True)(code)))


def _generating(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    block = _span(model, args, kwargs)
    with _refusals.carried(block, catches=False):
        yield lambda reply: block.set_result(read_or(None, "a smolagents model's reply", _completion, reply))


def _generate_stream(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> _Items:
    deltas = original(model, *args, **kwargs)
    yield from _in_own_context(_streamed(deltas, model, args, kwargs)) if _adapter.is_heard else deltas


def _streamed(deltas: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Items:
    block, seen = _span(model, args, kwargs), []
    with _refusals.carried(block, catches=False):
        block.expect_request(own_chunks=True)
        try:
            for delta in deltas:
                seen.append(delta)
                if text := field_at(delta, "content"):
                    block.add_chunk(str(text))
                yield delta
        finally:
            if close := getattr(deltas, "close", None):
                close()
            whole = read_or(None, "a smolagents model's stream", _smolagents.models.agglomerate_stream_deltas, seen)
            block.set_result(whole and read_or(None, "a smolagents model's reply", _completion, whole))


def _retrying(original: Function, retryer: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """smolagents retries any error with "429" in its text, which a refusal's amounts may have."""

    def attempt(*args: Any, **kwargs: Any) -> Any:
        with _refusals.carried(catches=False):
            return function(*args, **kwargs)

    attempt.__name__ = getattr(function, "__name__", "attempt")  # smolagents logs this name
    with _refusals.carried(catches=True):
        return original(retryer, attempt, *args, **kwargs)


def _span(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bus.LlmSpanBlock:
    request = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    llm = read_or(bus.LlmModel(type(model).__name__), "a smolagents model's name", _model_of, model)
    return request_span(llm, _prompt, model, request)


def _model_of(model: Any) -> bus.LlmModel:
    name = str(field_at(model, "model_id") or type(model).__name__)
    if isinstance(model, _smolagents.models.LiteLLMModel):
        return prefixed_model(name, model.api_base)
    by_class = next(filter(None, (_PROVIDERS.get(kind.__name__) for kind in type(model).__mro__)), None)
    return bus.LlmModel(name, provider_of(field_at(model, "client", "base_url")) or by_class)


def _prompt(model: Any, request: dict[str, Any]) -> bus.Prompt:
    tools = [
        bus.Tool(tool.name, tool.description, {"type": "object", "properties": tool.inputs})
        for tool in request.get("tools_to_call_from") or ()
    ]
    settings = settings_of(request | (field_at(model, "kwargs") or {}))
    return bus.Prompt(chat_messages(map(_as_sent, request["messages"])), tools, settings)


def _as_sent(message: object) -> dict[str, Any]:
    """A message's fields, with the role that smolagents sends for it."""
    role = field_at(message, "role")
    role = _smolagents.models.tool_role_conversions.get(role, role)
    fields = {name: field_at(message, name) for name in ("content", "tool_calls")}
    return fields | {"role": getattr(role, "value", role)}


def _completion(reply: Any) -> bus.LlmCompletion:
    """smolagents keeps only two counts, which stand if no request was heard."""
    [said] = chat_messages([_as_sent(reply)])
    message = bus.Message(said.content, "assistant", said.tool_requests)
    return bus.LlmCompletion(message, unless_zero(openai_usage(reply.token_usage)))


def _wrap_classes(patches: Patches, *classes: type) -> None:
    """Agents, models and tools are made by subclassing, so the classes in use are known only when an agent runs."""
    for kind in classes:
        if issubclass(kind, _smolagents.MultiStepAgent):
            patches.wrap(kind, "_step_stream", through(_step, "action"))
            patches.wrap(kind, "_generate_planning_step", through(_step, "planning"))
        if issubclass(kind, _smolagents.MultiStepAgent | _smolagents.tools.BaseTool):
            patches.wrap(kind, "__call__", through(_tool))
            continue
        if hasattr(kind, "generate"):
            _adapter._hook(kind, "generate", _generating)
        if hasattr(kind, "generate_stream"):
            patches.wrap(kind, "generate_stream", through(_generate_stream))


def _family(kind: Any) -> list[type]:
    return [member for child in kind.__subclasses__() for member in (child, *_family(child))]


def _install(patches: Patches) -> None:
    hear_requests_beneath(patches)
    patches.wrap(_smolagents.MultiStepAgent, "run", through(_run, patches))
    _adapter._reroute(_smolagents.local_python_executor, "timeout", _timeout)
    patches.wrap(_smolagents.utils.Retrying, "__call__", through(_retrying))
    patches.wrap(_smolagents.ToolCallingAgent, "execute_tool_call", through(_telling_denials))
    agents = _smolagents.CodeAgent, _smolagents.ToolCallingAgent
    _wrap_classes(patches, *agents, _smolagents.Tool, *_family(_smolagents.Model))


_adapter = Adapter("smolagents", _install, floor="1.24")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
