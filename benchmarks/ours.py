"""The work that several topics time. Each contender runs its own loop, so that no side pays for an extra call."""

from collections.abc import Sequence

import eventbus
from benchmarks.harness import Contender
from eventbus import ConversationMessageStreamChunkEvent, GenericEventListener, record_event, register_event_listeners


def ignore(event: object) -> None:
    pass


def chunk_listeners(uninterested: int = 0) -> list[eventbus.Listener]:
    others = [GenericEventListener([eventbus.ToolExecutionStartEvent], ignore) for _ in range(uninterested)]
    return [*others, GenericEventListener([ConversationMessageStreamChunkEvent], ignore)]


def build_and_deliver(count: int) -> None:
    for _ in range(count):
        record_event(ConversationMessageStreamChunkEvent(chunk="token"))


def in_block(listeners: Sequence[eventbus.Listener], work: Contender) -> Contender:
    def contender(count: int) -> None:
        with register_event_listeners(listeners):
            work(count)

    return contender
