"""The tools of an Agents SDK run. The SDK turns their errors into text for the model."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from eventbus import ToolNotFoundEvent, ToolRequest, ToolSpanBlock, record_event, tool_span
from eventbus._formats.responses import responses_tool_request
from eventbus._support.patches import Function, holding
from eventbus.adapters import (
    AwaitedStarts,
    ToolAnswer,
    deferrable,
    denial_in,
    field_at,
    refusal_in,
    refusals_unwrapped,
    tool_request,
)
from eventbus.integrations.openai_agents._models import tool_of

_current: ContextVar["ToolCall | None"] = ContextVar("eventbus.agents_tool", default=None)


def request_in(item: object, name: str | None) -> ToolRequest:
    """The call in a reply's item. A built-in tool's arguments are its action."""
    request = responses_tool_request(item)
    action = request.args.get("action") or request.args.get("operation")
    is_built_in = isinstance(action, Mapping) and not field_at(item, "arguments")
    return ToolRequest(name or request.name, action if is_built_in else request.args, request.tool_request_id)  # type: ignore[arg-type]


class ToolCall:
    block: ToolSpanBlock | None = None
    #: What the SDK caught.
    error: BaseException | None = None

    def start(self, tool: Any, request: ToolRequest) -> tuple[ToolSpanBlock, AwaitedStarts]:
        """The tool must not run until its guards have been awaited."""
        with AwaitedStarts() as starts:
            self.block = deferrable(tool_span(tool_of(tool), request)).start()
        self.block.make_current()
        return self.block, starts


@contextlib.contextmanager
def _calling() -> Iterator[ToolCall]:
    try:
        with holding(_current, call := ToolCall()), refusals_unwrapped():
            yield call
    except BaseException as error:
        call.error = error
        raise
    finally:
        block, failure, call.block, call.error = call.block, call.error, None, None
        if block:
            block.end(failure)


def finding(*, response: Any, all_tools: Any, handoffs: Any, **details: Any) -> Iterator[Any]:
    """Around the matching of a reply's calls to tools. One with no match is an error, or is shown to the model."""

    def report(items: Iterable[Any]) -> None:
        for item in items:
            record_event(ToolNotFoundEvent(tool_request=responses_tool_request(item)))

    try:
        yield lambda found: report(each.tool_call for each in field_at(found, "function_tools_not_found") or ())
    except Exception:
        names = {tool.name for tool in all_tools} | {handoff.tool_name for handoff in handoffs}
        calls = [item for item in response.output if field_at(item, "type") == "function_call"]
        report(call for call in calls if field_at(call, "name") not in names)
        raise


async def invoking(
    result_class: Any, original: Function, /, *, function_tool: Any, context: Any, arguments: Any, **details: Any
) -> Any:
    """Around the call of a function tool, which may be an MCP server's."""
    invoke = functools.partial(original, context=context, arguments=arguments, **details)
    try:
        with _calling() as call:
            try:
                request = tool_request(function_tool.name, arguments, context.tool_call_id)
                block, starts = call.start(function_tool, request)
                await starts.wait()
            except ToolAnswer as answer:
                if not answer.stands_in:
                    raise
                return await invoke(function_tool=_answered_by(answer, function_tool))
            result = await invoke(function_tool=function_tool)
            block.set_result(result.output)
            if result.is_sdk_generated_error:  # a timeout, say
                block.set_outcome("error")
            return result
    except Exception as error:
        if not (denial := denial_in(error)):
            raise
        # The tool's own function for errors is passed over, as by default it keeps the reason from the model.
        return result_class(f"Error: {denial}", is_sdk_generated_error=True)


def _answered_by(answer: ToolAnswer, function_tool: Any) -> Any:
    """A copy of the tool that gives the answer, and handles an error as the tool does."""

    async def give(context: Any, arguments: str) -> Any:
        return answer.give()

    tool = copy.copy(function_tool)
    if hasattr(tool.on_invoke_tool, "_invoke_tool_impl"):
        tool.on_invoke_tool = copy.copy(tool.on_invoke_tool)
        tool.on_invoke_tool._invoke_tool_impl = give
    else:
        tool.on_invoke_tool = give
    return tool


def failing(message: object = None, error: Any = None, *args: Any, **details: Any) -> Iterator[None]:
    """Around the SDK's handling of an error that it has caught. A refusal is raised again."""
    if isinstance(error, Exception) and refusal_in(error):
        raise error
    if call := _current.get():
        call.error = error
    yield None


def note_pause() -> None:
    """An agent that runs as a tool waits for an approval."""
    if (call := _current.get()) and call.block:
        call.block.set_outcome("interrupted")


class _Hooks:
    """Stands in for the run's hooks, which alone are told when a shell, say, has been approved and starts."""

    def __init__(self, hooks: Any, call: ToolCall, item: Any) -> None:
        self._hooks, self._call, self._item = hooks, call, item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    # These are not async, so that they run in the tool's context and not in a task of their own.
    def on_tool_start(self, context: Any, agent: Any, tool: Any) -> Any:
        _, starts = self._call.start(tool, request_in(self._item, tool.name))

        async def once_allowed() -> None:
            await starts.wait()
            await self._hooks.on_tool_start(context, agent, tool)

        return once_allowed()

    def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> Any:
        if self._call.block:
            self._call.block.set_result(result)
        return self._hooks.on_tool_end(context, agent, tool, result)


async def built_in(actions: Any, original: Function, action: Any, /, **kwargs: Any) -> Any:
    """Around the action that runs a shell, computer, patch or custom tool. `actions` is the SDK's module of those."""
    if "hooks" not in kwargs:
        return await original(action, **kwargs)
    item = field_at(kwargs.get("call") or kwargs.get("action"), "tool_call")
    try:
        with _calling() as call:
            return await original(action, **kwargs | {"hooks": _Hooks(kwargs["hooks"], call, item)})
    except Exception as error:
        denial = denial_in(error)
        if not (told := denial and _rejection(actions, action, kwargs["agent"], item, f"Error: {denial}")):
            raise
        return told


def _rejection(actions: Any, action: Any, agent: Any, item: Any, text: str) -> Any:
    """What the SDK tells the model when a person rejects the call. None for a tool whose output cannot be an error."""
    call_id, details = field_at(item, "call_id"), {"tool_call": item, "rejection_message": text}
    if action is actions.ShellAction:
        return actions.shell_rejection_item(agent, call_id, **details)
    if action is actions.ApplyPatchAction:
        return actions.apply_patch_rejection_item(agent, call_id, **details)
    if action is actions.CustomToolAction:
        raw_item = action._raw_tool_output_item(call_id, text, tool_call=item)
        return action._tool_output_item(agent, call_id, text, raw_item=raw_item)
    return None
