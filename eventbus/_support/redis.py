"""Our own connections to the server of a user's Redis client, so that our timeouts hold whatever theirs are."""

import functools
import sys
import threading
from typing import Any

from eventbus._support.optional import require


def check_client(client: object, argument: str) -> None:
    modules = {cls.__module__ for cls in type(client).__mro__}
    if "redis.client" not in modules or not hasattr(client, "connection_pool"):
        given = f"{type(client).__module__}.{type(client).__name__}"
        raise TypeError(f"{argument}: expected a synchronous redis.Redis client, not {given}")


def address_of(client: Any) -> str:
    """What tells one database from another. It holds no credentials."""
    pool = client.connection_pool
    options = pool.connection_kwargs
    server = (
        options.get("path") or getattr(pool, "service_name", None) or f"{options.get('host')}:{options.get('port')}"
    )
    return f"Redis at {server}/{options.get('db') or 0}"


def login_of(client: Any) -> int:
    """Differs for clients whose user or password does."""
    return hash(tuple(map(client.connection_pool.connection_kwargs.get, ("username", "password"))))


def impatient_twin(client: Any, timeout: float) -> Any:
    """A client that answers in bytes, gives up after `timeout`, and never repeats a command by itself."""
    redis = require("redis", "redis", "A Redis store or transport")
    pool = client.connection_pool
    # The pool adds these, for connections of its own.
    options = {name: value for name, value in pool.connection_kwargs.items() if not name.startswith(("maint", "orig_"))}
    options.update(
        socket_timeout=timeout, decode_responses=False, retry=None, retry_on_error=[], retry_on_timeout=False
    )
    if "path" not in options:
        options["socket_connect_timeout"] = timeout

    @functools.lru_cache(maxsize=16)
    def pool_of(thread: int) -> Any:
        return redis.ConnectionPool(connection_class=pool.connection_class, max_connections=2**16, **options)

    def pool_here(twin: object) -> Any:
        # One of gevent's sockets works only in the thread that opened it.
        return pool_of(threading.get_native_id() if "gevent.monkey" in sys.modules else 0)

    members = {"connection_pool": property(pool_here, lambda twin, pool: None)}
    return type("Redis", (redis.Redis,), members)(connection_pool=pool_here(None))
