"""What the frameworks' adapters share: their model spans, the requests beneath those, and the tools that they run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

from eventbus import LlmModel, LlmSpanBlock, Prompt, Span, SpanBlock, ThreadPoolExecutor, get_current_span, llm_span
from eventbus._support.patches import holding
from eventbus._wire import switches
from eventbus.adapters import Adapter, Patches, Refusals, ToolAnswer, read_or, refusals_unwrapped
from eventbus.integrations._sdk import ANTHROPIC, OPENAI


def hear_requests_beneath(patches: Patches) -> None:
    """For as long as an adapter's patches last. The SDKs' hooks are on too, as they know an SDK's retries."""
    patches._undos += switches.turn_on(switches.beneath), OPENAI.stand_by(), ANTHROPIC.stand_by()


def left_to_the_wire(*args: Any, **kwargs: Any) -> Iterator[None]:
    """A hook for `around`, on a paid function that gets no span from its adapter. Each request gets its own."""
    with holding(switches.wanted_var, True), refusals_unwrapped():
        yield None


def counted_already(*args: Any, **kwargs: Any) -> Iterator[None]:
    """A hook for `around`, on a function that only delivers calls for which its adapter has recorded spans."""
    with holding(switches.wanted_var, False):
        yield None


def is_counted_already() -> bool:
    return switches.wanted_var.get() is False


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


def ending(block: SpanBlock) -> ExitStack:
    """A `with` block that ends a span which has started."""
    (stack := ExitStack()).push(block)
    return stack


def call_tool(refusals: Refusals, block: SpanBlock, function: Callable[[], Any]) -> Any:
    """Run a tool in its span, unless a guard answers in its place."""
    with refusals.carried(catches=False):
        try:
            block.__enter__()
        except ToolAnswer as answer:
            return answer.give()
        with ending(block), refusals_unwrapped():
            block.set_result(result := function())
        return result


def bind_pools(adapter: Adapter, module: object) -> None:
    """Give a library's module thread pools whose threads keep the caller's blocks."""
    adapter._reroute(module, "ThreadPoolExecutor", lambda standard, *args, **kw: ThreadPoolExecutor(*args, **kw))
