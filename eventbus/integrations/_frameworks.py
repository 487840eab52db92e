"""The model span that a framework's adapter opens, and whether the tools in its reply will get spans."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from eventbus import LlmModel, LlmSpanBlock, Prompt, Span, get_current_span, llm_span
from eventbus.adapters import read_or

_tool_runners: WeakValueDictionary[str, Span] = WeakValueDictionary()


def runs_tools(span: Span) -> None:
    """The framework runs the tools that a model asks for directly in this span, and its adapter gives each a span."""
    _tool_runners[span.span_id] = span


def is_in_tool_runner() -> bool:
    span = get_current_span()
    return span is not None and span.span_id in _tool_runners


def request_span(llm: LlmModel | str, read_prompt: Callable[..., Prompt], *request: Any) -> LlmSpanBlock:
    """Anywhere else, as inside a tool, the application may run the reply's tools itself, so guards judge the reply."""
    block = llm_span(llm, read_or(Prompt([]), "a framework's prompt", read_prompt, *request)).as_request()
    if is_in_tool_runner():
        block.expect_tool_spans()
    return block
