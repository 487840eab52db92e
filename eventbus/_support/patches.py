"""Other libraries: importing one, waiting for its import, and reversible, process-wide changes to it."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self

from eventbus._support.fork import lazy_import, new_lock

_awaited: set[tuple[str, object]] = set()


def require(module: str, library: str, purpose: str) -> Any:
    try:
        with lazy_import():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # the library is there, and something that it needs is not
        raise ModuleNotFoundError(
            f"{purpose} needs the {library} library: pip install {library}", name=module
        ) from None


def when_imported(module: str, action: Callable[[Any], None]) -> None:
    """Call `action` with a module now, or else once when the program imports it. That cannot be taken back."""

    def act(imported: Any) -> None:
        _awaited.discard((module, action))
        action(imported)

    if imported := sys.modules.get(module):
        action(imported)
    elif (module, action) not in _awaited and _is_installed(module.partition(".")[0]):
        with lazy_import():
            import wrapt

        _awaited.add((module, action))
        wrapt.register_post_import_hook(act, module)


def is_being_imported(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


@functools.cache
def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def version_of(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def check_release(library: str, version: str, floor: str) -> None:
    found, oldest = (list(map(int, re.findall(r"\d+", each))) for each in (version, floor))
    if found < oldest:
        raise RuntimeError(f"cannot observe {library} {version}: upgrade it to {floor} or later")


class Undo:
    """Reverses a change when `undo()` is called, or at the end of a `with` block. It acts only once."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]

    def undo(self) -> None:
        try:
            action = self._actions.pop()
        except IndexError:
            return
        action()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


Function = Callable[..., Any]


def through(function: Function, *leading: Any, when: Callable[[], object] = object) -> Callable[[Function], Function]:
    """For `Patches.wrap`: while `when()` holds, a call goes to `function(*leading, original, *its_arguments)`."""

    def make_wrapper(original: Function) -> Function:
        hooked = functools.partial(function, *leading, original)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (hooked if when() else original)(*args, **kwargs)

        async def wrapper_async(*args: Any, **kwargs: Any) -> Any:
            return await (hooked if when() else original)(*args, **kwargs)

        return wrapper_async if inspect.iscoroutinefunction(function) else wrapper

    return make_wrapper


@contextlib.contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Set a variable for a `with` block. Unlike a reset, this is safe in a coroutine that another context closes."""
    outer = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        if variable.get() is value:
            variable.set(outer)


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

    def _wrap_subclasses(
        self,
        base: Any,
        wrappers: dict[str, Callable[[Function], Function]],
        unless: Callable[[type], bool] = lambda cls: False,
    ) -> None:
        """Wrap these methods wherever a subclass overrides them, also in subclasses that are defined later."""

        def wrap(cls: Any) -> None:
            for name, make_wrapper in wrappers.items():
                method = inspect.getattr_static(cls, name, None)
                if inspect.isfunction(method) and method is not vars(base).get(name) and not unless(cls):
                    self.wrap(cls, name, make_wrapper)
            for subclass in cls.__subclasses__():
                wrap(subclass)

        def watch(init_subclass: Function, cls: type, /, **options: Any) -> None:
            init_subclass(cls, **options)
            with lock:
                wrap(cls)

        if "__init_subclass__" not in vars(base):  # the inherited one serves other classes too, so it must stay
            base.__init_subclass__ = classmethod(lambda cls, **options: super(base, cls).__init_subclass__(**options))
        self.wrap(base, "__init_subclass__", through(watch))
        wrap(base)

    def undo(self) -> None:
        """Put the originals back. A wrapper under another library's patch stays, so it must be able to lie idle."""
        while self._undos:
            self._undos.pop().undo()
        for (holder, name), (original, wrapper) in self._applied.copy().items():
            if vars(holder).get(name) is wrapper:
                setattr(holder, name, original)
                del self._applied[holder, name]


lock = new_lock()
# The switches that are on, each with the library that it observes everywhere, if it does.
_on: dict["Switch", str | None] = {}


def libraries_on() -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, _on.copy().values()))) if _on else ()


def observe(**options: Any) -> Undo:
    """`instrument()`, for a feature of ours that needs it. That is not the program's own choice of what to observe."""
    with lazy_import():
        integrations = importlib.import_module("eventbus.integrations")  # by name, as it is built on its callers
    handle: Undo = integrations._instrument(**options)
    return handle


class _DefaultObserving:
    """A block with a limit or a guard turns every library on, unless the program has chosen for itself."""

    is_decided = False

    def turn_on(self) -> None:
        observe()
        self.is_decided = True  # only now, so that a block in another thread does not begin unobserved


default_observing = _DefaultObserving()


class Switch:
    """On while any handle that it gave out has not been undone, so that nested uses do not disturb each other."""

    def __init__(self, after_off: Callable[[], None] = lambda: None, library: str | None = None) -> None:
        self._library = library
        self._after_off = after_off
        self._handles = 0
        self._resets = 0

    @property
    def is_on(self) -> bool:
        return self._handles > 0

    def turn_on(self) -> Undo:
        with lock:
            self._handles += 1
            resets = self._resets
            _on[self] = self._library
        return Undo(lambda: self._release(resets))

    def reset(self) -> None:
        """Turn off, and void the handles given out so far."""
        with lock:
            self._handles = 0
            self._resets += 1
            self._turn_off()

    def _release(self, resets: int) -> None:
        with lock:
            if resets == self._resets:
                self._handles -= 1
                if not self._handles:
                    self._turn_off()

    def _turn_off(self) -> None:
        _on.pop(self, None)
        self._after_off()
