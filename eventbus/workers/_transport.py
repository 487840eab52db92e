"""What a transport provides."""

from abc import ABC, abstractmethod
from typing import Protocol

from eventbus import MaskingPolicy
from eventbus._core.scope import Block
from eventbus.workers._home import Home
from eventbus.workers._ticket import Destination
from eventbus.workers._wire import News


class Line(Protocol):
    """A job's connection to its home. Its methods raise `OSError` if home cannot be reached."""

    #: How often an idle job looks for news from home.
    poll_seconds: float

    def greeting(self) -> News | None:
        """The news that the ticket has lapsed, if the transport knows that without asking home."""

    def exchange(self, outgoing: list[bytes], wait_seconds: float) -> list[bytes]:
        """Send the batches, and return home's messages, waiting about `wait_seconds` for the first."""

    def close(self) -> None: ...


class Transport(ABC):
    _kind: str

    def __init__(self, masking: MaskingPolicy) -> None:
        self._masking = masking
        # A ticket must fit in a header.
        self._ticket_masking = masking.derive(max_text=4096, max_values=200)

    @abstractmethod
    def _home(self) -> Home:
        """This process's home on this transport."""

    @abstractmethod
    def _own_blocks(self, destination: Destination) -> tuple[Block, ...]:
        """The blocks behind a destination, if they are this process's."""

    @abstractmethod
    def _connect(self, destination: Destination, job: str) -> Line: ...

    @abstractmethod
    def _route(self) -> object:
        """A value that is equal for transports that reach the same homes."""
