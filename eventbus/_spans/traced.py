"""`@traced`: a span around each call of a function."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

from eventbus._core import scope, signals, span
from eventbus._core.errors import ToolAnswer
from eventbus._core.stepping import Surround, Unstarted, private_async_generator, private_generator
from eventbus._spans import conversation, kinds, models
from eventbus._spans.block import SpanBlock, SpanOptions, check_options
from eventbus.events import Message, Prompt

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


def rest_of(block: SpanBlock, result: object, function: _Function, surround: Surround) -> _Function | None:
    """A function that goes on with `result` inside the span, or None if its work is done."""
    # A decorator may have primed a generator, so that its caller can `send` at once.
    has_begun = type(result) is GeneratorType and inspect.getgeneratorstate(result) != inspect.GEN_CREATED
    if (wrapper := _WRAPPERS.get(type(result))) is None or has_begun:
        return None
    # A context manager that is used as a decorator calls its function again for each use.
    results, rests = [result], [_Rest(block)]
    return wrapper(
        lambda *args, **kwargs: results.pop() if results else function(*args, **kwargs),
        lambda args, kwargs: rests.pop() if rests else surround(args, kwargs),
    )


_Traced = TypeVar("_Traced", bound=Callable[..., Any])
_Kind = Literal["step", "tool", "llm", "agent", "flow", "retrieval", "context_provider", "span"]
_OpenSpan = Callable[[tuple[Any, ...], dict[str, Any]], SpanBlock]


def _first(inputs: dict[str, Any], *preferred: str) -> Any:
    return next((inputs[name] for name in (*preferred, *inputs) if name in inputs), "")


def _llm_block(name: str, inputs: dict[str, Any], **options: Any) -> SpanBlock:
    try:
        prompt = Prompt._coerce(_first(inputs, "prompt", "messages"))
    except (TypeError, ValueError):
        prompt = Prompt([Message([inputs])])
    model = inputs.get("model")
    return models.llm_span(model if isinstance(model, str) else name, prompt, **options)


_BLOCKS: dict[str, Callable[..., SpanBlock]] = {
    "step": kinds.step_span,
    "tool": kinds.tool_span,
    "llm": _llm_block,
    "agent": kinds.agent_span,
    "flow": kinds.flow_span,
    "retrieval": lambda name, inputs, **options: kinds.retrieval_span(name, _first(inputs, "query"), **options),
    "context_provider": lambda name, inputs, **options: kinds.context_provider_span(name, **options),
    "span": lambda name, inputs, **options: kinds.span(name, **options),
}


class _Options(TypedDict, total=False):
    kind: _Kind
    name: str | None
    tags: Iterable[str] | None
    metadata: Mapping[str, Any] | None


@overload
def traced(function: _Traced, /, **options: Unpack[_Options]) -> _Traced: ...
@overload
def traced(**options: Unpack[_Options]) -> Callable[[_Traced], _Traced]: ...
def traced(
    function: Any = None,
    /,
    *,
    kind: _Kind = "step",
    name: str | None = None,
    tags: Iterable[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Any:
    """Open a span around each call, with the arguments as inputs and the return value as the result.

    Works on functions, methods, coroutine functions and generator functions of both kinds. When
    nobody listens it opens no span.
    """
    if kind not in _BLOCKS:
        raise ValueError(f"kind must be one of {', '.join(_BLOCKS)}, not {kind!r}")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    options = check_options(SpanOptions(tags=tags, metadata=metadata)) if tags or metadata else SpanOptions()

    def decorate(target: Any) -> Any:
        if isinstance(target, staticmethod | classmethod):
            return type(target)(decorate(target.__func__))
        if not callable(target) or isinstance(target, type):
            raise TypeError(f"@traced wraps a function, not {type(target).__name__}; write @traced(kind=..., name=...)")
        span_name = name or getattr(target, "__name__", type(target).__name__)
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except ValueError:  # some builtins have no signature
            parameters = []
        name_arguments, make_block = _argument_namer(parameters), _BLOCKS[kind]

        def open_span(args: tuple[Any, ...], kwargs: dict[str, Any]) -> SpanBlock:
            return make_block(span_name, name_arguments(args, kwargs), **options)

        wrapper = functools.wraps(target)(_wrap(target, open_span))
        if kind == "tool":
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
            vars(wrapper)["_takes"] = None if takes_any else frozenset(each.name for each in parameters)
            conversation.spanned_tools[span_name] = wrapper
        return wrapper

    return decorate if function is None else decorate(function)


def _argument_namer(parameters: list[inspect.Parameter]) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    """Like `Signature.bind`, but quick, and a wrong call is left for the function itself to refuse."""
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
    receiver = names[0] if names and names[0] in ("self", "cls") else None

    def name_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        inputs = dict(zip(names, args))  # noqa: B905  (either may be the longer)
        if len(args) > len(names):
            inputs[rest] = args[len(names) :]
        if receiver:
            inputs.pop(receiver, None)
        inputs.update(kwargs)
        return inputs

    return name_arguments


def _is_heard() -> bool:
    return bool(scope.scope_var.get().live_blocks()) or signals.has_receivers()


def _wrap(function: Any, open_span: _OpenSpan) -> Callable[..., Any]:
    """The wrappers reach our state through its modules, so that cloudpickle can send them by value."""

    def around_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        return open_span(args, kwargs) if _is_heard() else contextlib.nullcontext()

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        if (scope.scope_var.get().is_silent and not signals.connected) or not _is_heard():
            return await function(*args, **kwargs)
        try:
            block = await open_span(args, kwargs).__aenter__()
        except ToolAnswer as answer:
            return answer.give()
        with contextlib.ExitStack() as stack:
            stack.push(block)._keep_result(result := await function(*args, **kwargs))
        return result

    def plain(*args: Any, **kwargs: Any) -> Any:
        if (scope.scope_var.get().is_silent and not signals.connected) or not _is_heard():
            return function(*args, **kwargs)
        outer = span.frame_var.get()
        try:
            block = open_span(args, kwargs).__enter__()
        except ToolAnswer as answer:
            if hides_lazy_work:
                raise
            return _give_later(answer) if inspect.iscoroutinefunction(inspect.unwrap(function)) else answer.give()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            block.end(error)
            raise
        if type(result) is CoroutineType:  # an async function under a plain decorator: the work is yet to come
            span.frame_var.set(outer)
            return _await_within(block, Unstarted(result, lambda: block.end(GeneratorExit())))
        if hides_lazy_work and (rest := rest_of(block, result, function, around_generator)):
            span.frame_var.set(outer)
            return rest(*args, **kwargs)
        block._keep_result(result)
        block.end()
        return result

    hides_lazy_work = is_inside(function)
    if as_manager := manager_wrapper_for(function):
        return as_manager(function, around_generator)
    # An instance with a __call__ method is of that method's kind.
    candidates = (function, type(function).__call__)
    if any(map(inspect.isasyncgenfunction, candidates)):
        return private_async_generator(function, around_generator)
    if any(map(inspect.isgeneratorfunction, candidates)):
        return private_generator(function, around_generator)
    return coroutine if any(map(inspect.iscoroutinefunction, candidates)) else plain


async def _await_within(block: SpanBlock, unstarted: Unstarted) -> Any:
    with _Rest(block):
        block._keep_result(result := await unstarted.coroutine)
    return result


async def _give_later(answer: ToolAnswer) -> Any:
    return answer.give()
