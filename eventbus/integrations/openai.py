"""Records the calls of the `openai` SDK, and gives the reference agent a model that uses it."""

from eventbus import Undo
from eventbus._support.optional import require
from eventbus.integrations._sdk.adapter import OPENAI
from eventbus.integrations._sdk.openai_model import OpenAIModel

__all__ = ["OpenAIModel", "instrument", "uninstrument"]

require("openai", "openai", __name__)


def instrument(client: object = None) -> Undo:
    """Observe this client and the copies made of it from now on, or else every `openai` client."""
    return OPENAI.instrument(client)


def uninstrument(client: object = None) -> None:
    """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
    OPENAI.uninstrument(client)
