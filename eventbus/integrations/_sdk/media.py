"""OpenAI's APIs that generate no text: embeddings, images, speech, transcription and video."""

from typing import Any

from eventbus import LlmCompletion, LlmModel, ModelSpanBlock, TokenUsage, model_span
from eventbus._reading.usage import field_at
from eventbus._reading.values import text_or_none
from eventbus.adapters import openai_usage, reported_cost
from eventbus.integrations._sdk.reply import Json, Reply, Share
from eventbus.integrations._sdk.responses import image_usage, svg_shares

# Speech models that are billed by the token. Others are billed by the character.
_BY_TOKEN = ("gpt-", "gemini")
# What gpt-image-1 bills for its largest image, at high quality.
_IMAGE_TOKENS = 6240


class MediaReply(Reply):
    """It becomes a model call, with the size of its output."""

    operation: str
    #: The request's field that is the call's input.
    input_field = "input"

    def __init__(self) -> None:
        super().__init__()
        self._output: object = None
        self._usage: TokenUsage | None = None
        self._reported: object = None

    def open_block(self, model: LlmModel, request: Json) -> ModelSpanBlock:
        return model_span(self.operation, model, request.get(self.input_field))

    def read_body(self, body: Json) -> None:
        self.model_id, self._reported = body.get("model"), body.get("usage")
        self._usage = openai_usage(self._reported)

    def read_event(self, event: Json) -> None:
        if str(event.get("type")).endswith((".done", ".completed")):
            self.read_body(event)
            self.draft.finish_reason = "completed"

    def completion(self) -> LlmCompletion:
        return self._drafted(self._usage, reported_cost=reported_cost(self._reported))

    def report(self, block: Any, completion: LlmCompletion) -> None:
        usage, cost = completion.token_usage, completion.reported_cost
        block.set_result(self._output, token_usage=usage, model_id=completion.model_id, reported_cost=cost)


class EmbeddingsReply(MediaReply):
    operation = "embeddings"

    def read_body(self, body: Json) -> None:
        super().read_body(body)
        usage = body.get("usage")
        tokens = field_at(usage, "prompt_tokens")
        counted = openai_usage({"prompt_tokens": field_at(usage, "total_tokens") if tokens is None else tokens})
        self._usage = counted and (self._usage or counted) + TokenUsage(output_tokens=0)
        vectors = body.get("data") or [None]
        if vector := field_at(vectors[0], "embedding"):
            # Base64 has 6 bits to a character, and a float has 32.
            dimensions = len(vector.rstrip("=")) * 6 // 32 if isinstance(vector, str) else len(vector)
            self._output = {"vectors": len(vectors), "dimensions": dimensions}


class ImagesReply(MediaReply):
    operation = "image"
    input_field = "prompt"

    def __init__(self) -> None:
        super().__init__()
        self._images = 0
        self._shares: list[Share] = []

    def open_block(self, model: LlmModel, request: Json) -> ModelSpanBlock:
        most = _IMAGE_TOKENS * int(request.get("n") or 1)
        return model_span(self.operation, model, request.get(self.input_field), max_output_tokens=most)

    def read_body(self, body: Json) -> None:
        """A stream comes here once for each image."""
        earlier, is_first = self._usage, not self._images
        super().read_body(body)
        usage = image_usage(self._reported)
        self._usage = usage if is_first else earlier and usage and earlier + usage
        self._images += len(body["data"] or ()) if "data" in body else 1
        self._output = {"images": self._images}
        self._shares += svg_shares(body)

    def shares(self) -> list[Share]:
        return self._shares


class SpeechReply(MediaReply):
    operation = "speech"
    is_opaque = True
    _characters: int | None = None

    def open_block(self, model: LlmModel, request: Json) -> ModelSpanBlock:
        text = text_or_none(request.get("input"))
        if text and not any(word in model.model_id for word in _BY_TOKEN):
            self._characters = len(text)
        return super().open_block(model, request)

    def read_size(self, size: int) -> None:
        self._output = f"[{size} bytes]"
        if self._characters:
            self._usage = TokenUsage(0, 0, details={"input_characters": self._characters})


class TranscriptionReply(MediaReply):
    operation = "transcription"
    input_field = "file"

    def read_body(self, body: Json) -> None:
        super().read_body(body)
        self._output = body.get("text")
        if self._reported is None:
            self._usage = openai_usage({"seconds": body.get("duration")})

    def read_plain(self, content: bytes) -> bool:
        self._output = content.decode(errors="replace")
        return True


class VideoReply(MediaReply):
    """It reports no usage."""

    operation = "video"
    input_field = "prompt"
