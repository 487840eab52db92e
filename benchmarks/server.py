"""The scripted model server, in another process so that its CPU time is not counted as the client's."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from tests.ledger import Ledger


def _serve(reply: Callable[..., object], pipe: Connection) -> None:
    with Ledger(reply) as ledger:
        pipe.send(ledger.url)
        pipe.recv()


@contextlib.contextmanager
def server_for(reply: Callable[..., object]) -> Iterator[str]:
    """Give the server's URL. `reply` answers each request, and must be picklable."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(reply, theirs), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send("stop")
        process.join()
