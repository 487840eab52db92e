"""Starts to hear this whole process: as the program, or as one of its children."""

import atexit
import os
from collections.abc import Callable

import eventbus
from eventbus import Event, Listener
from eventbus._support.fork import after_fork
from eventbus._support.patches import Patches
from eventbus.cli._launch.environment import TICKET, UNHEARD, follow_subprocesses, take_settings

# The listeners are receivers of this signal, and not a block. So they hear every thread and greenlet, and a ticket
# that the program issues for itself does not bring them a child's events a second time.
_EVERY_EVENT = eventbus.signal_for(Event)


def start() -> None:
    settings, ticket = take_settings(), os.environ.get(TICKET)
    if not (settings or ticket):
        return
    # Exit handlers run last to first. This one must follow that of multiprocessing, which waits for children and is
    # registered by the imports below.
    at_exit: list[Callable[[], None]] = []
    atexit.register(lambda: [action() for action in at_exit])
    from eventbus.cli._launch.reporter import Reporter

    listeners: list[Listener] = [Reporter(ticket)] if ticket else []
    patches = Patches()
    if settings:
        from eventbus.cli._launch.program import Program

        program = Program(settings, listeners)
        listeners, os.environ[TICKET], os.environ[UNHEARD] = program.listeners, program.ticket, program.unheard_path
        at_exit += [patches.undo, program.finish]

        @after_fork
        def become_a_child() -> None:
            if at_exit:
                at_exit.clear()
                for listener in listeners:
                    _EVERY_EVENT.disconnect(listener)
                _EVERY_EVENT.connect(Reporter(program.ticket), weak=False)

    for listener in listeners:
        _EVERY_EVENT.connect(listener, weak=False)
    follow_subprocesses(patches)
    eventbus.instrument(libraries="all")
