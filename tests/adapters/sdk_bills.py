"""Sends a reply with given usage through a real SDK, and adds it up."""

from contextlib import contextmanager
from decimal import Decimal

from eventbus.integrations import instrument
from eventbus.listeners import RunStats
from tests.adapters.sdk_samples import CHAT, MESSAGES, RESPONSES, Server, listening

OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com"


def client_of(api, *replies, base_url=None, is_async=False):
    """The URL only names the provider: a mock transport answers."""
    return api.client(Server(*replies), is_async, base_url=base_url or (ANTHROPIC if api is MESSAGES else OPENAI))


@contextmanager
def billing(*others, prices=None):
    """Gives the events heard, with their totals as `stats`."""
    stats = RunStats(prices=prices)
    with instrument(libraries=["openai", "anthropic"]), listening(stats, *others) as heard:
        heard.stats = stats
        yield heard


def bill(api, model, usage, *, base_url=None, prices=None, **fields):
    client = client_of(api, {**api.body(), "model": model, "usage": usage, **fields}, base_url=base_url)
    with billing(prices=prices) as heard:
        api.create(client, model=model)
    return heard


def tokens(api, input, output, **others):
    names = ("prompt_tokens", "completion_tokens") if api is CHAT else ("input_tokens", "output_tokens")
    return {**dict(zip(names, (input, output), strict=True)), **others}


def gaps(stats):
    return stats.calls_missing_usage, stats.calls_missing_price, stats.calls_partly_priced


def exactly(stats, dollars):
    assert (stats.cost, gaps(stats)) == (Decimal(dollars), (0, 0, 0))


def queue(client, **options):
    """`background` is no argument of old releases."""
    return RESPONSES.create(client, extra_body={"background": True}, **options)


def response(**fields):
    return {**RESPONSES.body(), "model": "gpt-5", "usage": tokens(RESPONSES, 1000, 100), **fields}
