"""Turning an adapter on and off."""

from collections.abc import Callable

from eventbus import Undo, has_listeners
from eventbus._support.patches import Patches
from eventbus._support.releases import check_release
from eventbus._support.switch import Switch, lock


class Adapter:
    """Observes one library. `install` hooks into it whenever the adapter goes on, and raises if it cannot.

    What it wraps through its `Patches` is put back when the last handle is undone. A hook that cannot be removed,
    and a wrapper under another library's patch, stay; so each first asks `is_heard`.
    """

    def __init__(self, library: str, install: Callable[[Patches], None], *, floor: str = "0") -> None:
        """`library` is its distribution's name, and `floor` the oldest release that can be observed."""
        self._floor = floor
        self._library = library
        self._install = install
        self._patches = Patches()
        self._switch = Switch(self._patches.undo, library)

    @property
    def is_on(self) -> bool:
        """Whether some `instrument()` handle has yet to be undone."""
        return self._switch.is_on

    @property
    def is_heard(self) -> bool:
        """Whether the adapter is on, and somebody listens here."""
        return self._switch.is_on and has_listeners()

    def instrument(self) -> Undo:
        """Observe the library, until every handle is undone. Raises `RuntimeError` if its version cannot be."""
        with lock:
            if not self._switch.is_on:
                self._check_release()
                try:
                    self._install(self._patches)
                except BaseException as error:
                    self._patches.undo()
                    if isinstance(error, AttributeError | ImportError):
                        raise RuntimeError(f"cannot observe this version of {self._library}: {error}") from error
                    raise
            return self._switch.turn_on()

    def uninstrument(self) -> None:
        """Undo every `instrument()` call. What has started is reported to its end."""
        self._switch.reset()

    def _check_release(self) -> None:
        if self._floor == "0":
            return
        from importlib import metadata

        try:
            version = metadata.version(self._library)
        except metadata.PackageNotFoundError:  # a frozen program has no metadata; `install` still checks
            return
        check_release(self._library, version, self._floor)
