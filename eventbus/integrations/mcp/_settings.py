"""What `instrument` was told, and the keys that a client and its server share in `_meta`."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from eventbus.workers import RedisTransport

LOCAL_TICKET, REDIS_TICKET = "eventbus/local-ticket", "eventbus/redis-ticket"
#: In a result: the server had a ticket, and could not report with it.
UNHEARD = "eventbus/unheard"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class _Place(NamedTuple):
    origin: tuple[str, str, int]
    segments: list[str]


class Settings:
    def __init__(self, transport: RedisTransport | None, trusted: Iterable[str]) -> None:
        if not isinstance(transport, RedisTransport | None):
            raise TypeError(f"transport is None or RedisTransport(client), not {type(transport).__name__}")
        if isinstance(trusted, str | bytes) or not isinstance(trusted, Iterable):
            raise TypeError(f"trusted is a list of URLs, not {type(trusted).__name__}")
        self.transport = transport
        self._trusted: list[_Place] = []
        for number, url in enumerate(trusted):
            if (place := _place_of(str(url))) is None:
                raise ValueError(f'trusted[{number}] is not a plain URL, such as "https://tools.example.com/mcp"')
            self._trusted.append(place)

    def trusts(self, url: str) -> bool:
        """Whether the URL has a trusted one's scheme, host and port, and its path or one below that."""
        place = _place_of(url)
        return place is not None and any(
            each.origin == place.origin and each.segments == place.segments[: len(each.segments)]
            for each in self._trusted
        )


def _place_of(url: str) -> _Place | None:
    """None for what is no HTTP URL, or one that a client and a server might read differently."""
    try:
        parts = urlsplit(url)
        origin = parts.scheme, parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme]
    except (ValueError, KeyError):
        return None
    segments = [each for each in unquote(parts.path).split("/") if each]
    is_plain = parts.scheme in _DEFAULT_PORTS and parts.hostname and "*" not in parts.hostname and "\\" not in url
    return _Place(origin, segments) if is_plain and ".." not in segments else None


#: One for each `instrument` call that has not been undone. The last applies, and with none every wrapper lies idle.
in_force: list[Settings] = []


def current_settings() -> Settings | None:
    return next(iter(in_force[-1:]), None)
