"""Which provider answers at a URL."""

import functools
import re
from urllib.parse import urlsplit

# OpenTelemetry's name for the provider where it has one, else genai-prices'. A domain includes its subdomains.
_DOMAINS = {
    "anthropic": "anthropic.com claude.googleapis.com",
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
# Where the region or the path matters. These are tried first, on the host and path.
_PATTERNS = {
    r"([\w.-]+\.)?bedrock-[\w.-]+\.(amazonaws\.com|api\.aws)/": "aws.bedrock",
    r"([\w-]+-)?aiplatform\.([\w.-]+\.)?googleapis\.com/": "gcp.vertex_ai",
    r"[\w.-]+\.services\.ai\.azure\.com/(.*/)?openai/": "azure.ai.openai",
    r"router\.huggingface\.co/(?!v1/)([a-z-]{1,30})/": r"huggingface_\1",
}


def provider_of(base_url: object) -> str | None:
    """The provider at a client's base URL, such as "openai" or "groq", or None for a host that is not known."""
    try:
        url = urlsplit(str(base_url))
        return _provider_at((url.hostname or "").rstrip("."), url.path)
    except ValueError:
        return None


@functools.lru_cache(maxsize=256)
def _provider_at(host: str, path: str) -> str | None:
    for pattern, name in _PATTERNS.items():
        if match := re.match(pattern, f"{host}{path}/"):
            return match.expand(name)
    labels = host.split(".")
    return next(filter(None, (_BY_DOMAIN.get(".".join(labels[start:])) for start in range(len(labels)))), None)
