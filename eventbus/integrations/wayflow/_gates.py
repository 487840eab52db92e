"""WayFlow tells its listeners of a start in a plain call. So guards are awaited, and tools answered, just after it."""

import contextlib
import functools
import sys
from collections.abc import AsyncIterator
from types import FrameType
from typing import Any

from eventbus import SpanBlock
from eventbus._support.patches import Function
from eventbus.adapters import AwaitedStarts, Patches, ToolAnswer, deferrable

# The modules that await one of these methods as soon as they have opened a span, and the span's field for its owner.
_TOOL, _MODEL = ("tool", ("run_async",)), ("llm", ("_generate_impl", "_stream_generate_impl"))
_OPENERS = {
    "wayflowcore.tools.servertools": _TOOL,
    "wayflowcore.contextproviders.toolcontextprovider": _TOOL,
    "wayflowcore.models.llmmodel": _MODEL,
}
# On WayFlow's span, until its work begins: the guards to await, or the answer that one of them has given.
_GATE = "_eventbus_gate"


class Gates:
    """`library` is the module `wayflowcore.tracing.span`."""

    def __init__(self, library: Any, patches: Patches) -> None:
        self._library, self._patches = library, patches

    def start(self, span: Any, block: SpanBlock) -> None:
        """Start the block for WayFlow's span. Raises a refusal that is known at once."""
        field, methods = _OPENERS.get(self._opener(), ("", ()))
        owner = getattr(span, field, None)
        if owner is None or not vars(owner).keys().isdisjoint(methods):
            block.start()
            return
        gate: AwaitedStarts | ToolAnswer
        try:
            with AwaitedStarts() as gate:
                deferrable(block).start()
            if not gate._is_pending:
                return
        except ToolAnswer as answer:
            if answer.stops_run:
                raise
            gate = answer
        vars(span)[_GATE] = gate
        for name in methods:  # tools and models are made by subclassing, so the class in use is known only now
            self._patches.wrap(type(owner), name, self._stream if "stream" in name else self._call)

    def _opener(self) -> str:
        """The module whose `with` statement is opening a span. A program's own may do its work in any way."""
        frame: FrameType | None = sys._getframe(1)
        while frame and not (frame.f_code.co_name == "start" and frame.f_globals is vars(self._library)):
            frame = frame.f_back
        while frame and frame.f_globals is vars(self._library):
            frame = frame.f_back
        return str(frame and frame.f_globals.get("__name__"))

    def _take(self) -> AwaitedStarts | ToolAnswer | None:
        span = self._library.get_current_span()
        return vars(span).pop(_GATE, None) if span else None

    def _call(self, method: Function) -> Function:
        async def gated(*args: Any, **kwargs: Any) -> Any:
            try:
                await _pass(self._take())
            except ToolAnswer as answer:
                return answer.give()
            return await method(*args, **kwargs)

        return gated

    def _stream(self, method: Function) -> Function:
        def gated(*args: Any, **kwargs: Any) -> Any:
            open_stream = functools.partial(method, *args, **kwargs)
            return _stream_after(gate, open_stream) if (gate := self._take()) else open_stream()

        return gated


async def _pass(gate: AwaitedStarts | ToolAnswer | None) -> None:
    if isinstance(gate, ToolAnswer):
        raise gate
    if gate:
        await gate.wait()


async def _stream_after(gate: AwaitedStarts | ToolAnswer, open_stream: Function) -> AsyncIterator[Any]:
    await _pass(gate)
    async with contextlib.aclosing(open_stream()) as stream:
        async for item in stream:
            yield item
