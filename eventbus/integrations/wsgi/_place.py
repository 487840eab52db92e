"""Makes a request's listeners and spans current for each of its steps, and for nothing in between."""

from typing import Any

from eventbus._core.scope import NO_SCOPE, scope_var
from eventbus._core.span import NO_FRAME, frame_var, seat_var


class Place:
    """A `with` block that can be entered again, and begins with no listeners and no span.

    Only our own variables are swapped. In a copy of the context, the application would lose what it keeps in its own
    from one request to the next, as Django does its connections to caches.
    """

    _other: tuple[Any, Any, Any] = NO_SCOPE, NO_FRAME, None

    def _swap(self, *exception: object) -> None:
        (scope, frame, seat), self._other = self._other, (scope_var.get(), frame_var.get(), seat_var.get())
        scope_var.set(scope)
        frame_var.set(frame)
        seat_var.set(seat)

    __enter__ = __exit__ = _swap
