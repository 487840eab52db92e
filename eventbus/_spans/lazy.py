"""For `@traced`: functions whose work comes after the call, in a generator or a `with` block."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from types import AsyncGeneratorType, GeneratorType
from typing import Any, TypeAlias

from eventbus._carry.stepping import Surround, private_async_generator, private_generator
from eventbus._spans.block import SpanBlock

_Function: TypeAlias = Callable[..., Any]
_Wrapper: TypeAlias = Callable[[_Function, Surround], _Function]


def _manager(function: _Function, surround: Surround) -> _Function:
    def managed(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with surround(args, kwargs), function(*args, **kwargs) as value:
            yield value

    return contextlib.contextmanager(managed)


def _async_manager(function: _Function, surround: Surround) -> _Function:
    async def managed(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        with surround(args, kwargs):
            async with function(*args, **kwargs) as value:
                yield value

    return contextlib.asynccontextmanager(managed)


_WRAPPERS: dict[type, _Wrapper] = {
    GeneratorType: private_generator,
    AsyncGeneratorType: private_async_generator,
    contextlib._GeneratorContextManager: _manager,
    contextlib._AsyncGeneratorContextManager: _async_manager,
}


def manager_wrapper_for(function: _Function) -> _Wrapper | None:
    """The wrapper for a `@contextmanager` function or its async twin. All such functions share one code object."""
    code = getattr(function, "__code__", None)
    for decorator, wrapper in ((contextlib.contextmanager, _manager), (contextlib.asynccontextmanager, _async_manager)):
        if code is decorator(iter).__code__:  # type: ignore[arg-type]
            return wrapper
    return None


def is_inside(function: _Function) -> bool:
    """Whether a generator function lies under its decorators and partials. Only a call shows what they make of it."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


class _Rest:
    """What remains of a span that began with the call."""

    def __init__(self, block: SpanBlock) -> None:
        self._block = block

    def __enter__(self) -> SpanBlock:
        self._block.make_current()
        return self._block

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._block.end(error)

    def __del__(self) -> None:
        self._block.end(GeneratorExit())  # for a generator dropped before its first step


def _has_begun(result: object) -> bool:
    """A decorator may have primed a generator, so that its caller can `send` at once."""
    return type(result) is GeneratorType and inspect.getgeneratorstate(result) != inspect.GEN_CREATED


def rest_of(block: SpanBlock, result: object, function: _Function, surround: Surround) -> _Function | None:
    """A function that goes on with `result` inside the span, or None if its work is done."""
    if (wrapper := _WRAPPERS.get(type(result))) is None or _has_begun(result):
        return None
    # A context manager that is used as a decorator calls its function again for each use.
    results, rests = [result], [_Rest(block)]
    return wrapper(
        lambda *args, **kwargs: results.pop() if results else function(*args, **kwargs),
        lambda args, kwargs: rests.pop() if rests else surround(args, kwargs),
    )
