"""The blocks that a ticket reaches."""

import secrets
from collections.abc import Callable, Iterable
from typing import Any

from eventbus import ConversationMessageStreamChunkEvent, Event, MaskingPolicy, RunStopped, StartSpanEvent
from eventbus._core.event import catalogue_classes
from eventbus._core.flat import is_catalogued
from eventbus._core.listener import Subscription, declared, wanting_later_chunks
from eventbus._core.scope import Block, Scope
from eventbus.workers import _wire as wire
from eventbus.workers._unfinished import starts_needed_for
from eventbus.workers._wire import News, Stop


class Invitation(Scope):
    """An invitation lapses once all its blocks have ended. It is a scope because a closing block tells its scopes."""

    __slots__ = (
        "_is_awaiting_end",
        "_on_end",
        "has_had_a_job",
        "has_lapsed",
        "is_announced",
        "masking",
        "on_retired",
        "path",
        "secret",
        "sessions",
    )

    def __init__(
        self, blocks: tuple[Block, ...], masking: MaskingPolicy, on_end: Callable[[Any], None], outer_path: str = ""
    ) -> None:
        """`on_end` is called at the lapse. With an `outer_path`, it is also called when the innermost block ends."""
        self.secret = secrets.token_hex(16)
        #: What a ticket holds: this secret, then those of the outer blocks, which may last much longer.
        self.path = f"{self.secret}.{outer_path}" if outer_path else self.secret
        self._is_awaiting_end = bool(outer_path)
        self.masking = masking
        self.has_lapsed = self.has_had_a_job = self.is_announced = False
        #: How many jobs are reporting to this invitation.
        self.sessions = 0
        #: For a pool's job: closes its leased blocks, once no job is reporting.
        self.on_retired: Callable[[], None] | None = None
        self._on_end = on_end
        super().__init__(blocks)
        self.forget_routes()  # a block may have closed before it knew of this scope

    def forget_routes(self) -> None:
        super().forget_routes()
        if not self.has_lapsed and not any(block.is_open for block in self.live_blocks()):
            self.has_lapsed, self._is_awaiting_end = True, False
            self._on_end(self)
        elif self._is_awaiting_end and not ((innermost := self.blocks[-1].current()) and innermost.is_open):
            self._is_awaiting_end = False
            self._on_end(self)

    def welcome(self) -> News:
        """What a job must know before it begins."""
        wanted = {cls for each in self.subscribers() for cls in each.classes}
        wanted |= {start for cls in wanted for start in starts_needed_for(cls)}
        asked = {cls for each in self.subscribers() if _refuses_starts(each) for cls in each.classes}
        first_only = not wanting_later_chunks(self.subscribers(ConversationMessageStreamChunkEvent))
        return News(wants=_class_names(wanted), asks=_class_names(asked), first_chunk_only=first_only) | self.stop()

    @property
    def has_guards_to_ask(self) -> bool:
        return any(map(_refuses_starts, self.subscribers()))

    def stop(self) -> News:
        """The refusal of a guard that has tripped, unless jobs learn of it by asking."""
        # A budget lets the calls in flight finish, so its refusal stops no chunk and comes last.
        for each in sorted(self.subscribers(), key=_refuses_starts):
            is_asked = _refuses_starts(each)
            if getattr(each.listener, "tripped", False) is True and (self.has_lapsed or not is_asked):
                return News(stop=Stop(wire.pack_refusal(_refusal_of(each.listener), self.masking), not is_asked))
        return {}


def _refuses_starts(subscription: Subscription) -> bool:
    return any(declared(each, "refuses_starts") is True for each in (subscription.listener, subscription.call))


def _class_names(classes: Iterable[type[Event]]) -> dict[str, str]:
    """Map each wanted class's name to that of its nearest bundled base, since a job may lack a user's own class."""
    return {
        cls.__name__: next(
            (base.__name__ for base in cls.__mro__ if is_catalogued(base) and base.__name__ in catalogue_classes),
            "Event",
        )
        for cls in classes
    }


def _refusal_of(guard: Any) -> RunStopped:
    try:
        getattr(guard, "raise_if_stopped", tuple)()
        guard(StartSpanEvent(name="a worker's job", span=None))  # a tripped guard refuses every start
    except RunStopped as stop:
        return stop
    except Exception:  # a tripped guard that fails still stops the run
        pass
    return RunStopped("a guard has stopped the run")
