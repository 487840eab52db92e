"""A block hears work in another process as it hears a thread: `invite` gives a ticket, and `join` reports to it."""

from eventbus.workers._redis import RedisTransport
from eventbus.workers._seam import invite, join, settle

__all__ = ["RedisTransport", "invite", "join", "settle"]
