"""One hook for a library's plain and async functions alike."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from eventbus._spans.awaited import AwaitedStarts

_Function = Callable[..., Any]


def around(hook: Callable[..., Iterator[Any]], when: Callable[[], object]) -> Callable[[_Function], _Function]:
    """For `Patches.wrap`: while `when()` holds, run each call at the one `yield` of the generator function `hook`.

    The hook gets the call's arguments. It may yield a function, which gets the result and may return a stand-in for it.
    Around an async function, a `deferrable` span that the hook starts waits for its guards without blocking.
    A library's function that lacks one of the hook's required keywords cannot be wrapped: that raises `AttributeError`.
    """
    manager = contextlib.contextmanager(hook)

    def make_wrapper(original: _Function) -> _Function:
        for name, parameter in inspect.signature(hook).parameters.items():
            is_required = parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
            if is_required and name not in inspect.signature(original).parameters:
                raise AttributeError(f"{original.__qualname__} takes no {name}")

        def observed(*args: Any, **kwargs: Any) -> Any:
            if not when():
                return original(*args, **kwargs)
            with manager(*args, **kwargs) as take:
                return _handed_to(take, original(*args, **kwargs))

        async def observed_async(*args: Any, **kwargs: Any) -> Any:
            if not when():
                return await original(*args, **kwargs)
            with contextlib.ExitStack() as stack:
                with AwaitedStarts() as starts:
                    take = stack.enter_context(manager(*args, **kwargs))
                await starts.wait()
                return _handed_to(take, await original(*args, **kwargs))

        return observed_async if inspect.iscoroutinefunction(original) else observed

    return make_wrapper


def _handed_to(take: _Function | None, result: Any) -> Any:
    stand_in = take(result) if take else None
    return result if stand_in is None else stand_in
