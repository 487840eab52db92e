"""Which provider answers, by a URL or by a gateway's name for a model, and what that means for the bill."""

import functools
import re
from urllib.parse import urlsplit

from eventbus import LlmModel, TokenUsage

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


# LiteLLM's and pydantic-ai's prefixes, where our name for the provider differs.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "bedrock_converse": "aws.bedrock",
    "cohere_chat": "cohere",
    "fireworks_ai": "fireworks",
    "gemini": "gcp.gemini",
    "github_copilot": "github-copilot",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "google-gla": "gcp.gemini",
    "google-vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "moonshot": "moonshotai",
    "nvidia_nim": "nvidia",
    "ollama_chat": "ollama",
    "text-completion-openai": "openai",
    "together_ai": "together",
    "vertex_ai": "gcp.vertex_ai",
    "vertex_ai_beta": "gcp.vertex_ai",
    "voyage": "voyageai",
    "xai": "x_ai",
}


def prefixed_model(name: str, base_url: object = None, provider: str | None = None) -> LlmModel:
    """The model of a name such as "anthropic/claude-haiku-4-5". A known host overrules the prefix."""
    prefix, _, rest = name.partition("/")
    if rest and provider in (None, prefix):
        provider, name = prefix, rest
    return LlmModel(name, (provider_of(base_url) if base_url else None) or _PROVIDERS.get(provider or "", provider))


def unless_zero(usage: TokenUsage | None) -> TokenUsage | None:
    """Libraries fill in zeros where a provider reported no usage, and a paid call never uses nothing."""
    return usage if usage and (usage.input_tokens or usage.output_tokens or usage.details) else None
