"""What guards need and a callback cannot do.

That is: to await a guard at a run's start, to answer in a tool's place, to keep a refusal from being retried, and to
hear the questions of `HumanInTheLoopMiddleware`.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolMessage

from eventbus import RetryEvent, RunStopped, ToolRequest, adapters, record_event, tool_confirmation_span
from eventbus._formats.values import text_or_none
from eventbus._support.patches import Function, holding, through
from eventbus.integrations.langchain._graphs import open_calls
from eventbus.integrations.langchain._runs import current_run


class _ToolCall:
    """One `run` of a tool. An answer is held here until LangChain has told every handler of the start."""

    def __init__(self, tool: Any, patches: adapters.Patches) -> None:
        self.tool, self._patches = tool, patches
        #: None until LangChain tells its handlers of the start.
        self.is_starting: bool | None = None
        self.answer: adapters.ToolAnswer | None = None

    def settle(self) -> None:
        """Raise the answer, unless it can take the place of the tool's own function."""
        if self.answer is None:
            return
        if not self.answer.stands_in or not vars(self.tool).keys().isdisjoint(("_run", "_arun")):
            raise self.answer
        for name in ("_run", "_arun"):
            self._patches.wrap(type(self.tool), name, _standing_in)


_current: ContextVar[_ToolCall | None] = ContextVar("eventbus.langchain_tool", default=None)


def hold(answer: adapters.ToolAnswer, tool_name: str) -> None:
    """Keep an answer for the tool that is starting. Raises it if that tool is not run through our wrappers."""
    call = _current.get()
    if not (call and call.is_starting and call.tool.name == tool_name):
        raise answer
    call.answer = answer


def _standing_in(function: Function) -> Function:
    def answer_for(tool: Any) -> adapters.ToolAnswer | None:
        call = _current.get()
        return call.answer if call and call.tool is tool else None

    def give(tool: Any, answer: adapters.ToolAnswer) -> Any:
        result = answer.give()
        if tool.response_format != "content_and_artifact":
            return result
        has_artifact = isinstance(result, dict) and result.keys() == {"content", "artifact"}  # as it is recorded
        return (result["content"], result["artifact"]) if has_artifact else (result, None)

    def run(tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        return give(tool, answer) if (answer := answer_for(tool)) else function(tool, *args, **kwargs)

    async def arun(tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        return give(tool, answer) if (answer := answer_for(tool)) else await function(tool, *args, **kwargs)

    return arun if inspect.iscoroutinefunction(function) else run


@contextlib.contextmanager
def _calling(tool: Any, patches: adapters.Patches, call_id: str | None) -> Iterator[list[ToolMessage]]:
    """Runs around a tool. If a model's call is denied, the message that tells it so is left in the list."""
    told: list[ToolMessage] = []
    try:
        with holding(_current, call := _ToolCall(tool, patches)):
            yield told
    except Exception as error:
        if call_id is None or not (denial := adapters.denial_in(error)):
            raise
        told.append(ToolMessage(f"Error: {denial}", tool_call_id=call_id, name=tool.name, status="error"))
    finally:
        call.tool = call.answer = None


def _run_tool(patches: adapters.Patches, run: Function, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _calling(tool, patches, kwargs.get("tool_call_id")) as told:
        return run(tool, *args, **kwargs)
    return told[0]


async def _arun_tool(patches: adapters.Patches, arun: Function, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _calling(tool, patches, kwargs.get("tool_call_id")) as told:
        return await arun(tool, *args, **kwargs)
    return told[0]


@contextlib.contextmanager
def _starting() -> Iterator[_ToolCall | None]:
    """Gives None for a start that a program reports by hand, for which no wrapper of ours could answer."""
    call = _current.get()
    if call is None or call.is_starting is not None:
        yield None
        return
    call.is_starting = True
    try:
        yield call
    finally:
        call.is_starting = False


def _starting_tool(original: Function) -> Function:
    def start(*args: Any, **kwargs: Any) -> Any:
        with _starting() as call:
            run = original(*args, **kwargs)
        try:
            if call:
                call.settle()
        except adapters.ToolAnswer as answer:
            run.on_tool_error(answer)
            raise
        return run

    async def astart(*args: Any, **kwargs: Any) -> Any:
        with _starting() as call, adapters.AwaitedStarts() as starts:
            run = await original(*args, **kwargs)
        try:
            try:
                await starts.wait()
            except adapters.ToolAnswer as answer:
                if not call:
                    raise
                call.answer = answer
            if call:
                call.settle()
        except BaseException as error:
            await run.on_tool_error(error)
            raise
        return run

    return astart if inspect.iscoroutinefunction(original) else start


async def _starting_models(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with adapters.AwaitedStarts() as starts:
        runs = await original(*args, **kwargs)
    try:
        await starts.wait()
    except BaseException as error:
        for run in runs:
            await run.on_llm_error(error)
        raise
    return runs


def passing_answers(handle_error: Function, /, error: Exception, *args: Any, **kwargs: Any) -> Any:
    """A `ToolNode` that tells its model of every error would do so for a denial that is to stop the run."""
    if isinstance(error, adapters.ToolAnswer) and not adapters.denial_in(error):
        raise error
    return handle_error(error, *args, **kwargs)


def install(adapter: adapters.Adapter, patches: adapters.Patches) -> None:
    from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
    from langchain_core.tools import BaseTool

    adapter._reroute(BaseTool, "run", _run_tool, patches)
    adapter._reroute(BaseTool, "arun", _arun_tool, patches)
    for manager in (CallbackManager, AsyncCallbackManager):
        patches.wrap(manager, "on_tool_start", _starting_tool)
    for name in ("on_chat_model_start", "on_llm_start"):
        patches.wrap(AsyncCallbackManager, name, through(_starting_models))


def _is_final_refusal(error: BaseException | None) -> bool:
    """A refusal that is due only to calls in flight is not final, as the next try may well pass."""
    refusal = adapters.refusal_in(error) if isinstance(error, BaseExceptionGroup) else error
    return isinstance(refusal, RunStopped) and not getattr(refusal, "temporary", False)


def passing_refusals(should_retry: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Raises a refusal out of a retry loop. Told only not to retry, some loops would turn it into a reply."""
    if _is_final_refusal(sys.exception()):
        raise
    return should_retry(*args, **kwargs)


def stopping_at_refusals(make_retrying: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For `with_retry`, which makes a tenacity loop for each call."""
    retrying = make_retrying(*args, **kwargs)
    stop = retrying.stop
    retrying.stop = lambda state: _is_final_refusal(state.outcome.exception()) or stop(state)
    return retrying


def reporting_waits(calculate_delay: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The retry middlewares ask for a delay once for each retry, while they handle the error."""
    delay = calculate_delay(*args, **kwargs)
    with adapters.contained("a middleware's retry"):
        record_event(RetryEvent(attempt=args[0] + 1, exception=sys.exception(), wait_seconds=float(delay)))
    return delay


def confirming(interrupt: Function, /, value: Any, *args: Any, **kwargs: Any) -> Any:
    """The middleware's `interrupt` raises in the run that asks, and returns the decisions in the one that resumes."""
    requests: list[ToolRequest] = adapters.read_or([], "a request for approval", _requests, value)
    with ExitStack() as ends:
        blocks = [ends.push(tool_confirmation_span(each.name, each).start()) for each in requests]
        answer = interrupt(value, *args, **kwargs)
        with adapters.contained("the answer to a request for approval"):
            for block, request, decision in zip(blocks, requests, answer.get("decisions", [answer]), strict=True):
                block.set_result(_decided(request, decision))
        return answer


def _requests(value: Mapping[str, Any]) -> list[ToolRequest]:
    if "action_requests" not in value:
        return [adapters.tool_request(value["name"], value["args"], value["tool_call_id"])]
    # A batch has no ids, but the node's input does.
    run = current_run()
    calls, requests = open_calls(run and run.inputs), []
    for action in value["action_requests"]:
        same = (call for call in calls if (call["name"], call["args"]) == (action["name"], action["args"]))
        if call := next(same, None):
            calls.remove(call)
        requests.append(adapters.tool_request(action["name"], action["args"], call and call["id"]))
    return requests


def _decided(request: ToolRequest, decision: Mapping[str, Any]) -> ToolRequest:
    if decision["type"] == "edit":
        action = decision["edited_action"]
        return ToolRequest(action["name"], action["args"], request.tool_request_id, True)
    is_approved = decision["type"] == "approve"
    reason = None if is_approved else text_or_none(decision.get("message"))
    return ToolRequest(request.name, request.args, request.tool_request_id, is_approved, reason)
