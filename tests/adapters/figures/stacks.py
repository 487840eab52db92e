"""One model call through each library, by the format that it sends. All credentials are made up."""

import asyncio
from decimal import Decimal

import pytest

from tests.adapters.driver import API_KEY
from tests.adapters.drivers.litellm import ask

OPENAI = "https://api.openai.com/v1"
# The first test of a heavy library pays for its import.
MARKS = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore::UserWarning:pydantic")]


def stack(*needs):
    def mark(call):
        call.needs = needs
        return call

    return mark


def through(*stacks):
    return pytest.mark.parametrize("call", stacks, ids=lambda call: call.__name__)


def figure(stats):
    """The cost, and whether the totals admit that they lack something."""
    return stats.cost, bool(stats.calls_missing_usage or stats.calls_missing_price or stats.calls_partly_priced)


def exactly(dollars):
    return Decimal(dollars), False


def at_least(dollars):
    return Decimal(dollars), True


def run_pydantic_ai(model, stream=False, **options):
    from pydantic_ai import Agent

    async def streamed():
        async with Agent(model, **options).run_stream("hi") as result:
            await result.get_output()

    asyncio.run(streamed() if stream else Agent(model, **options).run("hi"))


def run_litellm(model, stream=False, **options):
    import litellm

    reply = litellm.completion(model, ask("hi"), api_key=API_KEY, stream=stream, **options)
    return list(reply) if stream else reply


def openai_client(url, kind="OpenAI"):
    import openai

    return getattr(openai, kind)(base_url=url, api_key=API_KEY)


@stack("openai")
def openai_chat(model, url=OPENAI):
    openai_client(url).chat.completions.create(model=model, messages=ask("hi"))


@stack("litellm")
def litellm_chat(model, url=OPENAI, **options):
    run_litellm(f"openai/{model}", api_base=url, **options)


@stack("pydantic_ai", "openai")
def pydantic_ai_chat(model, url=OPENAI, **options):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    run_pydantic_ai(OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key=API_KEY)), **options)


@stack("agents")
def agents_chat(model, url=OPENAI, **options):
    import agents

    made = agents.OpenAIChatCompletionsModel(model, openai_client(url, "AsyncOpenAI"))
    asyncio.run(agents.Runner.run(agents.Agent("planner", model=made, **options), "hi"))


@stack("smolagents", "openai")
def smolagents_chat(model, url=OPENAI, **options):
    import smolagents

    smolagents.OpenAIModel(model, url, API_KEY).generate(ask("hi"), **options)


@stack("langchain_openai")
def langchain_chat(model, url=OPENAI, **options):
    from langchain_openai import ChatOpenAI

    ChatOpenAI(model=model, base_url=url, api_key=API_KEY).invoke("hi", **options)


@stack("wayflowcore")
def wayflow_chat(model, url=OPENAI, **options):
    from wayflowcore import Message
    from wayflowcore.models import OpenAICompatibleModel, Prompt
    from wayflowcore.retrypolicy import RetryPolicy

    policy = RetryPolicy(initial_retry_delay=0.001)
    llm = OpenAICompatibleModel(model_id=model, base_url=url, api_key=API_KEY, retry_policy=policy)
    llm.generate(Prompt([Message("hi")], **options))


CHAT = openai_chat, litellm_chat, pydantic_ai_chat, agents_chat, smolagents_chat, langchain_chat, wayflow_chat


@stack("openai")
def openai_responses(model, tool):
    openai_client(OPENAI).responses.create(model=model, input="hi", tools=[{"type": tool}])


@stack("litellm")
def litellm_responses(model, tool):
    import litellm

    litellm.responses("hi", f"openai/{model}", tools=[{"type": tool}], api_key=API_KEY)


@stack("langchain_openai")
def langchain_responses(model, tool):
    from langchain_openai import ChatOpenAI

    ChatOpenAI(model=model, api_key=API_KEY, use_responses_api=True).invoke("hi", tools=[{"type": tool}])


RESPONSES = openai_responses, litellm_responses, langchain_responses


def claude_client(place, kind=""):
    """`place` is None for Anthropic's own API, "bedrock", or a region of Vertex."""
    import anthropic

    if place == "bedrock":
        keys = {"aws_access_key": "none", "aws_secret_key": "none", "aws_region": "us-east-1"}
        return getattr(anthropic, f"{kind}AnthropicBedrock")(**keys)
    if place:
        return getattr(anthropic, f"{kind}AnthropicVertex")(region=place, project_id="none", access_token="none")
    return getattr(anthropic, f"{kind}Anthropic")(api_key=API_KEY)


@stack("anthropic", "botocore")
def anthropic_messages(model, place=None, stream=False):
    reply = claude_client(place).messages.create(model=model, messages=ask("hi"), max_tokens=50, stream=stream)
    return list(reply) if stream else reply


def pydantic_ai_claude(model, place=None):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    provider = AnthropicProvider(anthropic_client=claude_client(place, "Async"))
    return AnthropicModel(model, provider=provider, settings={"max_tokens": 50})


@stack("pydantic_ai", "anthropic", "botocore")
def pydantic_ai_messages(model, place=None, stream=False):
    run_pydantic_ai(pydantic_ai_claude(model, place), stream)


@stack("langchain_anthropic", "botocore")
def langchain_messages(model, place=None, stream=False):
    from langchain_anthropic import ChatAnthropic

    chat = ChatAnthropic(model=model, max_tokens=50, api_key=API_KEY)
    vars(chat)["_client"] = claude_client(place)
    return list(chat.stream("hi")) if stream else chat.invoke("hi")


@stack("litellm")
def litellm_messages(model, stream=False):
    run_litellm(f"anthropic/{model}", stream)


CLOUD_MESSAGES = anthropic_messages, pydantic_ai_messages, langchain_messages


def gemini_client(region=None):
    """With a region, a client of Vertex."""
    import httpx
    from google import genai
    from google.oauth2.credentials import Credentials

    retries = {"attempts": 2, "initial_delay": 0.001, "jitter": 0.001}
    options = {"httpx_async_client": httpx.AsyncClient(), "retry_options": retries}
    if region is None:
        return genai.Client(vertexai=False, api_key=API_KEY, http_options=options)
    place = {"project": "none", "location": region, "credentials": Credentials("none")}
    return genai.Client(vertexai=True, http_options=options, **place)


@stack("google.genai")
def genai_gemini(model, region=None, stream=False):
    with gemini_client(region) as client:
        if stream:
            return list(client.models.generate_content_stream(model=model, contents="hi"))
        return client.models.generate_content(model=model, contents="hi")


@stack("pydantic_ai", "google.genai")
def pydantic_ai_gemini(model, region=None, stream=False):
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    run_pydantic_ai(GoogleModel(model, provider=GoogleProvider(client=gemini_client(region))), stream)


@stack("litellm")
def litellm_gemini(model, stream=False):
    run_litellm(f"gemini/{model}", stream)


VERTEX = genai_gemini, pydantic_ai_gemini
GEMINI = (*VERTEX, litellm_gemini)


@stack("google.genai")
def genai_embedding(model):
    with gemini_client() as client:
        client.models.embed_content(model=model, contents="hi")


@stack("litellm")
def litellm_embedding(model):
    import litellm

    litellm.embedding(f"gemini/{model}", ["hi"], api_key=API_KEY)


@stack("pydantic_ai", "google.genai")
def pydantic_ai_embedding(model):
    from pydantic_ai import Embedder
    from pydantic_ai.embeddings.google import GoogleEmbeddingModel
    from pydantic_ai.providers.google import GoogleProvider

    made = GoogleEmbeddingModel(model, provider=GoogleProvider(client=gemini_client()))
    asyncio.run(Embedder(made).embed_query("hi"))


GEMINI_EMBEDDINGS = genai_embedding, litellm_embedding, pydantic_ai_embedding
