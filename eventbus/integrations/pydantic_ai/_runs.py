"""Agents and their tools. Each function stands around one hook of a run's root capability, which `proceed` calls."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from pydantic_ai import Agent, DeferredToolRequests, ToolReturn, exceptions

import eventbus
from eventbus.adapters import ToolAnswer, contained, denial_in, field_at
from eventbus.integrations.pydantic_ai._payloads import request_of

eventbus.RunInterrupted.register(exceptions.ApprovalRequired)
eventbus.RunInterrupted.register(exceptions.CallDeferred)

_Proceed = Callable[[], Awaitable[Any]]
_TOLD_TO_THE_MODEL = {"ToolRetryError": exceptions.ModelRetry, "ToolFailedError": exceptions.ToolFailed}


async def wrap_run(proceed: _Proceed, ctx: Any, **others: Any) -> Any:
    async with eventbus.agent_span(field_at(ctx, "agent", "name") or "agent", ctx.prompt) as block:
        result = await proceed()
        with contained("a pydantic-ai run's result"):
            _finish(block, result.output)
        return result


async def wrap_tool_execute(proceed: _Proceed, ctx: Any, *, call: Any, tool_def: Any, **others: Any) -> Any:
    request = request_of(call)
    if ctx.tool_call_approved:
        _confirm(request, True)
    try:
        return await _execute(proceed, eventbus.tool_span(eventbus.Tool(tool_def.name, tool_def.description), request))
    except Exception as error:
        if denial := denial_in(error):
            raise exceptions.ToolFailed(str(denial)) from None
        # A recorded error keeps only the name of its class, and these two are messages to the model.
        if told := _TOLD_TO_THE_MODEL.get(getattr(error, "type_name", "")):
            raise told(str(getattr(error, "message", error))) from None
        raise


async def _execute(proceed: _Proceed, block: eventbus.ToolSpanBlock) -> Any:
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(block)
        except ToolAnswer as answer:
            return answer.give()
        try:
            result = await proceed()
        except exceptions.SkipToolExecution as skipped:  # a hook's way to answer in the tool's place
            block.set_result(skipped.result)
            block.end()
            raise
        block.set_result(result.return_value if isinstance(result, ToolReturn) else result)
        return result


async def before_node_run(proceed: _Proceed, ctx: Any, *, node: Any) -> Any:
    if Agent.is_model_request_node(node):
        with contained("pydantic-ai's retries"):
            for part in node.request.parts:
                _tell_of(part, ctx.messages)
    return await proceed()


def _finish(block: eventbus.RunSpanBlock, output: object) -> None:
    if not isinstance(output, DeferredToolRequests):
        return block.set_result(output)
    for call in output.approvals:
        with eventbus.tool_confirmation_span(call.tool_name, request_of(call)) as question:
            question.set_outcome("interrupted")
    block.set_result([request_of(call) for call in (*output.approvals, *output.calls)])
    block.set_outcome("interrupted")
    block.set_status("waiting_for_approval" if output.approvals else "waiting_for_tool_results")


def _confirm(request: eventbus.ToolRequest, answer: bool | str) -> None:
    with eventbus.tool_confirmation_span(request.name, request) as question:
        question.set_result(answer)


def _tell_of(part: Any, history: list[Any]) -> None:
    """What the model is about to be told of calls that did not run, and of answers to try again."""
    retry = getattr(part, "retry", None)
    is_denied, is_unknown = getattr(part, "outcome", None) == "denied", field_at(retry, "cause") == "unknown_tool"
    if is_denied or is_unknown:
        calls = (call for turn in reversed(history) for call in getattr(turn, "tool_calls", ()))
        request = request_of(next(call for call in calls if call.tool_call_id == part.tool_call_id))
        if is_denied:
            _confirm(request, str(part.content))
        else:
            eventbus.record_event(eventbus.ToolNotFoundEvent(tool_request=request))
    if retry:
        eventbus.record_event(eventbus.RetryEvent(attempt=retry.attempt or 1))
