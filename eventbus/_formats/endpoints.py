"""What a POST to a provider's host is, when no format reads it: free, or a paid call whose usage is unknown."""

import re

# These providers' hosts also serve products that are no models. Only the paths that match, if any, are model APIs.
_SHARED_HOSTS = {
    "aws.bedrock": r"^([\w-]+\.)?bedrock-(agent-)?runtime|bedrock-mantle|/model-(invocation|customization)-jobs?$",
    "azure.ai.inference": r"/(openai|models|anthropic|v1)/",
    "azure.ai.openai": r"/openai/",
    "anthropic": r"^(api\.anthropic|claude\.googleapis)\.com/v1/",
    "gcp.vertex_ai": r"/(publishers|endpoints/openapi|batchPredictionJobs|cachedContents|tuningJobs|interactions)",
    **dict.fromkeys(
        "baseten cloudflare cursor databricks github-copilot huggingface meta modal nebius ollama".split(), "$^"
    ),
}
_FREE = re.compile(
    r"count[_-]?tokens|computeTokens|/input_tokens$|/(de)?tokenize|/estimate-token-count$|/moderations$"
    r"|[/:](cancel|stop|archive|pause|fetchPredictOperation)$|/check-api-key$|/traces/ingest$|/oauth|/token$"
    r"|/(files|uploads?|datasets|vector_stores|fileSearchStores|libraries|assistants|skills|webhooks|keys)\b(?!.*/search$)"
    r"|/organizations?/|/threads(/(?!runs$)[^/]+(/messages(/[^/]+)?)?)?$|/realtime/(client_secrets|(transcription_)?sessions)$"
    r"|/(auth_tokens|agents|environments|evals)$|/chat/completions/[^/]+$|/v1/(traces|metrics|logs)$",
    re.IGNORECASE,
)
# OpenAI's conversations only store items. Mistral's run a model.
_STORING = re.compile(r"/conversations\b")
# A path can hold ids, so an operation's name comes only from here. The first that matches counts.
_OPERATIONS = {
    "batch": r"batch|model-invocation-job|async-invoke",
    "assistant_run": r"/threads/|/agents/|/conversations|/flows/|retrieveAndGenerate",
    "rerank": r"rerank",
    "fine_tuning": r"fine[_-]?tun|tuningJobs|tunedModels$|model-customization",
    "cache": r"cachedContents",
    "embeddings": r"embed",
    "image": r"/images",
    "video": r"/videos",
    "speech": r"speech|/tts",
    "transcription": r"transcri|/translations",
    "ocr": r"/ocr",
}


def paid_operation(provider: str, host: str, path: str) -> str | None:
    """The operation of a POST to a provider, or None if it is known to be free."""
    if not re.search(_SHARED_HOSTS.get(provider, ""), host + path) or _FREE.search(path):
        return None
    if provider != "mistral_ai" and _STORING.search(path):
        return None
    return next((name for name, pattern in _OPERATIONS.items() if re.search(pattern, path)), "other")
