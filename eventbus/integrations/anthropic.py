"""Records the calls of the `anthropic` SDK."""

from eventbus import Undo
from eventbus._support.optional import require
from eventbus.integrations._sdk import ANTHROPIC

__all__ = ["instrument", "uninstrument"]

require("anthropic", "anthropic", __name__)


def instrument(client: object = None) -> Undo:
    """Observe this client and the copies made of it from now on, or else every `anthropic` client."""
    return ANTHROPIC.instrument(client)


def uninstrument(client: object = None) -> None:
    """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
    ANTHROPIC.uninstrument(client)
