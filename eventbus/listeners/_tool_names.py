"""Tools' names, with `*` as the only wildcard."""

import fnmatch
import re
from collections.abc import Callable, Iterable

_REGULAR_EXPRESSION = re.compile(r"[?\[\]^$|\\()]|\.\*")


def name_test(argument: str, names: str | Iterable[object]) -> Callable[[str], object]:
    """A test for any of the names. A pattern that would match nothing in silence is refused."""
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} takes tools' names, not {type(names).__name__}")
    patterns = []
    for name in [names] if isinstance(names, str) else names:
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"{argument} takes tools' names, such as 'refund' or 'delete_*', and none may be empty")
        if _REGULAR_EXPRESSION.search(name):
            raise ValueError(
                f"{argument}: {name!r} looks like a regular expression; * is the only wildcard, as in 'delete*'"
            )
        patterns.append(name)
    if not any("*" in name for name in patterns):
        return frozenset(patterns).__contains__
    return re.compile("|".join(map(fnmatch.translate, patterns))).match
