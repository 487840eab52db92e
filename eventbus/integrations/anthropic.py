"""Records the calls of the `anthropic` SDK."""

from eventbus import Undo
from eventbus._support.optional import require
from eventbus.integrations._sdk.adapter import Adapter
from eventbus.integrations._sdk.messages import MessagesReply, TextCompletionReply

__all__ = ["instrument", "uninstrument"]

_adapter = Adapter(
    require("anthropic", "anthropic", "eventbus.integrations.anthropic"),
    replies={"/v1/messages": MessagesReply, "/v1/complete": TextCompletionReply},
    providers={"Bedrock": "aws.bedrock", "Vertex": "gcp.vertex_ai"},
    floor="0.50",
)


def instrument(client: object = None) -> Undo:
    """Observe this client and the copies made of it from now on, or else every `anthropic` client."""
    return _adapter.instrument(client)


def uninstrument(client: object = None) -> None:
    """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
    _adapter.uninstrument(client)
