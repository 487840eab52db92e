"""Wrapping another library's functions, and putting them back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from eventbus._support.undo import Undo

Function = Callable[..., Any]


class Patches:
    """The wrappers that one feature has put on classes and modules."""

    def __init__(self) -> None:
        self._applied: dict[tuple[Any, str], tuple[object, object]] = {}
        #: Other changes that last as long as these patches do.
        self._undos: list[Undo] = []

    def wrap(self, owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        """Replace a function with `make_wrapper(function)`, once. An inherited method is wrapped where it is defined.

        Raises `AttributeError` if there is no such function.
        """
        original = inspect.getattr_static(owner, name, None)
        if original is None:
            raise AttributeError(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")
        holder = next((base for base in getattr(owner, "__mro__", ()) if name in vars(base)), owner)
        if (holder, name) in self._applied:
            return
        is_decorated = isinstance(original, classmethod | staticmethod)
        function = original.__func__ if is_decorated else original
        if isinstance(holder, type) and not is_decorated and hasattr(original, "__get__"):
            function = original.__get__(None, holder)  # another library's patch may be a descriptor, as wrapt's is
        wrapper: object = functools.wraps(function)(make_wrapper(function))
        if is_decorated:
            wrapper = type(original)(wrapper)
        self._applied[holder, name] = original, wrapper
        setattr(holder, name, wrapper)

    def undo(self) -> None:
        """Put the originals back. A wrapper under another library's patch stays, so it must be able to lie idle."""
        while self._undos:
            self._undos.pop().undo()
        for (holder, name), (original, wrapper) in self._applied.copy().items():
            if vars(holder).get(name) is wrapper:
                setattr(holder, name, original)
                del self._applied[holder, name]
