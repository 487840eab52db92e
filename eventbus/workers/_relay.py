"""The listener that stands for a home's blocks in a job."""

import sys

from eventbus import MASKED, ChargeEvent, EndSpanEvent, Event, EventListener, StartSpanEvent, report_dropped
from eventbus._core.event import catalogue_classes
from eventbus._core.waiting import defer
from eventbus.workers import _wire as wire
from eventbus.workers._link import Link
from eventbus.workers._roster import WORKER
from eventbus.workers._wire import Item

# These events do not wait for a batch, so that a worker's death loses no call and no spend.
_URGENT = (StartSpanEvent, EndSpanEvent, ChargeEvent)


class Relay(EventListener):
    def __init__(self, link: Link) -> None:
        self.link = link
        self.event_classes = [catalogue_classes.get(str(base), Event) for base in link.wants.values()]
        # A pushed stop is raised at a start or a chunk, so the relay hears those even if home does not want them.
        self.event_classes += [cls for cls in catalogue_classes.values() if cls._refusable]
        self.refuses_starts = bool(link.asks)
        self.first_chunk_only = link.first_chunk_only
        self._masking = link.transport._masking
        # By class: whether home wants it, and whether it must be asked.
        self._interest: dict[type[Event], tuple[bool, bool]] = {}

    @property
    def tripped(self) -> bool:
        return self.link.stop is not None

    def raise_if_stopped(self) -> None:
        if self.link.asks and (refusal := self.link.ask(Item(wire.CHECK).to_text())):
            raise refusal
        if (stop := self.link.stop) and stop.stops_chunks:
            raise wire.unpack_refusal(stop.refusal)

    def _readmit(self, start: Event) -> None:
        if self._interest_in(type(start))[1]:
            self._ask_about(start, wire.READMIT)

    def _ask_about(self, start: Event, kind: str) -> None:
        """Raise home's refusal of a start: now, or when an async producer awaits it."""
        item, is_event, asyncio = self._item(kind, start), kind == wire.START, sys.modules.get("asyncio")

        async def wait() -> None:
            if refusal := await sys.modules["asyncio"].wrap_future(answer):
                raise refusal

        if self.link.has_pump and asyncio and asyncio._get_running_loop() and defer(self, start, wait):
            answer = self.link.ask_later(item, is_event=is_event)
        elif refusal := self.link.ask(item, is_event=is_event):
            raise refusal

    def __call__(self, event: Event) -> None:
        link = self.link
        is_wanted, is_asked = self._interest.get(type(event)) or self._interest_in(type(event))
        if is_wanted and link.broken:
            link.send("", at_once=True)  # a broken link only counts the event as lost
        elif is_asked and event._refusable:
            self._ask_about(event, wire.START)
        elif is_wanted:
            link.send(self._item(wire.EVENT, event), at_once=isinstance(event, _URGENT))
        if (stop := link.stop) and event._refusable and (stop.stops_chunks or isinstance(event, StartSpanEvent)):
            raise wire.unpack_refusal(stop.refusal)

    def _interest_in(self, event_class: type[Event]) -> tuple[bool, bool]:
        names = {base.__name__ for base in event_class.__mro__}
        is_asked = issubclass(event_class, StartSpanEvent) and not names.isdisjoint(self.link.asks)
        return self._interest.setdefault(event_class, (not names.isdisjoint(self.link.wants), is_asked))

    def _item(self, kind: str, event: Event) -> str:
        item = Item(kind, *wire.pack_event(event, self._masking)).to_text()
        if len(item) <= wire.MAX_EVENT_BYTES:
            return item
        report_dropped(WORKER, 1, f"an event of more than {wire.MAX_EVENT_BYTES >> 20} MiB went without its content")
        hidden = [key for key, rule in self._masking._by_key.items() if rule == "mask"]
        return Item(kind, *wire.pack_event(event, MASKED.derive(hide=hidden, max_text=1 << 20))).to_text()
