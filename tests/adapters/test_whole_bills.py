"""What a framework drops from a provider's bill is counted all the same, with only its own adapter on."""

import asyncio
import functools
from decimal import Decimal

import pytest

import eventbus as bus
from eventbus.listeners import RunStats
from tests.adapters.driver import API_KEY
from tests.adapters.drivers import pydantic_ai as pydantic_driver
from tests.adapters.drivers import smolagents as smolagents_driver
from tests.adapters.drivers.litellm import CLAUDE, GPT, ask, route
from tests.adapters.drivers.openai import client
from tests.adapters.test_litellm import WITH_USAGE, finish
from tests.ledger_formats import FORMATS

pytestmark = [
    pytest.mark.timeout(300),
    pytest.mark.filterwarnings("ignore::UserWarning:pydantic"),
    pytest.mark.usefixtures("nothing_logged"),
    pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"]),
]
LITELLM_STYLES = ["completion", "acompletion", "responses", "aresponses"]


@pytest.fixture
def add_to_usage(monkeypatch):
    def extended(plain, fields, request, reply):
        whole, events = plain(request, reply)
        for body in (whole, *events):
            if isinstance(body, dict) and body.get("usage"):
                body["usage"].update(fields)
        return whole, events

    def add(**fields):
        for api in ("chat", "responses", "messages"):
            monkeypatch.setitem(FORMATS, api, functools.partial(extended, FORMATS[api], fields))

    return add


def by_litellm(style, url, stream, model=GPT):
    import litellm

    request = {"input": "hi", "stream": stream}
    if "completion" in style:
        request = {"messages": ask("hi"), **(WITH_USAGE if stream else {})}
    finish(getattr(litellm, style)(**request, **route(url, model)))


def by_pydantic_ai(kind, url, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai

    provider = pydantic_driver.openai_model(url).provider
    agent = Agent(getattr(openai, kind)("gpt-4o", provider=provider))

    async def streamed():
        async with agent.run_stream("hi") as result:
            await result.get_output()

    asyncio.run(streamed() if stream else agent.run("hi"))


def by_agents(kind, url, stream):
    import agents

    model = getattr(agents, kind)("gpt-4o", client(url, "AsyncOpenAI"))
    agent = agents.Agent("planner", model=model, model_settings=agents.ModelSettings(include_usage=True))

    async def streamed():
        async for _ in agents.Runner.run_streamed(agent, "hi").stream_events():
            pass

    asyncio.run(streamed() if stream else agents.Runner.run(agent, "hi"))


def by_smolagents(model, url, stream):
    import smolagents

    if model == "openai":
        made = smolagents_driver.openai_model(url)
    else:
        made = smolagents.LiteLLMModel(model, f"{url}/v1", API_KEY)
    list(made.generate_stream(ask("hi"))) if stream else made.generate(ask("hi"))


def by_langchain(method, url, stream):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", api_key=API_KEY, use_responses_api=True, streaming=stream)
    finish(getattr(model, method)("hi"))


CALLS = [
    *(("litellm", "litellm", by_litellm, style) for style in LITELLM_STYLES),
    *(("pydantic-ai", "pydantic_ai", by_pydantic_ai, f"OpenAI{api}Model") for api in ("Chat", "Responses")),
    *(("openai-agents", "agents", by_agents, f"OpenAI{api}Model") for api in ("ChatCompletions", "Responses")),
    ("smolagents", "smolagents", by_smolagents, "openai"),
    *(("langchain", "langchain_openai", by_langchain, method) for method in ("invoke", "ainvoke")),
]


def totals(libraries, module, call, *args):
    pytest.importorskip(module)
    with bus.instrument(libraries=libraries), bus.register_event_listeners([stats := RunStats()]):
        call(*args)
    assert (stats.llm_calls.total, stats.calls_missing_usage) == (1, 0)
    return stats


@pytest.mark.parametrize(("library", "module", "call", "how"), CALLS)
def test_the_providers_cost_and_total_are_kept(ledger, add_to_usage, library, module, call, how, stream):
    add_to_usage(cost=0.0123, total_tokens=150)
    stats = totals([library], module, call, how, ledger.url, stream)
    assert (stats.cost, stats.calls_partly_priced, stats.usage.output_tokens) == (Decimal("0.0123"), 0, 140)


@pytest.mark.parametrize("style", LITELLM_STYLES)
@pytest.mark.parametrize("fields", [{}, {"cost": 0.0123}], ids=["no-figure", "figure"])
def test_litellms_estimate_is_not_taken_for_openrouters_figure(ledger, add_to_usage, style, fields, stream):
    add_to_usage(**fields)
    stats = totals(["litellm"], "litellm", by_litellm, style, ledger.url, stream, "openrouter/openai/gpt-4o")
    assert (stats.cost, stats.calls_partly_priced) == ((Decimal("0.0123"), 0) if fields else (Decimal("0.001025"), 0))


def test_a_figure_that_two_frameworks_drop_is_kept(ledger, add_to_usage, stream):
    pytest.importorskip("litellm")
    add_to_usage(cost=0.0123)
    stats = totals(["smolagents"], "smolagents", by_smolagents, "openrouter/openai/gpt-4o", ledger.url, stream)
    assert (stats.cost, stats.calls_partly_priced) == (Decimal("0.0123"), 0)


@pytest.mark.parametrize("style", LITELLM_STYLES)
def test_an_advisor_under_litellm_is_priced_as_its_own_model(ledger, add_to_usage, style, stream):
    advice = {"type": "advisor_message", "model": "claude-opus-4-6", "input_tokens": 50_000, "output_tokens": 2000}
    add_to_usage(iterations=[{"type": "message", "input_tokens": 10, "output_tokens": 100}, advice])
    stats = totals(["litellm"], "litellm", by_litellm, style, ledger.url, stream, CLAUDE)
    assert (stats.cost, stats.calls_partly_priced, len(stats.by_model)) == (Decimal("0.30051"), 0, 2)


@pytest.mark.parametrize("style", LITELLM_STYLES)
@pytest.mark.parametrize(("region", "gaps"), [("us", 1), ("global", 0)])
def test_a_region_under_litellm_shows_as_a_gap(ledger, add_to_usage, style, region, gaps, stream):
    add_to_usage(inference_geo=region)
    stats = totals(["litellm"], "litellm", by_litellm, style, ledger.url, stream, CLAUDE)
    assert (stats.cost, stats.calls_partly_priced) == (Decimal("0.00051"), gaps)
