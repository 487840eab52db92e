"""Records the calls of the `openai` SDK, and gives the reference agent a model that uses it."""

from eventbus import Undo
from eventbus._support.optional import require
from eventbus.integrations._sdk import media
from eventbus.integrations._sdk.adapter import Adapter
from eventbus.integrations._sdk.chat import ChatReply, CompletionsReply
from eventbus.integrations._sdk.openai_model import OpenAIModel
from eventbus.integrations._sdk.responses import DecisionsReply, ResponsesReply

__all__ = ["OpenAIModel", "instrument", "uninstrument"]

_adapter = Adapter(
    require("openai", "openai", "eventbus.integrations.openai"),
    replies={
        "/chat/completions": ChatReply,
        "/completions": CompletionsReply,
        "/responses": ResponsesReply,
        "/responses/compact": ResponsesReply,
        "/decisions": DecisionsReply,
        "/embeddings": media.EmbeddingsReply,
        "/images/generations": media.ImagesReply,
        "/images/edits": media.ImagesReply,
        "/images/variations": media.ImagesReply,
        "/audio/speech": media.SpeechReply,
        "/audio/transcriptions": media.TranscriptionReply,
        "/audio/translations": media.TranscriptionReply,
        "/videos": media.VideoReply,
        "/videos/edits": media.VideoReply,
        "/videos/extensions": media.VideoReply,
        "/videos/*/remix": media.VideoReply,
    },
    providers={"Azure": "azure.ai.openai", "Bedrock": "aws.bedrock"},
    floor="1.76",
)


def instrument(client: object = None) -> Undo:
    """Observe this client and the copies made of it from now on, or else every `openai` client."""
    return _adapter.instrument(client)


def uninstrument(client: object = None) -> None:
    """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
    _adapter.uninstrument(client)
