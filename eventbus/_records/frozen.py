"""A mapping that records can share."""

from typing import Any, NoReturn


class FrozenDict(dict[str, Any]):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is read-only; for a span's metadata, pass metadata= to a child span")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]  # so that a dataclass takes it as a default
        return hash(frozenset(self))

    def __reduce__(self) -> str | tuple[type, tuple[dict[str, Any]]]:
        return "EMPTY" if self is EMPTY else (FrozenDict, (dict(self),))


# A sparse field that holds this is left out of tracing dicts, as one that holds None is.
EMPTY = FrozenDict()
