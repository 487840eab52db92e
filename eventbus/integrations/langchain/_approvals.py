"""Reports the questions of `HumanInTheLoopMiddleware`, and their answers, as tool confirmations."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from eventbus import ToolRequest, tool_confirmation_span
from eventbus._formats.values import text_or_none
from eventbus._support.patches import Function
from eventbus.adapters import Adapter, contained, read_or, tool_request
from eventbus.integrations.langchain._graphs import open_calls
from eventbus.integrations.langchain._runs import current_run


def confirming(adapter: Adapter, interrupt: Function) -> Function:
    """The middleware's `interrupt` raises in the run that asks, and returns the decisions in the one that resumes."""

    def wrapper(value: Any, *args: Any, **kwargs: Any) -> Any:
        if not adapter.is_heard:
            return interrupt(value, *args, **kwargs)
        requests: list[ToolRequest] = read_or([], "a request for approval", _requests, value)
        with ExitStack() as ends:
            blocks = [ends.push(tool_confirmation_span(each.name, each).start()) for each in requests]
            answer = interrupt(value, *args, **kwargs)
            with contained("the answer to a request for approval"):
                for block, request, decision in zip(blocks, requests, answer.get("decisions", [answer]), strict=True):
                    block.set_result(_decided(request, decision))
            return answer

    return wrapper


def _requests(value: Mapping[str, Any]) -> list[ToolRequest]:
    if "action_requests" not in value:
        return [tool_request(value["name"], value["args"], value["tool_call_id"])]
    # A batch has no ids, but the node's input does.
    run = current_run()
    calls, requests = open_calls(run and run.inputs), []
    for action in value["action_requests"]:
        same = (call for call in calls if (call["name"], call["args"]) == (action["name"], action["args"]))
        if call := next(same, None):
            calls.remove(call)
        requests.append(tool_request(action["name"], action["args"], call and call["id"]))
    return requests


def _decided(request: ToolRequest, decision: Mapping[str, Any]) -> ToolRequest:
    if decision["type"] == "edit":
        action = decision["edited_action"]
        return ToolRequest(action["name"], action["args"], request.tool_request_id, True)
    is_approved = decision["type"] == "approve"
    reason = None if is_approved else text_or_none(decision.get("message"))
    return ToolRequest(request.name, request.args, request.tool_request_id, is_approved, reason)
