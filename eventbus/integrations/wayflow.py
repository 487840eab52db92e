"""Records WayFlow's agents, flows and model calls: each of its events as ours, with a span of ours for each of its."""

import contextlib
import functools
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from types import FrameType
from typing import Any

import eventbus as bus
from eventbus import adapters
from eventbus._support.patches import Function, require, through
from eventbus.integrations._frameworks import (
    bind_pools,
    hear_requests_beneath,
    left_to_the_wire,
    request_span,
    runs_tools,
)

__all__ = ["instrument", "uninstrument"]


def _module(name: str) -> Any:
    return require(f"wayflowcore.{name}", "wayflowcore", __name__)


_tracing, _events = _module("tracing.span"), _module("events.event")
_open: adapters.OpenRuns[Any] = adapters.OpenRuns()
# These are never undone, so that a span which is open when the adapter goes off still ends.
_lasting = adapters.Patches()
_PROVIDERS = {"OpenAIModel": "openai", "GeminiModel": "gcp.gemini", "OCIGenAIModel": "oci", "OllamaModel": "ollama"}
# For each class of span: what the names of its two events start with, and our block for it.
_SPANS: dict[str, tuple[str, Callable[[Any], bus.SpanBlock]]] = {
    "LlmGenerationSpan": ("Llm", lambda s: request_span(_model(s.llm), _prompt, s.prompt)),
    "ToolExecutionSpan": ("ToolExecution", lambda s: bus.tool_span(_tool(s.tool), _request(s.tool_request))),
    "StepInvocationSpan": ("Step", lambda s: bus.step_span(s.step.name, s.inputs)),
    "ContextProviderExecutionSpan": ("Context", lambda s: bus.context_provider_span(s.context_provider.name)),
    "AgentExecutionSpan": ("Agent", lambda s: bus.agent_span(_component(s.conversational_component))),
    "FlowExecutionSpan": ("Flow", lambda s: bus.flow_span(_component(s.conversational_component))),
    "ConversationSpan": ("ConversationExecution", lambda s: bus.conversation_span(s.conversation.conversation_id)),
    "Span": ("ConversationalComponent", lambda s: bus.span(s.name or type(s).__name__)),
}
# A run that waits for the user's next message has done its turn. Any other wait is a pause within the turn.
_TURN_IS_OVER = ("finished", "user_message_request")


@adapters.contained("a WayFlow event")
def _listener(event: Any) -> None:
    kind = next(cls.__name__ for cls in type(event).__mro__ if cls.__module__ == _events.__name__)
    span: Any = getattr(event, "span", None)
    prefix, make_block = _SPANS[next((c.__name__ for c in type(span).__mro__ if c.__name__ in _SPANS), "Span")]
    # A chunk, a confirmation or a client's tool is also a start or an end, and names the span around it.
    is_own = span and kind.startswith((prefix, "StartSpan", "EndSpan")) and "Chunk" not in kind
    if is_own and isinstance(event, _events.EndSpanEvent):
        _finish(span, event)
    elif not _adapter.is_heard:
        return
    elif is_own and not _open.get(span.span_id):
        _start(span, block := make_block(span))
        _open.add(span.span_id, block)
        if prefix == "Agent":
            runs_tools(block.span)
        # A model's span may be suspended in a stream, where its reader's work is not part of it.
        block.expect_request(own_chunks=True) if isinstance(block, bus.LlmSpanBlock) else block.make_current()
    elif kind != "ExceptionRaisedEvent":  # our spans report exceptions
        _record(kind, event)
        result = adapters.field_at(event, "message", "tool_result", "content")
        if isinstance(result, bus.RunStopped) and not adapters.denial_in(result):
            raise result  # WayFlow has made a refusal into a tool's result, and would carry on


def _model_call() -> bus.LlmSpanBlock | None:
    """The innermost open span here, if it is a model's."""
    block = next(filter(None, (_open.get(span.span_id) for span in reversed(_tracing.get_active_span_stack()))), None)
    return block if isinstance(block, bus.LlmSpanBlock) else None


def _finish(span: Any, event: Any) -> None:
    if (block := _open.pop(span.span_id)) is None:
        return
    output = adapters.field_at(event, "tool_result", "content")
    failure = output if isinstance(output, Exception) else None  # WayFlow makes a tool's error its result
    with adapters.contained("the result of a WayFlow span"):
        if status := adapters.field_at(event, "execution_status"):
            _set_status(block, status)
        elif reply := adapters.field_at(event, "completion"):
            block.set_result(_completion(reply))
        elif result := adapters.field_at(event, "step_result"):
            block.set_result(_step_result(result))
        elif failure is None:
            block.set_result(getattr(event, "output", output))
    block.end(failure)


@adapters.contained("the status of a WayFlow run")
def _set_status(block: bus.RunSpanBlock, status: Any) -> None:
    name, last = _status(status), adapters.field_at(status, "message")
    block.set_status(name)
    block.set_result(last.content if last else adapters.field_at(status, "output_values"))
    if name not in _TURN_IS_OVER:
        block.set_outcome("interrupted")


def _record(kind: str, event: Any) -> None:
    ours: Any = bus.CustomEvent if kind == "Event" else getattr(bus, kind)
    call = _model_call() if kind.startswith("ConversationMessageStream") else None
    if not bus.has_listeners(ours) or (call and kind.endswith("ChunkEvent")):  # a model's stream records its own
        return
    names = (type(event) if kind == "Event" else getattr(_events, kind)).__dataclass_fields__
    given = {name: getattr(event, name) for name in names if name not in ("name", "event_id", "timestamp", "span")}
    if kind == "Event":
        return bus.record_event(ours(name=event.name or type(event).__name__, data=given))
    fields = {name: value for name, value in given.items() if value is not None}
    fields |= {name: _READERS[name](value) for name, value in fields.items() if name in _READERS}
    call.record(ours, **fields) if call else bus.record_event(ours(**fields))


# Guards. WayFlow tells its listeners of a start in a plain call, where we can neither await a guard nor answer for a
# tool. So the guards' verdict is left on WayFlow's span, and a wrapper takes it up just before the work begins.

_Verdict = adapters.AwaitedStarts | adapters.ToolAnswer
_VERDICT = "_eventbus_verdict"
# By the module that opens a span: the span's field for the tool or model, and its methods that then do the work.
_WORK = {
    "wayflowcore.tools.servertools": ("tool", ("run_async",)),
    "wayflowcore.contextproviders.toolcontextprovider": ("tool", ("run_async",)),
    "wayflowcore.models.llmmodel": ("llm", ("_generate_impl", "_stream_generate_impl")),
}


def _start(span: Any, block: bus.SpanBlock) -> None:
    """Start our block for WayFlow's span. Raises a refusal that is known at once."""
    field, methods = _WORK.get(_opening_module(), ("", ()))
    owner = getattr(span, field, None)
    if owner is None or not vars(owner).keys().isdisjoint(methods):
        block.start()
        return
    verdict: _Verdict
    try:
        with adapters.AwaitedStarts() as verdict:
            adapters.deferrable(block).start()
        if not verdict._is_pending:
            return
    except adapters.ToolAnswer as answer:
        if answer.stops_run:
            raise
        verdict = answer
    vars(span)[_VERDICT] = verdict
    for name in methods:  # tools and models are made by subclassing, so the class in use is known only now
        _lasting.wrap(type(owner), name, through(_guarded_stream if "stream" in name else _guarded_call))


def _opening_module() -> str:
    """The module whose `with` statement is opening a span. A program's own may do its work in any way."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "start" and frame.f_globals is vars(_tracing)):
        frame = frame.f_back
    while frame and frame.f_globals is vars(_tracing):
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def _take_verdict() -> _Verdict | None:
    span = _tracing.get_current_span()
    return vars(span).pop(_VERDICT, None) if span else None


async def _obey(verdict: _Verdict | None) -> None:
    if isinstance(verdict, adapters.ToolAnswer):
        raise verdict
    if verdict:
        await verdict.wait()


async def _guarded_call(method: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        await _obey(_take_verdict())
    except adapters.ToolAnswer as answer:
        return answer.give()
    return await method(*args, **kwargs)


def _guarded_stream(method: Function, /, *args: Any, **kwargs: Any) -> Any:
    async def once_allowed() -> AsyncIterator[Any]:
        await _obey(verdict)
        async with contextlib.aclosing(method(*args, **kwargs)) as stream:
            async for item in stream:
                yield item

    return once_allowed() if (verdict := _take_verdict()) else method(*args, **kwargs)


# WayFlow's live objects, as the catalogue's payloads.


def _completion(reply: Any) -> bus.LlmCompletion:
    """These counts stand only if no request was heard. Those that are not exact are WayFlow's guess."""
    counts = vars(reply.token_usage) if adapters.field_at(reply.token_usage, "exact_count") else None
    return bus.LlmCompletion(_message(reply.message), adapters.openai_usage(counts))


def _model(llm: Any) -> bus.LlmModel:
    return bus.LlmModel(
        llm.model_id, adapters.provider_of(adapters.field_at(llm, "base_url")) or _PROVIDERS.get(type(llm).__name__)
    )


def _prompt(given: Any) -> bus.Prompt:
    schema = given.response_format and given.response_format.to_json_schema()
    settings = adapters.settings_of(getattr(given.generation_config, "__dict__", {}) | {"response_format": schema})
    return bus.Prompt(list(map(_message, given.messages)), list(map(_tool, given.tools or ())), settings)


def _message(given: Any) -> bus.Message:
    result = given.tool_result and _tool_result(given.tool_result)
    requests = list(map(_request, given.tool_requests or ()))
    return bus.Message(given.content, "tool" if result else given.role, requests, result)


def _tool(given: Any) -> bus.Tool:
    return bus.Tool(given.name, given.description, {"type": "object", "properties": given.parameters})


def _request(given: Any) -> bus.ToolRequest:
    answer = given._tool_execution_confirmed, given._tool_rejection_reason
    return bus.ToolRequest(given.name, given.args, given.tool_request_id, *answer)


def _tool_result(given: Any) -> bus.ToolResult:
    return bus.ToolResult(given.content, given.tool_request_id)


def _step_result(given: Any) -> bus.StepResult:
    return bus.StepResult(given.outputs, given.branch_name, given.step_type.name.lower())


def _component(given: Any) -> bus.ConversationalComponent:
    return bus.ConversationalComponent(given.name, given.id, type(given).__name__)


def _status(given: Any) -> str:
    """Such as "tool_request" for a `ToolRequestStatus`."""
    return re.sub("(?<!^)(?=[A-Z])", "_", type(given).__name__.removesuffix("Status")).lower()


def _state(given: Any) -> bus.AgentExecutionState | bus.FlowExecutionState:
    if hasattr(given, "step_history"):
        place = given.current_step_name, given.step_history
        return bus.FlowExecutionState(*place, given.variable_store, given.nesting_level)
    queue, current, tools = given.tool_call_queue, given.current_tool_request, given.current_retrieved_tools
    work = list(map(_request, queue)), current and _request(current), tools and list(map(_tool, tools))
    return bus.AgentExecutionState(given.curr_iter, given.memory, given.plan, *work)


def _messages(given: Any) -> list[bus.Message]:
    """WayFlow takes text, a message, a list of them or a `MessageList`."""
    given = getattr(given, "messages", given)
    items = given if isinstance(given, list) else [given]
    return [bus.Message(each) if isinstance(each, str) else _message(each) for each in items]


# How to read each field of an event, by its name. Any other field is plain data.
_READERS: dict[str, Callable[[Any], object]] = {
    "completion": _completion,
    "conversational_component": _component,
    "execution_state": _state,
    "execution_status": _status,
    "llm": _model,
    "message": _message,
    "messages": _messages,
    "prompt": _prompt,
    "step_result": _step_result,
    "tool": _tool,
    "tool_request": _request,
    "tool_result": _tool_result,
    **dict.fromkeys(["step", "context_provider"], lambda given: given.name),
    "conversation": lambda given: given.conversation_id,
}


# What WayFlow's events leave out.


def _with_our_listener(get_listeners: Function) -> Function:
    # WayFlow's own blocks reach one context only. Ours comes first, since a later one may raise.
    return lambda: [_listener, *get_listeners()] if bus.has_listeners() else get_listeners()


def _ending_ours(end: Function, span: Any, exception: BaseException | None = None) -> Any:
    if block := _open.pop(span.span_id):  # WayFlow's end events do not say how a span ended
        block.end(exception)
    return end(span, exception)


def _executing(conversation: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with bus.conversation_span(conversation.conversation_id or conversation.id) as block:
        yield functools.partial(_set_status, block)


def _is_heard_outside_a_conversation() -> bool:
    return _adapter.is_heard and adapters.field_at(bus.get_current_span(), "conversation_id") is None


def _streaming(*args: Any, **kwargs: Any) -> Iterator[Any]:
    yield _with_chunks


async def _with_chunks(stream: Any) -> AsyncIterator[Any]:
    """WayFlow has events only for the chunks that reach a conversation."""
    call = None
    async with contextlib.aclosing(stream):
        async for kind, message in stream:
            if call := call or _model_call():
                call.expect_no_request()
                if kind.name == "TEXT_CHUNK" and message and message.content:
                    try:
                        call.add_chunk(message.content)
                    except bus.RunStopped as stop:
                        call.end(stop)
                        raise
            yield kind, message
            if call and not call.saw_request:  # WayFlow announces a stream before it sends the request
                call.expect_request(own_chunks=True)


def _install(patches: adapters.Patches) -> None:
    hear_requests_beneath(patches)
    _lasting.wrap(_module("events.eventlistener"), "get_event_listeners", _with_our_listener)
    _lasting.wrap(_tracing.Span, "end", through(_ending_ours))
    conversation = _module("conversation").Conversation
    patches.wrap(conversation, "execute_async", adapters.around(_executing, _is_heard_outside_a_conversation))
    _adapter._hook(_module("models.llmmodel").LlmModel, "stream_generate_async", _streaming)
    _adapter._hook(_module("models.geminimodel").GeminiModel, "stream_generate_async", _streaming)
    _adapter._hook(_module("embeddingmodels.openaicompatiblemodel"), "request_post_with_retries", left_to_the_wire)
    # A synchronous call under a running loop, as in a notebook, moves to a thread that would have no listeners.
    bind_pools(_adapter, _module("_utils.async_helpers"))
    bus.RunInterrupted.register(_module("executors._executor").ExecutionInterruptedException)


_adapter: adapters.Adapter = adapters.Adapter("wayflowcore", _install, floor="26.3.1")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
