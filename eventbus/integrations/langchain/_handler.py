"""The callback handler: one synchronous, inline handler serves sync and async runs alike."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult

import eventbus as bus
from eventbus._formats.values import text_or_none
from eventbus.adapters import ToolAnswer, contained, deferrable, field_at, read_or, tool_request
from eventbus.integrations.langchain import _graphs, _guards, _models
from eventbus.integrations.langchain._runs import LangChainRun, find_run, is_detached_from_run, start_run

_RETRY_TAG = "retry:attempt:"
# These give a run's place in its parent. A span's tags are inherited, so they would be wrong for its children.
_PLACE_TAGS = ("seq:step:", "graph:step:", "map:key:", "branch:", "condition:", _RETRY_TAG)
# These only call other runs, so they need not be current, which for a stream would reach its consumer too.
_CONTAINERS = ("RunnableSequence", "RunnableParallel")


class EventBusCallbackHandler(BaseCallbackHandler):
    """Reports LangChain and LangGraph runs to the bus. Pass it in `callbacks`, or call `instrument()`."""

    raise_error = True  # for guards
    run_inline = True  # to stay in the run's context, and in order

    # LangChain skips a handler that equals one it has, so a run is never reported twice.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, EventBusCallbackHandler)

    def __hash__(self) -> int:
        return hash(EventBusCallbackHandler)

    def on_chain_start(self, serialized: dict[str, Any] | None, inputs: Any, **run: Any) -> None:
        name, metadata = _name(serialized, run, "chain"), run.get("metadata") or {}
        call = _graphs.graph_call()
        agent = _graphs.agent_name(name, run, call)
        is_graph = agent is not None or _graphs.is_graph(metadata, call)
        kind: Any = bus.agent_span if agent else bus.flow_span if is_graph else bus.step_span
        thread_id = str(metadata["thread_id"]) if is_graph and metadata.get("thread_id") is not None else None
        if started := _start(lambda **options: kind(agent or name, _plain(inputs), **options), run, thread_id):
            started.inputs, started.graph_call = inputs, call
            if not is_graph and not name.startswith(_CONTAINERS):
                started.make_current(may_leak=True)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **details: Any) -> None:
        if run := find_run(run_id):
            _report_unknown_tools(run, outputs)
            if pause := run.graph_call and run.graph_call.pause:
                run.mark_interrupted(pause)
        _end(run_id, outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        _fail(run_id, error)

    on_tool_error = on_retriever_error = on_chain_error

    def on_tool_start(self, serialized: dict[str, Any] | None, input_str: str, **run: Any) -> None:
        name = _name(serialized, {}, run.get("name") or "tool")
        tool = bus.Tool(name, text_or_none(field_at(serialized, "description")))
        args = {"input": input_str} if run.get("inputs") is None else run["inputs"]
        call_id = run["tool_call_id"] if "tool_call_id" in run else _graphs.tool_call_id()
        request = tool_request(tool.name, args, call_id)
        try:
            started = _start(lambda **options: _awaitable(bus.tool_span(tool, request, **options)), run)
        except ToolAnswer as answer:
            return _guards.hold(answer, tool.name)
        if started:
            started.make_current(may_leak=False)

    def on_tool_end(self, output: Any, *, run_id: UUID, **details: Any) -> None:
        if isinstance(output, ToolMessage):
            if output.status == "error" and (run := find_run(run_id)):
                run.block.set_outcome("error")  # the tool handled its own exception
            content, artifact = output.content, output.artifact
            output = content if artifact is None else {"content": content, "artifact": artifact}
        _end(run_id, output)

    def on_retriever_start(self, serialized: dict[str, Any] | None, query: str, **run: Any) -> None:
        name = _name(serialized, run, "retriever")
        if started := _start(functools.partial(bus.retrieval_span, name, query), run):
            started.make_current(may_leak=False)

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **details: Any) -> None:
        _end(run_id, documents)

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **run: Any) -> None:
        _start_model(serialized, messages[0], run)

    def on_llm_start(self, serialized: dict[str, Any] | None, prompts: list[str], **run: Any) -> None:
        _start_model(serialized, prompts[0], run)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **details: Any) -> None:
        if call := _model_call(run_id):
            call.add_token(token, source="tokens")

    def on_stream_event(self, event: Any, *, run_id: UUID, **details: Any) -> None:
        if call := _model_call(run_id):
            call.add_token(event.get("delta"), source="events")

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if (run := find_run(run_id)) and run.model_call:
            run.model_call.take_result(response)
            run.end()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if call := _model_call(run_id):
            call.take_result(details.get("response"))
            call.fail_batch()
            _fail(run_id, error)

    def on_retry(self, retry_state: Any, *, run_id: UUID, **details: Any) -> None:
        outcome, action = retry_state.outcome, retry_state.next_action
        error, wait = outcome and outcome.exception(), action and float(action.sleep)
        _record(run_id, bus.RetryEvent, attempt=retry_state.attempt_number, exception=error, wait_seconds=wait)

    def on_text(self, text: str, *, run_id: UUID, **details: Any) -> None:
        _record(run_id, bus.TextEvent, text=str(text))

    def on_custom_event(self, name: str, data: Any, *, run_id: UUID, **details: Any) -> None:
        _record(run_id, bus.CustomEvent, name=str(name), data=data)


def _name(serialized: dict[str, Any] | None, run: dict[str, Any], default: str) -> str:
    return str(run.get("name") or (serialized or {}).get("name") or default)


def _plain(value: object) -> object:
    return read_or(value, "a LangChain run's input or output", _models.plain, value)


def _awaitable(block: bus.SpanBlock) -> bus.SpanBlock:
    return deferrable(block) if _graphs.is_awaited() else block


def _start(
    make_block: Callable[..., bus.SpanBlock], run: dict[str, Any], thread_id: str | None = None
) -> LangChainRun | None:
    tags, metadata = list(map(str, run.get("tags") or ())), run.get("metadata") or {}
    options = {"tags": [tag for tag in tags if not tag.startswith(_PLACE_TAGS)], "metadata": metadata}
    # LangGraph runs a node again under the same namespace, and `with_retry` tags each further attempt.
    task = metadata.get("langgraph_checkpoint_ns") if _graphs.is_node(run) else None
    parent = find_run(run.get("parent_run_id"))
    if parent and (is_detached_from_run() or _models.is_detached_from_model()):
        parent = None  # LangChain knows nothing of `detach`
    if parent:
        is_retry = task is not None or any(tag.startswith(_RETRY_TAG) for tag in tags)
        if is_retry and (failure := parent.failures.get(task)):
            parent.block.record(bus.RetryEvent, attempt=failure[0], exception=failure[1])
    if errors := sys.modules.get("langgraph.errors"):
        bus.RunInterrupted.register(errors.GraphBubbleUp)
    try:
        started = start_run(lambda span: make_block(parent=span, **options), run["run_id"], parent, thread_id)
    except Exception as refusal:
        if parent:  # no error callback follows, and yet the parent may try again
            parent.count_failure(task, refusal)
        raise
    if started:
        started.task = task
    return started


def _start_model(serialized: dict[str, Any] | None, content: str | list[BaseMessage], run: dict[str, Any]) -> None:
    params = run.get("invocation_params") or {}
    if _graphs.is_model_stream():  # the parameters have only the model's default
        params = {**params, "stream": True}
    llm = _models.model_of(_name(serialized, run, "unknown"), run.get("metadata") or {}, params, serialized)

    def start(**joining: Any) -> LangChainRun | None:
        def make_block(**options: Any) -> bus.SpanBlock:
            prompt = read_or(bus.Prompt([]), "a LangChain prompt", _models.prompt_of, content, params)
            block = bus.llm_span(llm, prompt, **options).as_request(**joining)
            if (parent := find_run(run.get("parent_run_id"))) and (graph := parent.nearest_graph()):
                with contained("a graph's tools"):
                    block.expect_tool_spans(graph.tools_with_spans(prompt.tools))
            return _awaitable(block)

        return _start(make_block, run)

    _models.start_model_call(start, run.get("batch_size") or 1, is_chat=not isinstance(content, str))


def _model_call(run_id: UUID) -> _models.ModelCall | None:
    run = find_run(run_id)
    return run.model_call if run else None


def _end(run_id: UUID, output: object) -> None:
    if run := find_run(run_id):
        run.block.set_result(_plain(output))
        run.end()


def _report_unknown_tools(run: LangChainRun, outputs: object) -> None:
    """The runs around a `ToolNode` can have the same input and output, so only the innermost reports."""
    requests: list[bus.ToolRequest] = read_or([], "a tool's answer", _graphs.unknown_tool_requests, run.inputs, outputs)
    for request in requests:
        if request.tool_request_id not in run.unknown_calls:
            run.unknown_calls.add(request.tool_request_id)
            run.block.record(bus.ToolNotFoundEvent, tool_request=request)
    if run.parent:
        run.parent.unknown_calls |= run.unknown_calls


def _fail(run_id: UUID, error: BaseException) -> None:
    if (run := find_run(run_id)) is None:
        return
    errors = sys.modules.get("langgraph.errors")
    if errors and isinstance(error, errors.ParentCommand):  # a hand-over to the parent graph
        return run.end()
    if parent := run.parent:
        if not isinstance(error, bus.RunInterrupted):
            parent.count_failure(run.task, error)
        elif run.task is not None:
            parent.mark_interrupted()  # the graph itself returns normally
    run.end(error)


def _record(run_id: UUID, event_class: type[bus.Event], /, **fields: Any) -> None:
    if run := find_run(run_id):
        run.block.record(event_class, **fields)
    else:
        bus.record_event(event_class(**fields))
