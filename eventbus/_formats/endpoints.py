"""Which POSTs to a provider are free and which are paid, for those that no format reads.

Each table gives paths by class: `FREE`, or the operation of a paid call. The first class with a match counts.
In a path, `*` is one segment and `**` is any number, so a word inside an id means nothing.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from eventbus._formats.providers import aws_service, provider_at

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
_AZURE = "/openai/** /models/** /anthropic/** /providers/** /api/projects/*/openai/** /api/projects/*/threads/**"
# By provider or AWS service, the hosts that serve other products too. A path that is not here is free.
_SHARED_HOSTS: dict[str, dict[str, str]] = {
    "azure.ai.inference": {MODEL_API: f"{_AZURE} /v1/** /v2/**"},
    "azure.ai.openai": {MODEL_API: _AZURE},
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
