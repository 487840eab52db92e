"""What the frameworks' adapters share: their model spans, and the tools that those ask for."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

from eventbus import LlmModel, LlmSpanBlock, Prompt, Span, SpanBlock, ThreadPoolExecutor, get_current_span, llm_span
from eventbus.adapters import Adapter, Refusals, ToolAnswer, read_or, refusals_unwrapped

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


def call_tool(refusals: Refusals, block: SpanBlock, function: Callable[[], Any]) -> Any:
    """Run a tool in its span, unless a guard answers in its place."""
    with refusals.carried(catches=False), ExitStack() as stack:
        try:
            stack.enter_context(block)
        except ToolAnswer as answer:
            return answer.give()
        with refusals_unwrapped():
            block.set_result(result := function())
        return result


def bind_pools(adapter: Adapter, module: object) -> None:
    """Give a library's module thread pools whose threads keep the caller's blocks."""

    def choosing(standard: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (ThreadPoolExecutor if adapter.is_heard else standard)(*args, **kwargs)

    adapter._patches.wrap(module, "ThreadPoolExecutor", choosing)
