"""What a gateway or a framework says of a model and its usage, which is not quite what the provider said."""

import attrs

from eventbus import LlmCompletion, LlmModel, TokenUsage
from eventbus._formats.providers import provider_of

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
# These providers report what they charged, and their list prices are only a guide.
_OWN_FIGURES = ("openrouter", "perplexity")


def prefixed_model(name: str, base_url: object = None, provider: str | None = None) -> LlmModel:
    """The model of a name such as "anthropic/claude-haiku-4-5". A known host overrules the prefix."""
    prefix, _, rest = name.partition("/")
    if rest and provider in (None, prefix):
        provider, name = prefix, rest
    return LlmModel(name, (provider_of(base_url) if base_url else None) or _PROVIDERS.get(provider or "", provider))


def with_cost_in_doubt(reply: LlmCompletion, model: LlmModel) -> LlmCompletion:
    """For a reply whose provider's own figure may have been dropped on the way."""
    usage = unless_zero(reply.token_usage)
    if usage is None or reply.reported_cost is not None or model.provider not in _OWN_FIGURES:
        return reply
    usage += TokenUsage(details={"unreported_charges": 1})  # which has no rate, so totals show the doubt
    return attrs.evolve(reply, token_usage=usage)  # type: ignore[misc]


def unless_zero(usage: TokenUsage | None) -> TokenUsage | None:
    """Libraries fill in zeros where a provider reported no usage, and a paid call never uses nothing."""
    return usage if usage and (usage.input_tokens or usage.output_tokens or usage.details) else None
