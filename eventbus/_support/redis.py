"""Our own connections to the server of a user's Redis client, so that our timeouts hold whatever theirs are."""

import copy
import functools
import inspect
import sys
import threading
from typing import Any

from eventbus._support.fork import identity_of
from eventbus._support.patches import require

# Beside these, every option that begins with "ssl" may say who connects.
_LOGIN_OPTIONS = ("username", "password", "credential_provider", "redis_connect_func")
# A pool adds these options for its own connections, or they need a protocol that ours do not speak.
_POOL_OPTIONS = ("maint", "orig_", "cache", "connection_pool", "lib_", "driver_info")


def check_client(client: object, argument: str) -> None:
    modules = {cls.__module__ for cls in type(client).__mro__}
    if "redis.client" not in modules or not hasattr(client, "connection_pool"):
        given = f"{type(client).__module__}.{type(client).__name__}"
        raise TypeError(f"{argument}: expected a synchronous redis.Redis client, not {given}")


def address_of(client: Any) -> str:
    """What tells one database from another. It holds no credentials."""
    pool = client.connection_pool
    server = _server_of(client)
    if sentinels := _sentinels_of(client):
        role = "" if pool.is_master else "a replica of "
        server = f"{role}{pool.service_name}@{','.join(sorted(map(_server_of, sentinels)))}"
    return f"Redis at {server}/{pool.connection_kwargs.get('db') or 0}"


def login_of(client: Any) -> object:
    """A key that is equal only for clients which log in alike. It keeps their credentials, so never show it."""
    pool = client.connection_pool
    options = {
        name: _as_key(value)
        for name, value in pool.connection_kwargs.items()
        if value is not None and (name in _LOGIN_OPTIONS or name.startswith("ssl"))
    }
    return pool.connection_class, frozenset(options.items()), frozenset(map(login_of, _sentinels_of(client)))


def impatient_twin(client: Any, timeout: float) -> Any:
    """A client that answers in bytes, gives up after `timeout`, and never repeats a command by itself."""
    redis = require("redis", "redis", "A Redis store or transport")
    pool = client.connection_pool
    options = {name: value for name, value in pool.connection_kwargs.items() if not name.startswith(_POOL_OPTIONS)}
    options.update(
        socket_timeout=timeout, decode_responses=False, retry=None, retry_on_error=[], retry_on_timeout=False
    )
    if "path" not in options:
        options["socket_connect_timeout"] = timeout
    # Each greeting costs a round trip, and on a slow network a few of them would use up the caller's deadline.
    options.update(protocol=2, client_name=None, health_check_interval=0)
    has_driver_info = "driver_info" in inspect.signature(redis.connection.AbstractConnection).parameters
    options.update({"driver_info": None} if has_driver_info else {"lib_name": None, "lib_version": None})
    # A large command goes in one write too, and not in one for each long argument.
    options["command_packer"] = redis.connection.PythonRespSerializer(sys.maxsize, client.get_encoder().encode)
    new_pool = redis.ConnectionPool
    if sentinels := _sentinels_of(client):
        # A hung sentinel gets only half of the time, so that the next can still answer.
        finder = copy.copy(pool.sentinel_manager)
        finder.sentinels = [impatient_twin(sentinel, timeout / 2) for sentinel in sentinels]
        new_pool = functools.partial(redis.SentinelConnectionPool, pool.service_name, finder, is_master=pool.is_master)

    @functools.lru_cache(maxsize=16)
    def pool_of(thread: int) -> Any:
        return new_pool(connection_class=_careful(pool.connection_class), max_connections=2**16, **options)

    def pool_here(twin: object) -> Any:
        # One of gevent's sockets works only in the thread that opened it.
        return pool_of(threading.get_native_id() if "gevent.monkey" in sys.modules else 0)

    members = {"connection_pool": property(pool_here, lambda twin, pool: None)}
    return type("Redis", (redis.Redis,), members)(connection_pool=pool_here(None))


@functools.cache
def _careful(base: Any) -> type:
    class Connection(base):  # type: ignore[misc]
        """Lets go of a socket that the program has closed, as daemons do. Its number may by now be another file's."""

        def connect(self) -> None:  # the pool calls this before each command
            if self._sock and identity_of(self._sock.fileno()) != self._inode:
                self.disconnect()
            super().connect()

        def _connect(self) -> object:
            self._inode = identity_of((sock := super()._connect()).fileno())
            return sock

        def disconnect(self, *args: object, **kwargs: object) -> None:
            if self._sock and identity_of(self._sock.fileno()) != self._inode:
                self._sock.detach()
            super().disconnect(*args, **kwargs)

    return Connection


def _server_of(client: Any) -> str:
    options = client.connection_pool.connection_kwargs
    return options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"


def _sentinels_of(client: Any) -> list[Any]:
    manager = getattr(client.connection_pool, "sentinel_manager", None)
    return list(manager.sentinels) if manager else []


def _as_key(value: Any) -> object:
    if type(value).__name__ == "UsernamePasswordCredentialProvider":
        return value.username, value.password
    # The twin that is kept under this key keeps the object alive, so no other can take its id.
    return value if isinstance(value, str | bytes | int) else id(value)
