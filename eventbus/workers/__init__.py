"""A block hears work in another process as it hears a thread: `invite` gives a ticket, and `join` reports to it."""

from eventbus.workers._jobs import Handover, invite, join, settle
from eventbus.workers._local import LOCAL
from eventbus.workers._redis import RedisTransport

__all__ = ["RedisTransport", "invite", "join", "settle"]

# For the "threads" library and for `eventbus run`.
_Handover, _LOCAL = Handover, LOCAL
del Handover, LOCAL
