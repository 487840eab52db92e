"""The tools that a reply asks for, where they have no spans of their own: judging them, and hearing that they ran."""

import functools
from collections.abc import Iterator
from typing import Any

from eventbus._core import sources
from eventbus._core.delivery import record_quietly, run_in
from eventbus._core.errors import RunStopped
from eventbus._core.event import trusted_event
from eventbus._core.registration import ask_guards
from eventbus._core.scope import Scope
from eventbus._core.span import Span
from eventbus._core.waiting import Waits, collecting
from eventbus._spans.conversation import AskedTool, EveryTool, Turn, offered_tool, spanned_tools
from eventbus._spans.lineage import make_span, note_stop
from eventbus.events import Prompt, ToolExecutionResultEvent, ToolExecutionStartEvent, ToolResult


def will_have_span(turn: Turn, name: str | None) -> bool:
    if name is None or name in turn.spanned:
        return name is not None
    if (runner := spanned_tools.get(name)) is None:
        return False
    # A traced function that cannot take the offered tool's arguments only shares its name.
    taken: frozenset[str] | None = vars(runner).get("_takes")
    offered = (offered_tool(name, turn.tools).parameters or {}).get("properties")
    return taken is None or not isinstance(offered, dict) or taken.issuperset(offered)


def may_be_refused(turn: Turn, scope: Scope) -> bool:
    """Whether a guard wants to see this call's tool calls before the application does."""
    judges = scope.defining("_judge_tool_call") if type(turn.spanned) is not EveryTool else ()
    return any(each.listener._may_refuse_tools(turn.span) for each in judges)


def unjudged(turn: Turn) -> Iterator[AskedTool]:
    for asked in turn.asked:
        if not (asked.is_judged or will_have_span(turn, asked.request.name)):
            asked.is_judged = True
            yield asked


def judge(asked: AskedTool, turn: Turn, prompt: Prompt, scope: Scope, waits: Waits | None = None) -> None:
    """Raises a refusal. With `waits`, a guard may leave its answer there to be awaited."""
    fields = {"tool": asked.tool, "tool_request": asked.request, "span": turn.span, "_confirming": asked.confirmed_by}
    is_forced = _is_named_in((prompt.generation_config or {}).get("tool_choice"), asked.request.name)

    def ask(start: Any) -> None:
        ask_guards("_judge_tool_call", start, is_forced)

    run_in(scope, ask if waits is None else collecting(waits, ask), trusted_event(ToolExecutionStartEvent, fields))


def _is_named_in(choice: object, name: str) -> bool:
    """Each provider has its own spelling of a tool that the request forces."""
    if isinstance(choice, dict):
        return choice.get("name") == name or any(_is_named_in(choice.get(key), name) for key in ("function", "tool"))
    return False


def record_refusal(asked: AskedTool, turn: Turn, parent: Span | None, scope: Scope, stop: RunStopped) -> None:
    """The model cannot be told of this refusal, so it stops the conversation."""
    asked.has_span = stop._stays = True
    note_stop(turn.span, stop, scope, was_refused=True)
    ending = {"outcome": "cancelled", "exception": stop, "refused": True, "stopped_by": stop._stopped_by}
    _record(asked, turn, parent, scope, None, ending)


def record_answered(turn: Turn, parent: Span | None, scope: Scope) -> None:
    """Each tool is timed from the reply that asked for it to this request, which has its result."""
    for asked, message in turn.answered:
        _record(asked, turn, parent, scope, (message.tool_result or message).content, {})


def _record(
    asked: AskedTool, turn: Turn, parent: Span | None, scope: Scope, result: object, ending: dict[str, Any]
) -> None:
    span = make_span(asked.tool.name, parent, {}, scope)
    span.__dict__.update(trace_id=turn.span.trace_id, sampled=turn.span.sampled, _conversation=asked.conversation)
    both = {"tool": asked.tool, "span": span, "owns_span": True, "inferred": True}
    start = trusted_event(ToolExecutionStartEvent, both | {"tool_request": asked.request})
    start.__dict__["timestamp"], began = turn.replied_at
    ending |= {"tool_result": ToolResult(result, asked.request.tool_request_id)}
    ending |= {"duration_ns": sources.monotonic_ns() - began}
    record = functools.partial(run_in, scope, record_quietly)
    record(start)
    record(trusted_event(ToolExecutionResultEvent, both | ending))
