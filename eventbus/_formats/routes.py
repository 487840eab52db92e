"""Tells a model call from other traffic, and which provider answers it: by its host, its path and its body's shape."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from eventbus import LlmModel, TokenUsage
from eventbus._formats import media
from eventbus._formats.bedrock import ConverseReply, invoked_reply
from eventbus._formats.chat import ChatReply, CompletionsReply, FillInReply
from eventbus._formats.cohere import CohereEmbeddingsReply, CohereReply, CohereTypedEmbeddingsReply
from eventbus._formats.gemini import GeminiEmbeddingsReply, GeminiListReply, GeminiReply, ImagenReply, VeoReply
from eventbus._formats.interactions import InteractionReply
from eventbus._formats.messages import MessagesReply, TextCompletionReply
from eventbus._formats.ollama import OllamaEmbeddingsReply, OllamaReply
from eventbus._formats.reply import Json, Reply
from eventbus._formats.responses import DecisionsReply, ResponsesReply
from eventbus._formats.values import text_or_none

# OpenTelemetry's name for the provider where it has one, else genai-prices'. A domain includes its subdomains.
_DOMAINS = {
    "anthropic": "api.anthropic.com claude.googleapis.com",
    "arcee": "arcee.ai",
    "avian": "avian.io",
    "azure.ai.inference": "services.ai.azure.com inference.ai.azure.com models.ai.azure.com",
    "azure.ai.openai": "openai.azure.com cognitiveservices.azure.com",
    "baseten": "baseten.co",
    "cerebras": "cerebras.ai",
    "cloudflare": "api.cloudflare.com",
    "cohere": "cohere.ai cohere.com",
    "crusoe": "crusoecloud.com",
    "cursor": "cursor.com",
    "databricks": "databricks.com azuredatabricks.net",
    "deepinfra": "deepinfra.com",
    "deepseek": "deepseek.com",
    "doubleword": "doubleword.ai",
    "elevenlabs": "elevenlabs.io",
    "fireworks": "fireworks.ai",
    "gcp.gemini": "generativelanguage.googleapis.com",
    "gcp.vertex_ai": "prediction.vertexai.goog",
    "github-copilot": "githubcopilot.com",
    "groq": "groq.com",
    "heroku": "inference.heroku.com",
    "huggingface": "huggingface.co",
    "meta": "meta.ai",
    "minimax": "minimax.io minimax.com minimaxi.com minimaxi.io",
    "mistral_ai": "mistral.ai",
    "modal": "modal.run modal.direct",
    "moonshotai": "moonshot.ai moonshot.cn",
    "nebius": "nebius.ai nebius.com",
    "novita": "novita.ai",
    "nvidia": "api.nvidia.com",
    "ollama": "ollama.com",
    "openai": "api.openai.com",
    "openrouter": "openrouter.ai",
    "ovhcloud": "ai.cloud.ovh.net",
    "perplexity": "perplexity.ai",
    "quicksilverpro": "quicksilverpro.io",
    "sambanova": "sambanova.ai",
    "together": "together.xyz together.ai",
    "typesafe": "typesafe.ai",
    "voyageai": "voyageai.com",
    "x_ai": "x.ai",
    "zai": "z.ai",
    "zhipuai": "bigmodel.cn",
}
_BY_DOMAIN = {domain: name for name, domains in _DOMAINS.items() for domain in domains.split()}
# The service and the region in a host of AWS's.
_AWS = re.compile(
    r"(?:.+\.)?(bedrock[a-z-]*?|sagemaker|aws-external-anthropic)(?:-fips)?\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\."
    r"(?:vpce\.)?(?:amazonaws\.(?:com|com\.cn|eu)|api\.aws|api\.amazonwebservices\.(?:com\.cn|eu))\.?"
)
_AWS_PROVIDERS = {"sagemaker": "aws.sagemaker", "aws-external-anthropic": "anthropic"}
# Where the region or the path matters. These are tried first, on the host and path.
_PATTERNS = {
    r"([\w-]+-)?aiplatform\.([\w.-]+\.)?googleapis\.com/": "gcp.vertex_ai",
    r"[\w.-]+\.services\.ai\.azure\.com/(.*/)?openai/": "azure.ai.openai",
    r"router\.huggingface\.co/(?!v1/)([a-z-]{1,30})/": r"huggingface_\1",
}
# The endpoints that keep a request in one region, and the models that cost more there than at the global one.
_REGIONAL = (
    (re.compile(r"(mtls-)?[a-z]{2}\.api\.openai\.com"), re.compile("")),
    (
        re.compile(r"(?!global-)[\w-]+-aiplatform\.(mtls\.)?googleapis\.com|aiplatform\.\w+\.rep\.googleapis\.com"),
        re.compile(r"gemini-(?![12]\b|embedding)|claude-(?!3|(opus|sonnet)-4(-1)?(@|-2025|$))"),
    ),
)
# Mistral rejects the option. It and Groq send a stream's usage unasked.
_ACCEPT_INCLUDE_USAGE = frozenset(
    "baseten cerebras deepinfra deepseek fireworks gcp.gemini moonshotai nebius nvidia ollama openai openrouter "
    "sambanova together x_ai".split()
)


def accepts_include_usage(host: str, path: str, query: str = "") -> bool:
    """Whether Chat Completions there is known to take `stream_options.include_usage`."""
    if (provider := provider_at(host, path)) == "azure.ai.openai":  # its older versions answer 400
        version = re.search(r"api-version=(\d{4}-\d\d)", query)
        return "/openai/v1/" in path or bool(version and version[1] >= "2024-09")
    return provider in _ACCEPT_INCLUDE_USAGE


def has_regional_premium(host: str, model_id: str) -> bool:
    if "bedrock" in host and (aws := _AWS.fullmatch(host)):
        # The listed prices are those in the United States. Only Anthropic's hold elsewhere, and none in GovCloud.
        return aws[2].startswith("us-gov-") or not (aws[2].startswith("us-") or "anthropic." in model_id)
    return any(hosts.fullmatch(host) and models.search(model_id) for hosts, models in _REGIONAL)


def aws_service(host: str) -> str | None:
    return aws[1] if (aws := _AWS.fullmatch(host)) else None


def provider_of(base_url: object) -> str | None:
    """The provider at a client's base URL, such as "openai" or "groq", or None for a host that is not known."""
    try:
        url = urlsplit(str(base_url))
        return provider_at(url.hostname or "", url.path)
    except ValueError:
        return None


def provider_at(host: str, path: str) -> str | None:
    by_domain, may_depend_on_path = _provider_of_host(host)
    for pattern, name in _PATTERNS.items() if may_depend_on_path else ():
        if match := re.match(pattern, f"{host.rstrip('.')}{path}/"):
            return match.expand(name)
    return by_domain


@functools.lru_cache(maxsize=1024)
def _provider_of_host(host: str) -> tuple[str | None, bool]:
    """Cached by the host alone, since paths hold ids and most traffic goes to no provider."""
    if service := aws_service(host):
        return _AWS_PROVIDERS.get(service, "aws.bedrock"), False
    labels = host.rstrip(".").split(".")
    by_domain = next(filter(None, (_BY_DOMAIN.get(".".join(labels[start:])) for start in range(len(labels)))), None)
    return by_domain, bool(re.search("aiplatform|azure|huggingface", host))


# By our name for a provider, LiteLLM's and pydantic-ai's prefixes that differ from it.
_PREFIXES = {
    "aws.bedrock": "bedrock bedrock_converse",
    "azure.ai.inference": "azure_ai",
    "azure.ai.openai": "azure",
    "cohere": "cohere_chat",
    "fireworks": "fireworks_ai",
    "gcp.gemini": "gemini google google-gla",
    "gcp.vertex_ai": "google-cloud google-vertex vertex_ai vertex_ai_beta",
    "github-copilot": "github_copilot",
    "mistral_ai": "mistral",
    "moonshotai": "moonshot",
    "nvidia": "nvidia_nim",
    "ollama": "ollama_chat",
    "openai": "text-completion-openai",
    "together": "together_ai",
    "voyageai": "voyage",
    "x_ai": "xai",
}
_BY_PREFIX = {prefix: name for name, prefixes in _PREFIXES.items() for prefix in prefixes.split()}


def prefixed_model(name: str, base_url: object = None, provider: str | None = None) -> LlmModel:
    """The model of a name such as "anthropic/claude-haiku-4-5". A known host overrules the prefix."""
    prefix, _, rest = name.partition("/")
    if rest and provider in (None, prefix):
        provider, name = prefix, rest
    return LlmModel(name, (provider_of(base_url) if base_url else None) or _BY_PREFIX.get(provider or "", provider))


def unless_zero(usage: TokenUsage | None) -> TokenUsage | None:
    """Libraries fill in zeros where a provider reported no usage, and a paid call never uses nothing."""
    return usage if usage and (usage.input_tokens or usage.output_tokens or usage.details) else None


# The tables below class the POSTs that no format reads: `FREE`, or the operation of a paid call. The first class with
# a match counts. In a path, `*` is one segment and `**` is any number, so a word inside an id means nothing.
FREE = "free"
#: A shared host's paths that `_MODEL_APIS` classes.
MODEL_API = "model API"

# What comes before the paths in `_MODEL_APIS`, such as /v1, /openai/v1 or /v1/projects/p/locations/l.
_ROOT = re.compile(
    r"(?:/(?:(?:projects|locations|workspaces|publishers|providers|openai/deployments)/[^/]+"
    r"|api|openai|anthropic|claudeOrganization|inference|invoke|paas|telemetry|upload|v\d\w*)(?=/))*"
)
# On a host that serves only models. A path that is not here is paid, as "other".
_MODEL_APIS = {
    "assistant_run": """
        /threads/runs /threads/*/runs /threads/*/runs/*/submit_tool_outputs /dreams /sessions /sessions/*/events
        /agents/sessions /agents/sessions/*/events /agents/automations/*/invocations /agents/automations/*/resume
        /deployments /deployments/*/run /deployments/*/unpause /triggers/*/executions /workflows/**/execute
        /workflows/executions/*/reset /workflows/schedules/*/trigger""",
    "batch": "/batches /batch/jobs /messages/batches /batchPredictionJobs **:batchGenerateContent /evals/*/runs",
    "cache": "/cachedContents",
    "embeddings": "**/embed **/embeddings /embed-jobs **:embedContent **:batchEmbedContents **:asyncBatchEmbedContent",
    "fine_tuning": "/fine_tuning/jobs /fine_tuning/jobs/*/resume /fine-tunes /finetuning/* /tuningJobs /tunedModels",
    "image": "**/images/*",
    "ocr": "**/ocr /parse",
    "realtime": """
        /realtime/calls /realtime/calls/*/accept /live/sessions /live/sessions/*/accept /live/sessions/*/fork
        /audio/sessions""",
    "rerank": "**/rerank",
    "speech": "/audio/speech /text-to-speech/** /tts",
    "transcription": "/audio/transcriptions /audio/translations /speech-to-text",
    "video": "/videos /videos/edits /videos/extensions /videos/generations /videos/*/remix",
    "other": "/agents/completions /vector_stores/*/search /context/search-indexes/*/search /fine_tuning/*/graders/run",
    FREE: """
        **/cancel **:cancel **/stop **/archive **/pause **/hangup **/reject **/refer **/terminate **/close **/deactivate
        /messages/count_tokens **:countTokens **:computeTokens /responses/input_tokens **/tokenize /detokenize
        /tokenizer /tokenizers/* /moderations /chat/moderations **:fetchPredictOperation /traces/** /metrics /logs
        **:validateReinforcementTuningReward /content_provenance_checks /watermarking/detect /observability/**
        /files/** /files:register /uploads/** /datasets/** /vector_stores/** /fileSearchStores/** /libraries/**
        /context/** /memory_stores/** /containers/*/files /prompts/** /skills/** /conversations/** /chat/completions/*
        /agents/** /assistants/** /threads/** /sessions/** /deployments/* /environments/** /evals /evals/*
        /fine_tuning/** /triggers/** /workflows/** /connectors/** /tunnels/** /audio/agents /audio/voice_consents/**
        /oauth/** /token /auth_tokens /interactions/*/auth_tokens /check-api-key /keys/** /api-keys/** /credentials
        /realtime/**/client_secrets /realtime/sessions /realtime/transcription_sessions /chatkit/sessions
        /organization/** /organizations/** /roles/** /groups/** /users/** /user_profiles/** /service-accounts/**
        /compliance/** /vaults/** /webhooks/** /webhook_endpoints/** /client/sessions""",
}
_AZURES_APIS = "/openai/** /models/** /anthropic/** /providers/** /api/projects/*/openai/** /api/projects/*/threads/**"
# By provider or AWS service, the hosts that serve other products too. A path that is not here is free.
_SHARED_HOSTS: dict[str, dict[str, str]] = {
    "azure.ai.inference": {MODEL_API: f"{_AZURES_APIS} /v1/** /v2/**"},
    "azure.ai.openai": {MODEL_API: _AZURES_APIS},
    "baseten": {"other": "**/predict **/async_predict"},
    "bedrock": {
        MODEL_API: "/anthropic/**",
        "batch": "/model-invocation-job /evaluation-jobs /advanced-prompt-optimization-jobs",
        "fine_tuning": "/model-customization-jobs",
        "other": "/provisioned-model-throughput /automated-reasoning-policies/**/test-workflows",
    },
    "bedrock-agent-runtime": {
        "assistant_run": """
            /agents/* /agents/*/agentAliases/*/sessions/*/text /flows/*/aliases/* /flows/*/aliases/*/executions
            /retrieveAndGenerate /retrieveAndGenerateStream /agenticRetrieveStream""",
        "rerank": "/rerank",
        "other": "/generateQuery /optimize-prompt /knowledgebases/*/retrieve",
    },
    "bedrock-agentcore": {
        "assistant_run": "/runtimes/**/invocations /runtimes/**/ws /harnesses/invoke",
        "batch": "/evaluations/batch-evaluate /datasets/*/generations /memories/*/extractionJobs/start",
        "other": "**/invoke /runtimes/**/commands /evaluations/evaluate/* /recommendations /memories/*/retrieve",
    },
    "bedrock-data-automation": {"other": "/invokeBlueprintOptimizationAsync"},
    "bedrock-data-automation-runtime": {"ocr": "/"},
    "bedrock-mantle": {MODEL_API: "/**"},
    "bedrock-runtime": {
        FREE: "/model/**/count-tokens",
        "batch": "/async-invoke",
        "realtime": "/model/**/invoke-with-bidirectional-stream",
        MODEL_API: "/**",
    },
    "cloudflare": {"other": "/client/v4/accounts/*/ai/run/** /client/v4/accounts/*/ai/v1/**"},
    "databricks": {"other": "/serving-endpoints/** /ai-gateway/**"},
    "gcp.vertex_ai": {
        MODEL_API: """
            **/publishers/** **/endpoints/openapi/** **/batchPredictionJobs **/cachedContents **/tuningJobs
            **/interactions/** /ws/**""",
        "assistant_run": "**/reasoningEngines/*:query **/reasoningEngines/*:streamQuery",
        "other": """
            **:predict **:rawPredict **:streamRawPredict **:directPredict **:directRawPredict **:serverStreamingPredict
            **:predictLongRunning **:generateContent **:streamGenerateContent **:explain **:evaluateInstances""",
    },
    # OpenAI's conversations only store items. Mistral's run a model.
    "mistral_ai": {"assistant_run": "/v1/conversations/**", MODEL_API: "/**"},
    "sagemaker": {
        "fine_tuning": "**/training-sessions/*/operations",
        "other": """
            **/invocations **/async-invocations **/invocations-response-stream
            **/sample **/sample-with-response-stream **/sampling-operations""",
    },
    **{name: {} for name in "cursor github-copilot huggingface meta modal nebius ollama".split()},
}
# The events that end a session's work, which a limit must never hold back.
_INTERRUPTS = ("user.interrupt", "agent.session.input.cancel", "agent.session.input.clear_outcome")
# No API but a model's has these paths, whatever the host and the body.
ONLY_FOR_MODELS = """
    **/chat/completions **/audio/speech **/audio/transcriptions **/audio/translations **/images/generations
    **/images/edits **/images/variations **/v1/embeddings **/v1/messages/batches **/v1/fine_tuning/jobs
    **:generateContent **:streamGenerateContent **:batchGenerateContent **/model/**/converse **/model/**/converse-stream
    **/model/**/invoke-with-response-stream"""
# Other products have these paths too.
ALSO_FOR_MODELS = "**/api/generate **/api/embed " + " ".join(
    f"**/v{n}/{name}" for n in (1, 2) for name in "messages responses completions embed rerank batches videos".split()
)
_SOCKETS = "**/v1/responses **/v1/realtime/** **/openai/realtime **/v1/live/** **/ws/*BidiGenerate**"


def is_among(path: str, paths: str) -> bool:
    return bool(_pattern(paths).fullmatch(path.replace("%3A", ":").rstrip("/") or "/"))


@functools.cache
def _pattern(paths: str) -> re.Pattern[str]:
    wildcards = {"/**": "(?:/.*)?", "**": ".*", "*": "[^/]+"}
    return re.compile(re.sub(r"/\*\*|\*\*?", lambda found: wildcards[found[0]], "|".join(paths.split())))


def _class_in(table: dict[str, str], path: str, default: str) -> str:
    return next((name for name, paths in table.items() if is_among(path, paths)), default)


def paid_operation(provider: str, host: str, path: str) -> str | None:
    """The operation of a POST to a provider, or None if it is free."""
    service = aws_service(host) if provider.startswith("aws.") else None
    shared = _SHARED_HOSTS.get(service, {}) if service else _SHARED_HOSTS.get(provider)
    found = MODEL_API if shared is None else _class_in(shared, path, FREE)
    if found == MODEL_API:
        found = _class_in(_MODEL_APIS, _ROOT.sub("", path, count=1), "other")
    return None if found == FREE else found


def is_model_socket(host: str, path: str) -> bool:
    """Whether a WebSocket there leads to a model, as those of Responses, Realtime and Live do."""
    provider = provider_at(host, path)
    return is_among(path, _SOCKETS) or bool(provider and paid_operation(provider, host, path))


def is_free_by_its_body(path: str, body: Mapping[str, Any]) -> bool:
    """For the paths that take paid requests and free ones."""
    if path == "/":  # as every request of Bedrock's Data Automation has
        return "invocationArn" in body or "resourceARN" in body
    events = body.get("events") if path.endswith("/events") else None
    return isinstance(events, list) and all(isinstance(e, dict) and e.get("type") in _INTERRUPTS for e in events)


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
_VENDORS_INPUTS = "messages message prompt inputText inputImage texts images taskType text_prompts documents"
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
    _Api(_BEDROCK + "invoke(?P<stream>-with-response-stream)?", None, _VENDORS_INPUTS, "aws.bedrock"),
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


@functools.lru_cache(maxsize=256)
def _known_at(host: str, path: str) -> tuple[str | None, str | None, list[tuple[re.Match[str], _Api]]]:
    """The provider, the operation if that is paid, and the formats that the path may have."""
    found = [(match, api) for pattern, api in _PATHS if (match := pattern.search(path))]
    return (provider := provider_at(host, path)), provider and paid_operation(provider, host, path), found


def route_of(host: str, path: str, read_body: Callable[[], Json | None], query: str | None = None) -> Route | None:
    """The call that a POST makes, if any. `read_body` gives None for a body that is no JSON object or cannot be had."""
    provider, operation, found = _known_at(host, path)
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


def suspected_route(path: str, read_body: Callable[[], Json | None]) -> Route | None:
    """For a request that no format knows. Off a provider's host it is not heard, but no script may let it pass."""
    is_certain = is_among(path, ONLY_FOR_MODELS)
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
