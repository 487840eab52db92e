"""The whole pattern that a request matched under Starlette or FastAPI. Never its path, which can hold a secret."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from eventbus.integrations._web.middleware import UNKNOWN_PREFIX


def route_of(scope: Mapping[str, Any]) -> str | None:
    route = _with_include_prefix(scope)
    pattern = "" if _is_mount(route) else getattr(route, "path", None) or ""
    if "app_root_path" in scope:  # a mount has moved what it matched to the end of the root path
        mounted = scope.get("root_path", "").removeprefix(scope["app_root_path"])
        pattern = _mount_patterns(scope.get("router"), mounted, scope) + pattern
    return str(pattern) or None


def _with_include_prefix(scope: Mapping[str, Any]) -> object:
    """FastAPI names the route as its own router declared it, and keeps apart where that router was included."""
    route = scope.get("route")
    included = scope["fastapi"].get("effective_route_context") if "fastapi" in scope else None
    if included and (route is included.original_route or not hasattr(route, "path")):
        return included.starlette_route or included
    return route


def _is_mount(route: object) -> bool:
    return hasattr(route, "routes") and hasattr(route, "path_regex")


def _mount_patterns(router: object, mounted: str, scope: Mapping[str, Any]) -> str:
    """The scope keeps only the text that the mounts matched, so they are looked up again."""
    if not mounted:
        return ""
    for route in _routes_in(router):
        if _is_mount(route) and (match := route.path_regex.match(mounted + "/")):
            return str(route.path) + _mount_patterns(route, f"/{match['path']}"[:-1], scope)
        if hasattr(route, "host_regex") and route.matches(scope)[1]:
            return _mount_patterns(route, mounted, scope)
    return UNKNOWN_PREFIX


def _routes_in(router: object) -> Iterable[Any]:
    with_included = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    return with_included(getattr(router, "routes", ()))
