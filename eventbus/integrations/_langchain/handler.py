"""The callback handler: one synchronous, inline handler serves sync and async runs alike."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult

import eventbus
from eventbus import (
    CustomEvent,
    Event,
    LlmCompletion,
    Message,
    Prompt,
    RetryEvent,
    RunInterrupted,
    SpanBlock,
    TextEvent,
    Tool,
)
from eventbus.integrations._claims import Claim, claims_var
from eventbus.integrations._langchain import payloads
from eventbus.integrations._langchain.runs import Run, find_run, start_run
from eventbus.integrations._reading import read_or, text_or_none, tool_request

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
        is_graph = _is_graph(metadata)
        kind: Any = eventbus.flow_span if is_graph else eventbus.step_span
        started = _start(lambda **options: kind(name, _plain(inputs), **options), run)
        if started and not is_graph and not name.startswith(_CONTAINERS):
            started.make_current(may_leak=True)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **details: Any) -> None:
        _end(run_id, outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        _fail(run_id, error)

    def on_tool_start(self, serialized: dict[str, Any] | None, input_str: str, **run: Any) -> None:
        tool = Tool(
            _name(serialized, {}, run.get("name") or "tool"), text_or_none((serialized or {}).get("description"))
        )
        args = {"input": input_str} if run.get("inputs") is None else run["inputs"]
        request = tool_request(tool.name, args, run.get("tool_call_id"))
        if started := _start(functools.partial(eventbus.tool_span, tool, request), run):
            started.make_current(may_leak=False)

    def on_tool_end(self, output: Any, *, run_id: UUID, **details: Any) -> None:
        if isinstance(output, ToolMessage):
            if output.status == "error" and (run := find_run(run_id)):
                run.block.set_outcome("error")  # the tool handled its own exception
            output = output.content
        _end(run_id, output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        _fail(run_id, error)

    def on_retriever_start(self, serialized: dict[str, Any] | None, query: str, **run: Any) -> None:
        name = _name(serialized, run, "retriever")
        if started := _start(functools.partial(eventbus.retrieval_span, name, query), run):
            started.make_current(may_leak=False)

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **details: Any) -> None:
        _end(run_id, documents)

    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        _fail(run_id, error)

    def on_chat_model_start(
        self, serialized: dict[str, Any] | None, messages: list[list[BaseMessage]], **run: Any
    ) -> None:
        _start_model(serialized, messages[0], run)

    def on_llm_start(self, serialized: dict[str, Any] | None, prompts: list[str], **run: Any) -> None:
        _start_model(serialized, prompts[0], run)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **details: Any) -> None:
        _add_chunk(run_id, token, "tokens")

    def on_stream_event(self, event: Any, *, run_id: UUID, **details: Any) -> None:
        _add_chunk(run_id, event.get("delta"), "events")

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if run := find_run(run_id):
            _set_completion(run, response)
            run.end()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if run := find_run(run_id):
            _set_completion(run, details.get("response"))
            for claim in run.batch:
                claim.close()
            _fail(run_id, error)

    def on_retry(self, retry_state: Any, *, run_id: UUID, **details: Any) -> None:
        outcome, action = retry_state.outcome, retry_state.next_action
        error, wait = outcome and outcome.exception(), action and float(action.sleep)
        _record(run_id, RetryEvent, attempt=retry_state.attempt_number, exception=error, wait_seconds=wait)

    def on_text(self, text: str, *, run_id: UUID, **details: Any) -> None:
        _record(run_id, TextEvent, text=str(text))

    def on_custom_event(self, name: str, data: Any, *, run_id: UUID, **details: Any) -> None:
        _record(run_id, CustomEvent, name=str(name), data=data)


def _name(serialized: dict[str, Any] | None, run: dict[str, Any], default: str) -> str:
    return str(run.get("name") or (serialized or {}).get("name") or default)


def _plain(value: object) -> object:
    return read_or(value, "a LangChain run's input or output", payloads.plain, value)


def _is_graph(metadata: dict[str, Any]) -> bool:
    """A graph sets this key, and all that runs inside it also has a node. So a subgraph counts as a step."""
    return (
        metadata.get("ls_integration") in ("langgraph", "langchain_create_agent") and "langgraph_node" not in metadata
    )


def _start(make_block: Callable[..., SpanBlock], run: dict[str, Any]) -> Run | None:
    tags, metadata = list(map(str, run.get("tags") or ())), run.get("metadata") or {}
    options = {"tags": [tag for tag in tags if not tag.startswith(_PLACE_TAGS)], "metadata": metadata}
    # LangGraph runs a node again under the same namespace, and `with_retry` tags each further attempt.
    is_node = any(tag.startswith("graph:step:") for tag in tags)
    task = metadata.get("langgraph_checkpoint_ns") if is_node else None
    if parent := find_run(run.get("parent_run_id")):
        is_retry = task is not None or any(tag.startswith(_RETRY_TAG) for tag in tags)
        if is_retry and (failure := parent.failures.get(task)):
            parent.block.record(RetryEvent, attempt=failure[0], exception=failure[1])
    if errors := sys.modules.get("langgraph.errors"):
        RunInterrupted.register(errors.GraphBubbleUp)
    started = start_run(lambda span: make_block(parent=span, **options), run["run_id"], run.get("parent_run_id"))
    if started:
        started.task = task
    return started


def _start_model(serialized: dict[str, Any] | None, content: str | list[BaseMessage], run: dict[str, Any]) -> None:
    params = run.get("invocation_params") or {}

    def make_block(**options: Any) -> SpanBlock:
        llm = payloads.model_of(_name(serialized, run, "unknown"), run.get("metadata") or {}, params)
        prompt = read_or(Prompt([]), "a LangChain prompt", payloads.prompt_of, content, params)
        return eventbus.llm_span(llm, prompt, **options)

    if (started := _start(make_block, run)) is None:
        return
    started.claim = Claim(started.block.record)
    waiting = tuple(claim for claim in claims_var.get() if claim.is_waiting)
    if run.get("batch_size", 1) > 1:
        started.batch = (*waiting, started.claim)
    else:
        for wrapper in waiting:  # a model that hands its work to this one
            if not wrapper.is_shared:
                wrapper.usage = payloads.NO_TOKENS
    started.claim.is_shared = bool(started.batch)
    claims_var.set(started.batch or (started.claim,))


def _add_chunk(run_id: UUID, token: object, source: str) -> None:
    run = find_run(run_id)
    if run is None or run.claim is None:
        return
    run.claim.close()  # the stream's consumer may now run, and make requests of its own
    if text := payloads.text_of(token):
        # Some models report the same text both ways.
        run.chunk_source = run.chunk_source or source
        if run.chunk_source == source:
            run.chunks.append(text)
            run.block.add_chunk(text)


def _set_completion(run: Run, response: LLMResult | None) -> None:
    given = read_or(None, "a LangChain model's result", payloads.completion_of, response) or LlmCompletion("")
    message, usage = given.message, given.token_usage
    if not message.content and not message.tool_requests:
        message = Message("".join(run.chunks), "assistant")
    # The SDK's own counts are the more exact, but in a batch they may be a sibling's.
    if run.claim and run.claim.usage and not (run.batch and usage):
        usage = run.claim.usage
    details = given.finish_reason, given.model_id, given.response_id, given.alternatives
    run.block.set_result(LlmCompletion(message, usage, *details))


def _end(run_id: UUID, output: object) -> None:
    if run := find_run(run_id):
        run.block.set_result(_plain(output))
        run.end()


def _fail(run_id: UUID, error: BaseException) -> None:
    if (run := find_run(run_id)) is None:
        return
    errors = sys.modules.get("langgraph.errors")
    if errors and isinstance(error, errors.ParentCommand):  # a hand-over to the parent graph
        return run.end()
    if (parent := run.parent) and parent.is_open:
        if not isinstance(error, RunInterrupted):
            parent.failures[run.task] = parent.failures.get(run.task, (0,))[0] + 1, error
        elif run.task is not None:
            parent.block.set_outcome("interrupted")  # the graph itself returns normally
    run.end(error)


def _record(run_id: UUID, event_class: type[Event], /, **fields: Any) -> None:
    if run := find_run(run_id):
        run.block.record(event_class, **fields)
    else:
        eventbus.record_event(event_class(**fields))
