"""The exceptions that mean "stop" and "wait" rather than "failed"."""

from abc import ABCMeta


class RunStopped(Exception):  # noqa: N818
    """Raised by a guard to stop a run. It always reaches the producer, and spans end as cancelled."""


class RunCancelled(RunStopped):
    """Raised by a cancelled `CancellationToken`."""


class RunInterrupted(Exception, metaclass=ABCMeta):  # noqa: N818
    """A pause for human input: spans that it crosses end as interrupted.

    `RunInterrupted.register(TheirException)` gives a framework's own exception the same meaning.
    """
