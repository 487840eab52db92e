"""The pattern that a request matched under Flask or Django. Never its path, which can hold a secret."""

import inspect
import sys
from wsgiref.types import WSGIEnvironment

_DJANGO_HANDLER = "django.core.handlers.wsgi"


def route_of(environ: WSGIEnvironment) -> str | None:
    """Call this from `start_response`, since both frameworks let go of their request as they return."""
    if rule := getattr(environ.get("werkzeug.request"), "url_rule", None):
        return str(rule.rule)
    if _DJANGO_HANDLER not in sys.modules:
        return None
    # Django leaves nothing in the environ, but its handler is among the callers.
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != _DJANGO_HANDLER:
        frame = frame.f_back
    match = getattr(frame.f_locals.get("request"), "resolver_match", None) if frame else None
    return "/" + match.route.removeprefix("^").removesuffix("$") if match else None
