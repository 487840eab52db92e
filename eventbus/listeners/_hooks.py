"""The machinery of `CallbackHandler`: what a hook is, and the checks on a subclass's methods."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from eventbus import Event, events

_Method = TypeVar("_Method")
# What LangChain calls the first parameter of its hooks.
_LANGCHAIN_PARAMETERS = frozenset(
    "serialized token response error outputs output text retry_state action finish documents name".split()
)


class Hook(NamedTuple):
    name: str
    classes: tuple[type[Event], ...]
    ignored_by: str | None
    #: Takes the handler and the event.
    applies: Callable[[Any, Any], bool] | None


#: In the order in which hooks are called for one event.
HOOKS: dict[str, Hook] = {}


def hook(
    *classes: type[Event], ignored_by: str | None = None, when: Callable[[Any, Any], bool] | None = None
) -> Callable[[_Method], _Method]:
    """Enter a method in the table. It hears these classes and users' subclasses, but no other catalogue class."""

    def enter(method: Any) -> Any:
        HOOKS[method.__name__] = Hook(method.__name__, classes, ignored_by, when)
        return method

    return enter


def catalogue_class(event_class: type) -> type | None:
    return next((base for base in event_class.__mro__ if getattr(events, base.__name__, None) is base), None)


def overridden_hooks(handler: type, base: type) -> Iterator[Hook]:
    for name, found in HOOKS.items():
        if getattr(handler, name) is not getattr(base, name):
            _check_signature(handler, found)
            yield found


def warn_of_near_misses(handler: type, base: type) -> None:
    """Look at the class and its mixins. A parent that is a handler has had its own warnings."""
    checked = {cls for parent in handler.__bases__ if issubclass(parent, base) for cls in parent.__mro__}
    names = {name for cls in handler.__mro__ if cls not in checked for name in vars(cls)}
    for name in sorted(names - HOOKS.keys()):
        if name.startswith("on_") and callable(getattr(handler, name)):
            import difflib

            (nearest,) = difflib.get_close_matches(name, HOOKS, n=1, cutoff=0)
            message = f"{handler.__name__}.{name} is not a hook, so it is never called. Did you mean {nearest}?"
            warnings.warn(message, stacklevel=4)  # past __init_subclass__ and ABCMeta, to the class statement


def _check_signature(handler: type, found: Hook) -> None:
    method = getattr(handler, found.name)
    wanted = " | ".join(cls.__name__ for cls in found.classes)
    ours = f"def {found.name}(self, event: {wanted})"
    if not callable(method) or inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        raise TypeError(f"{handler.__name__}.{found.name} must be a method that does not yield: {ours}")
    if not inspect.isfunction(inspect.getattr_static(handler, found.name)):
        return  # a static method or a callable object, which is given no `self`
    signature = inspect.signature(method)
    parameters = list(signature.parameters.values())[1:]
    # `on_llm_end(self, response, **kwargs)` could be called, but would take our event for something else.
    is_langchains = "run_id" in signature.parameters or (
        len(parameters) > 1
        and parameters[0].name in _LANGCHAIN_PARAMETERS
        and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
    )
    if is_langchains or not _takes_one_event(signature):
        fault = "has LangChain's signature" if is_langchains else "has the wrong parameters"
        raise TypeError(f"{handler.__name__}.{found.name} {fault}. A hook takes one typed event: {ours}")


def _takes_one_event(signature: inspect.Signature) -> bool:
    try:
        signature.bind("self", "event")
    except TypeError:
        return False
    return True
