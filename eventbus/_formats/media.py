"""OpenAI's APIs that generate no text: embeddings, images, speech, transcription and video."""

from typing import Any

from eventbus import LlmCompletion, LlmModel, ModelSpanBlock, TokenUsage, model_span
from eventbus._formats.reply import Json, Reply, Share
from eventbus._formats.values import field_at, openai_usage, reported_cost, text_or_none
from eventbus._formats.writing import known, vectors_as, vectors_for

# Speech models that are billed by the token. Others are billed by the character.
_BY_TOKEN = ("gpt-", "gemini")
# What gpt-image-1 bills for its largest image, at high quality.
_IMAGE_TOKENS = 6240


class MediaReply(Reply):
    """The reply to a paid call that generates no text. Only the size of its output is kept."""

    #: The request's field that is the call's input.
    input_field = "input"
    _output: object = None
    _reported: object = None

    def open_block(self, model: LlmModel, request: Json) -> ModelSpanBlock:
        return model_span(self.operation, model, self.read_input(request))

    def read_input(self, request: Json) -> object:
        return request.get(self.input_field)

    def read_body(self, body: Json) -> None:
        self.model_id, self._reported = body.get("model"), body.get("usage")
        self._usage = openai_usage(self._reported)

    def read_event(self, event: Json) -> str | None:
        if str(event.get("type")).endswith((".done", ".completed")):
            self.read_body(event)
            self.draft.finish_reason = "completed"
        return None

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
        self._take_vectors([field_at(each, "embedding") for each in body.get("data") or ()])

    def _take_vectors(self, vectors: list[Any]) -> None:
        if vectors and (vector := vectors[0]):
            # Base64 has 6 bits to a character, and a float has 32.
            dimensions = len(vector.rstrip("=")) * 6 // 32 if isinstance(vector, str) else len(vector)
            self._output = {"vectors": len(vectors), "dimensions": dimensions}

    def _take_tokens(self, tokens: int | None) -> None:
        self._usage = None if tokens is None else TokenUsage(tokens, 0)

    def _vectors_for(self, request: Json, dimensions: int | None = None) -> list[list[float]]:
        return vectors_for(self.read_input(request), dimensions or request.get("dimensions"))

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        vectors = self._vectors_for(request, request.get("output_dimension"))
        vectors = vectors_as(str(request.get("encoding_format")), vectors)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        tokens = field_at(reply.token_usage, "input_tokens")
        usage = known(usage=known(prompt_tokens=tokens, total_tokens=tokens))
        return {"id": reply.response_id, "object": "list", "model": reply.model_id, "data": data, **usage}


class ImagesReply(MediaReply):
    operation = "image"
    input_field = "prompt"
    _images = 0
    _shares: tuple[Share, ...] = ()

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
        self._shares += tuple(svg_shares(body))

    def shares(self) -> list[Share]:
        return list(self._shares)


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


class OpaqueReply(MediaReply):
    """The reply to a paid request that no format understands. Nothing of it is kept, so it leaves a gap."""

    is_opaque = True

    def __init__(self, operation: str) -> None:
        super().__init__()
        self.operation = operation

    def read_input(self, request: Json) -> object:
        return None

    def read_event(self, event: Json) -> None:
        self.draft.finish_reason = "completed"  # no end is known, so no end is missed


class VideoReply(MediaReply):
    """The provider reports no usage for a video."""

    operation = "video"
    input_field = "prompt"


def image_usage(reported: object) -> TokenUsage | None:
    """An image model's output is image tokens, unless it says how they divide."""
    usage = openai_usage(reported)
    if usage and usage.output_tokens and field_at(reported, "output_tokens_details") is None:
        return usage + TokenUsage(details={"output_image_tokens": usage.output_tokens})
    return usage


def svg_shares(image: object) -> list[Share]:
    """A text model writes an SVG image."""
    usage = field_at(image, "svg_usage")
    return [Share("svg", field_at(usage, "model"), openai_usage(usage))] if usage else []
