"""Tells a model call from other traffic: by its path and the shape of its body, or else by its host."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from eventbus import LlmModel
from eventbus._formats import media
from eventbus._formats.bedrock import ConverseReply, invoked_reply
from eventbus._formats.chat import ChatReply, CompletionsReply, FillInReply
from eventbus._formats.cohere import CohereEmbeddingsReply, CohereReply, CohereTypedEmbeddingsReply
from eventbus._formats.gemini import GeminiEmbeddingsReply, GeminiListReply, GeminiReply, ImagenReply, VeoReply
from eventbus._formats.interactions import InteractionReply
from eventbus._formats.messages import MessagesReply, TextCompletionReply
from eventbus._formats.ollama import OllamaEmbeddingsReply, OllamaReply
from eventbus._formats.providers import (
    ALSO_FOR_MODELS,
    ONLY_FOR_MODELS,
    is_among,
    is_free_by_its_body,
    paid_operation,
    provider_at,
)
from eventbus._formats.reply import Json, Reply
from eventbus._formats.responses import DecisionsReply, ResponsesReply
from eventbus._formats.values import text_or_none


class Route(NamedTuple):
    """A model call, as its request describes it."""

    reply: Reply
    model: LlmModel
    #: The request's body, with `stream` filled in where only the path says so.
    body: Json

    @property
    def is_streamed(self) -> bool:
        return self.body.get("stream") is True


class _Api(NamedTuple):
    #: Matches the end of a path. A group named `model` or `stream` says what other APIs say in the body.
    path: str
    reply: Callable[[], Reply] | None
    #: The body has one of these fields, and also names a model unless the path or `needs_model` says otherwise.
    fields: str
    #: The provider, where the host does not tell.
    provider: str | None = None
    needs_model: bool = True


_AZURE = r"(?:/deployments/(?P<model>[^/]+))?"
_GOOGLE = r"/(?:models|tunedModels|endpoints)/(?P<model>[^/:]+)(?::|%3A)"
_BEDROCK = r"/model/(?P<model>.+)/"
_APIS = (
    _Api(_AZURE + "/(?:chat|agents)/completions", ChatReply, "messages", needs_model=False),
    _Api("/fim/completions", FillInReply, "prompt"),
    _Api(_AZURE + "/completions", CompletionsReply, "prompt"),
    _Api("/responses(?:/compact)?", ResponsesReply, "input prompt previous_response_id conversation"),
    _Api("/decisions", DecisionsReply, "questions"),
    _Api("/api/embed(?:dings)?", OllamaEmbeddingsReply, "input prompt", "ollama"),
    _Api(_AZURE + "/embeddings", media.EmbeddingsReply, "input"),
    _Api(_AZURE + "/images/(?:generations|edits|variations)", media.ImagesReply, "prompt"),
    _Api(_AZURE + "/audio/speech", media.SpeechReply, "input"),
    _Api(_AZURE + "/audio/(?:transcriptions|translations)", media.TranscriptionReply, "file"),
    _Api("/v1/videos(?:/edits|/extensions|/[^/]+/remix)?", media.VideoReply, "prompt"),
    _Api("/v1/messages", MessagesReply, "messages"),
    _Api("/v1/complete", TextCompletionReply, "max_tokens_to_sample"),
    _Api(_GOOGLE + "(?:streamR|r)awPredict", MessagesReply, "anthropic_version", "gcp.vertex_ai"),
    _Api(_GOOGLE + "(?:streamR|r)awPredict", ChatReply, "messages", "gcp.vertex_ai"),
    _Api(_GOOGLE + "(?:(?P<stream>streamG)|g)enerateContent", GeminiReply, "contents", "gcp.gemini"),
    _Api(_GOOGLE + "(?:embedContent|batchEmbedContents)", GeminiEmbeddingsReply, "content requests", "gcp.gemini"),
    _Api(r"/models/(?P<model>[^/:]*embedding[^/:]*):predict", GeminiEmbeddingsReply, "instances", "gcp.vertex_ai"),
    _Api(r"/models/(?P<model>imagen[^/:]*):predict", ImagenReply, "instances", "gcp.gemini"),
    _Api(_GOOGLE + "predictLongRunning", VeoReply, "instances", "gcp.gemini"),
    _Api("/interactions", InteractionReply, "input", "gcp.gemini"),
    _Api(_BEDROCK + "converse(?P<stream>-stream)?", ConverseReply, "messages promptVariables", "aws.bedrock"),
    _Api(
        _BEDROCK + "invoke(?P<stream>-with-response-stream)?",
        None,
        "messages message prompt inputText inputImage texts images taskType text_prompts documents",
        "aws.bedrock",
    ),
    _Api("/serving-endpoints/(?P<model>[^/]+)/invocations", ChatReply, "messages", "databricks"),
    _Api("/v2/chat", CohereReply, "messages", "cohere"),
    _Api("/v2/embed", CohereTypedEmbeddingsReply, "texts inputs images", "cohere"),
    _Api("/v1/embed", CohereEmbeddingsReply, "texts inputs images", "cohere"),
    _Api("/api/chat", OllamaReply, "messages", "ollama"),
    _Api("/api/generate", OllamaReply, "prompt", "ollama"),
)
_PATHS = [(re.compile(f"{api.path}/?$"), api) for api in _APIS]
_LAST_WORDS = tuple(
    "completions responses compact decisions embed embeddings generations edits variations speech transcriptions "
    "translations messages complete redict Running Content Contents interactions converse invoke -stream "
    "chat generate invocations videos extensions remix".split()
)


def may_be_a_call(host: str, path: str) -> bool:
    """Most traffic fails this quick test, and is looked at no further."""
    return path.removesuffix("/").endswith(_LAST_WORDS) or provider_at(host, path) is not None


def route_of(host: str, path: str, read_body: Callable[[], Json | None], query: str | None = None) -> Route | None:
    """The call that a POST makes, if any. `read_body` gives None for a body that is no JSON object or cannot be had."""
    provider = provider_at(host, path)
    operation = provider and paid_operation(provider, host, path)
    found = [(match, api) for pattern, api in _PATHS if (match := pattern.search(path))]
    body = read_body() if found or operation else None
    for match, api in found:
        named = match.groupdict()
        if api.reply is GeminiReply and named["stream"] and query is not None and "alt=sse" not in query:
            api = api._replace(reply=GeminiListReply)
        # On a provider's own host, the path alone tells the format of a body that cannot be read.
        # So it does for InvokeModel, whose counts come in one way for any vendor's body.
        if _has_shape(api, body, named.get("model")) or (operation and (body is None or api.reply is None)):
            is_vertex = api.provider == "gcp.gemini" and "/publishers/" in path
            return _route(api, named, body or {}, provider or ("gcp.vertex_ai" if is_vertex else api.provider))
    if not operation or (body and is_free_by_its_body(path, body)):
        return None
    model = text_or_none((body or {}).get("model")) or "unknown"
    return Route(media.OpaqueReply(operation), LlmModel(model_name(model), provider), {})


def is_only_for_models(path: str) -> bool:
    return is_among(path, ONLY_FOR_MODELS)


def suspected_route(path: str, read_body: Callable[[], Json | None]) -> Route | None:
    """For a request that no format knows. Off a provider's host it is not heard, but no script may let it pass."""
    is_certain = is_only_for_models(path)
    if not (is_certain or is_among(path, ALSO_FOR_MODELS)):
        return None
    body = read_body()
    if not (is_certain or body is None or body.keys() & ("model", "input_file_id", "max_tokens", "input")):
        return None
    return Route(media.OpaqueReply("other"), LlmModel(text_or_none((body or {}).get("model")) or "unknown"), {})


def _has_shape(api: _Api, body: Json | None, model_in_path: str | None) -> bool:
    if body is None or not any(body.get(name) for name in api.fields.split()):
        return False
    if "messages" in api.fields and (messages := body.get("messages")) is not None:
        is_a_chat = isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages)
        if not is_a_chat:
            return False
    is_stored_prompt = api.reply is ResponsesReply and isinstance(prompt := body.get("prompt"), dict) and "id" in prompt
    return bool(not api.needs_model or model_in_path or is_stored_prompt or _model_in(body))


def _model_in(body: Json) -> str | None:
    return text_or_none(body.get("model") or body.get("agent"))


def _route(api: _Api, named: dict[str, Any], body: Json, provider: str | None) -> Route:
    in_path = named.get("model") and unquote(named["model"])
    name = model_name((in_path if api.provider else None) or _model_in(body) or in_path or "unknown")
    if named.get("stream") or (api.reply is OllamaReply and body.get("stream") is None):
        body = body | {"stream": True}
    return Route(api.reply() if api.reply else invoked_reply(name, body), LlmModel(name, provider), body)


def model_name(name: str) -> str:
    """A model's name without an ARN's region and account number. A resource that names no model keeps its kind."""
    if not name.startswith("arn:"):
        return name
    resource = name.split(":", 5)[-1]
    kind, _, rest = resource.partition("/")
    return rest if kind in ("foundation-model", "inference-profile") else resource
