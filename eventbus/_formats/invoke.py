"""Bedrock's InvokeModel. The bodies are each vendor's own, and Bedrock adds counts in one way for all of them."""

import re
from collections.abc import Mapping
from typing import Any

from eventbus import LlmCompletion, Message, Prompt, TokenUsage
from eventbus._formats.chat import ChatReply
from eventbus._formats.converse import ConverseReply, bedrock_usage
from eventbus._formats.framing import DONE, AwsEventStream, Framing
from eventbus._formats.media import EmbeddingsReply, OpaqueReply
from eventbus._formats.messages import MessagesReply
from eventbus._formats.reply import Json, Reply
from eventbus._formats.usage import field_at
from eventbus._formats.values import settings_of, text_or_none
from eventbus._formats.writing import known, pieces_of, uncached_tokens

_METRICS = "amazon-bedrock-invocationMetrics"
# Each count's name in a stream's last chunk, and in a whole reply's headers.
_COUNTS = {
    "inputTokenCount": "x-amzn-bedrock-input-token-count",
    "outputTokenCount": "x-amzn-bedrock-output-token-count",
    "cacheReadInputTokenCount": "x-amzn-bedrock-cache-read-input-token-count",
    "cacheWriteInputTokenCount": "x-amzn-bedrock-cache-write-input-token-count",
}
_OUTPUT_CAPS = ("maxTokens", "maxTokenCount", "max_gen_len", "max_tokens_to_sample")
_NO_TEXT = {"rerank": "rerank", r"image|canvas|stability": "image", r"reel|luma": "video"}


class _Invoked(Reply):
    """Comes before a vendor's format among a class's bases, and adds what Bedrock says."""

    framing: type[Framing] = AwsEventStream
    _billed: TokenUsage | None = None
    _tier: str | None = None

    def read_headers(self, headers: Mapping[str, str]) -> None:
        self._read_counts({name: int(headers[header]) for name, header in _COUNTS.items() if header in headers})
        is_fast = headers.get("x-amzn-bedrock-performanceconfig-latency") == "optimized"
        self._tier = "latency_optimized" if is_fast else headers.get("x-amzn-bedrock-service-tier")

    def _read_counts(self, counts: Mapping[str, Any]) -> None:
        if counts:
            none_out = {"outputTokenCount": 0} if self.operation == "embeddings" else {}
            self._billed = bedrock_usage(*map((none_out | dict(counts)).get, _COUNTS))

    def read_event(self, event: Json) -> str | None:
        if "error" in event and self.failure:  # an exception is a stream's last frame
            self.is_over = True
            return None
        text = super().read_event(event)  # type: ignore[safe-super]
        if _METRICS in event:
            self._read_counts(event[_METRICS])
            self.is_over = True
        return text

    def is_complete(self) -> bool:
        """The headers give the bill even of a body that is never read."""
        return self._billed is not None or super().is_complete()

    def completion(self) -> LlmCompletion:
        """The model's name in a vendor's body lacks the prefix that sets its price, so it is left out."""
        reply = super().completion()  # type: ignore[safe-super]
        own, billed = reply.token_usage, self._billed
        usage = own if billed is None or (own and own.total_tokens == billed.total_tokens) else billed
        return reply._with(token_usage=usage, model_id=None, service_tier=self._tier or reply.service_tier)

    def write_headers(self, reply: LlmCompletion) -> dict[str, str]:
        return {_COUNTS[name]: str(count) for name, count in _written_counts(reply).items()}

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        *events, last = (event for event in super().write_events(request, reply) if event is not DONE)
        return [{"chunk": event} for event in (*events, last | {_METRICS: _written_counts(reply)})]


def _written_counts(reply: LlmCompletion) -> Json:
    if (usage := reply.token_usage) is None:
        return {}
    counts = uncached_tokens(usage), usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens
    return known(**dict(zip(_COUNTS, counts, strict=True)))


class _PlainTextReply(Reply):
    """The older vendors' bodies: one prompt and one text, each under a name of the vendor's own."""

    _LISTS = ("results", "outputs", "generations", "completions", "choices")
    _TEXTS = ("outputText", "generation", "completion", "text")
    _REASONS = ("completionReason", "stop_reason", "finish_reason")

    def read_prompt(self, request: Json) -> Prompt:
        settings = request | (request.get("textGenerationConfig") or {})
        caps = known(max_tokens=next(filter(None, map(settings.get, _OUTPUT_CAPS)), None))
        text = request.get("prompt") or request.get("inputText") or request.get("message") or ""
        return Prompt([Message(text)], generation_config=settings_of(settings | caps), is_chat=False)

    def read_body(self, body: Json) -> None:
        self.read_event(body)

    def read_event(self, event: Json) -> str | None:
        first = next((event[name][0] for name in self._LISTS if event.get(name)), event)
        reason = next(filter(text_or_none, map(first.get, self._REASONS)), None)
        self.draft.finish_reason = reason or self.draft.finish_reason
        return self._add_text(next(filter(text_or_none, map((first.get("data") or first).get, self._TEXTS)), None))

    def completion(self) -> LlmCompletion:
        return self._drafted(None)

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        return self._written(str(reply), reply.finish_reason)

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        return [
            *(self._written(piece, None) for piece in pieces_of(str(reply))),
            self._written("", reply.finish_reason),
        ]

    def _written(self, text: str, reason: str | None) -> Json:
        """Under every vendor's names at once, as each client reads only its own."""
        one: Json = dict.fromkeys(self._TEXTS, text) | dict.fromkeys(self._REASONS, reason)
        return one | {name: [one | {"data": one}] for name in self._LISTS}


class _VendorEmbeddingsReply(EmbeddingsReply):
    """Titan's, Nova's and Cohere's."""

    def read_input(self, request: Json) -> object:
        return (
            request.get("inputText")
            or request.get("texts")
            or field_at(request, "singleEmbeddingParams", "text", "value")
        )

    def read_body(self, body: Json) -> None:
        vectors = body.get("embeddings") or [body.get("embedding")]
        vectors = next(iter(vectors.values())) if isinstance(vectors, dict) else vectors
        self._take_vectors([each["embedding"] if isinstance(each, dict) else each for each in vectors])

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        vectors = self._vectors_for(request, request.get("output_dimension"))
        if "singleEmbeddingParams" in request:
            return {"embeddings": [{"embeddingType": "TEXT", "embedding": vectors[0]}]}
        if "texts" in request:
            return {"embeddings": {"float": vectors} if request.get("embedding_types") else vectors}
        return {"embedding": vectors[0], "inputTextTokenCount": field_at(reply.token_usage, "input_tokens") or 0}


class _InvokedMessages(_Invoked, MessagesReply): ...


class _InvokedNova(_Invoked, ConverseReply): ...


class _InvokedChat(_Invoked, ChatReply):
    has_done_marker = False


class _InvokedText(_Invoked, _PlainTextReply): ...


class _InvokedEmbeddings(_Invoked, _VendorEmbeddingsReply): ...


def invoked_reply(model_id: str, body: Json) -> Reply:
    """The format of one request. The body tells it where the model's name, such as a profile's, does not."""
    if "embed" in model_id or body.keys() & {"texts", "dimensions", "singleEmbeddingParams"}:
        return _InvokedEmbeddings()
    if operation := next((name for pattern, name in _NO_TEXT.items() if re.search(pattern, model_id)), None):
        return OpaqueReply(operation)
    if "messages" not in body:
        return _InvokedText()
    if "anthropic_version" in body:
        return _InvokedMessages()
    is_nova = "nova" in model_id or body.keys() & {"inferenceConfig", "schemaVersion", "toolConfig"}
    return _InvokedNova() if is_nova else _InvokedChat()
