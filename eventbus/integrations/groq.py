"""Records the calls of the `groq` SDK, which is built as OpenAI's is."""

from eventbus import Undo
from eventbus._support.optional import require
from eventbus.integrations._sdk import GROQ

__all__ = ["instrument", "uninstrument"]

require("groq", "groq", __name__)


def instrument() -> Undo:
    """Observe every `groq` client, with one span over a call's retries."""
    return GROQ.instrument(None)


def uninstrument() -> None:
    """Undo every `instrument()` call."""
    GROQ.uninstrument(None)
