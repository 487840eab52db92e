"""Records DSPy's modules, tools, model calls and embeddings. What its cache answers is no call."""

import functools
import importlib
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import eventbus as bus
from eventbus import adapters
from eventbus._support.patches import Function, require, through
from eventbus.integrations import _frameworks

__all__ = ["instrument", "uninstrument"]

_dspy = require("dspy", "dspy", __name__)
_refusals = adapters.Refusals()
_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "service_tier")
_OUR_WRAPPERS = ("eventbus.integrations.", "eventbus.adapters.", "eventbus._support.")


def _module(method: str, module: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    name, inputs = type(module).__name__, {str(place): value for place, value in enumerate(args)} | kwargs
    is_agent = isinstance(module, _dspy.ReAct | _dspy.RLM)
    block = bus.agent_span(name, inputs) if is_agent else bus.step_span(name, inputs)

    @adapters.contained("a DSPy module's result")
    def take(result: Any) -> None:
        outputs = dict(result.items()) if isinstance(result, _dspy.Prediction) else {"output": result}
        block.set_result(outputs if is_agent else bus.StepResult(outputs))

    # DSPy's own modules swallow errors. The user's `forward` gets a refusal as it is.
    is_dspys = getattr(getattr(type(module), method, None), "__module__", "").startswith("dspy.")
    is_agents_own = (
        isinstance(module, _dspy.Predict) and _frameworks.is_in_tool_runner()
    )  # it asks the model for the agent
    with _refusals.carried(block, catches=is_dspys):
        if is_agent or is_agents_own:
            _frameworks.runs_tools(block.span)
        yield take


def _tool_block(tool: Any, args: dict[str, Any]) -> Any:
    """Answering is no tool call, and so no limit refuses a reply that has been paid for."""
    if not _adapter.is_heard or (tool.name == "submit" and getattr(tool.func, "__module__", "").startswith("dspy.")):
        return None
    return bus.tool_span(bus.Tool(tool.name, tool.desc), bus.ToolRequest(tool.name, args))


def _tool(original: Function, tool: Any, /, **args: Any) -> Any:
    block = _tool_block(tool, args)
    return _frameworks.call_tool(_refusals, block, lambda: original(tool, **args)) if block else original(tool, **args)


async def _tool_async(original: Function, tool: Any, /, **args: Any) -> Any:
    if (block := _tool_block(tool, args)) is None:
        return await original(tool, **args)
    with _refusals.carried(catches=False):
        try:
            await block.__aenter__()
        except adapters.ToolAnswer as answer:
            return answer.give()
        with _frameworks.ending(block), adapters.refusals_unwrapped():
            block.set_result(result := await original(tool, **args))
        return result


def _execution(*args: Any) -> Iterator[None]:
    """Around the cache and the retries, where DSPy would turn a refusal into an error of its own."""
    with _refusals.carried(catches=False):
        yield


def _attempt(lm: Any, call: Any, backend: Any, provider: Any, state: Any, results: Any) -> Iterator[None]:
    model = lm.model.partition("/")[2] or lm.model  # the prefix only chooses DSPy's client
    with adapters.deferrable(_frameworks.request_span(model, _prompt, call.request)) as block:
        yield
        with adapters.contained("a DSPy response"):
            block.set_result(_completion(state.result))


def _prompt(request: Any) -> bus.Prompt:
    messages = [bus.Message(_content(request.system), "system")] if request.system else []
    for message in request.messages:
        answers = (part for part in message.parts if part.type == "tool_result")
        results = [bus.ToolResult(_content(part.content), part.id) for part in answers]
        messages += [bus.Message(each.content, "tool", tool_result=each) for each in results] or [_message(message)]
    tools = [
        bus.Tool(each.name, adapters.field_at(each, "description"), adapters.field_at(each, "parameters"))
        for each in request.tools
    ]
    return bus.Prompt(
        messages, tools, adapters.settings_of({name: getattr(request.config, name, None) for name in _SETTINGS})
    )


def _completion(result: Any) -> bus.LlmCompletion:
    response = result.responses[0]
    return bus.LlmCompletion(_message(response.message), adapters.openai_usage(result.usage), response.finish_reason)


def _message(message: Any) -> bus.Message:
    calls = [
        adapters.tool_request(part.name, part.input, part.id) for part in message.parts if part.type == "tool_call"
    ]
    return bus.Message(_content(message.parts), message.role, calls)


def _content(parts: Any) -> Any:
    """Media keeps only its kind."""
    if isinstance(parts, str):
        return parts
    said = [part for part in parts if part.type not in ("tool_call", "thinking")]
    if all(part.type == "text" for part in said):
        return "".join(part.text for part in said)
    return [{"type": "text", "text": part.text} if part.type == "text" else {"type": part.type} for part in said]


def _embedding(*args: Any, **kwargs: Any) -> Iterator[None]:
    with _refusals.carried(catches=False):
        yield from _frameworks.left_to_the_wire()


def _in_parallel(execute: Function, /, executor: Any, function: Function, *args: Any, **kwargs: Any) -> Any:
    """`Parallel`, `batch` and `Evaluate` use a standard thread pool, and swallow each item's error."""
    refusals: list[bus.RunStopped] = []

    def noting(item: Any) -> Any:
        try:
            with _refusals.carried(catches=False):
                return function(item)
        except bus.RunStopped as refusal:
            refusals.append(refusal)
            raise

    with _refusals.carried(catches=False):
        try:
            return execute(executor, bus.bind(noting), *args, **kwargs)
        finally:
            if refusal := next((each for each in refusals if not adapters.denial_in(each)), None):
                raise refusal


def _without_our_frames(describe: Function, /, error: BaseException, **options: Any) -> Any:
    """`ReAct` shows its model a failed tool's traceback, which must be what it is without this adapter."""
    whole, shown = error.__traceback__, None
    levels, level = [], whole
    while level:
        levels.append(level)
        level = level.tb_next
    for each in reversed(levels):
        if not each.tb_frame.f_globals.get("__name__", "").startswith(_OUR_WRAPPERS):
            shown = TracebackType(shown, each.tb_frame, each.tb_lasti, each.tb_lineno)
    try:
        return describe(error.with_traceback(shown), **options)
    finally:
        error.__traceback__ = whole


def _install(patches: adapters.Patches) -> None:
    execution = importlib.import_module("dspy.clients.execution")
    _frameworks.hear_requests_beneath(patches)
    for name, method in (("__call__", "forward"), ("acall", "aforward")):
        _adapter._hook(_dspy.Module, name, functools.partial(_module, method))
        _adapter._hook(_dspy.Embedder, name, _embedding)
    for prefix in ("", "a"):
        _adapter._hook(execution, f"{prefix}execute", _execution)
        _adapter._hook(execution, f"_{prefix}attempt", _attempt)
    patches.wrap(_dspy.Tool, "__call__", through(_tool))
    patches.wrap(_dspy.Tool, "acall", through(_tool_async))
    _adapter._reroute(importlib.import_module("dspy.utils.parallelizer").ParallelExecutor, "execute", _in_parallel)
    patches.wrap(importlib.import_module("dspy.predict.react"), "format_error_for_lm", through(_without_our_frames))


_adapter = adapters.Adapter("dspy", _install, floor="3.5.1")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
