"""List the model libraries that are installed, and whether each can be observed; uses no network."""

import argparse
import contextlib
import datetime
import importlib
import importlib.metadata
import io
import logging
import os
import platform
import sys
from collections.abc import Iterator
from typing import Any

from eventbus._support.patches import observe, version_of
from eventbus._text import counted, escape
from eventbus.integrations import _all_entries

# By adapter: its library's distribution, where that has another name.
_DISTRIBUTIONS = {"langchain": "langchain-core", "pydantic-ai": "pydantic-ai-slim", "wayflow": "wayflowcore"}
_WITHOUT_ADAPTERS = (
    "crewai strands-agents llama-index-core google-adk autogen-agentchat ag2 agent-framework-core semantic-kernel "
    "haystack-ai agno instructor"
).split()
_OVER_HTTP = "boto3 aiobotocore mistralai cohere ollama httpx httpx2 requests aiohttp websockets".split()
_GRPC = "its calls go over gRPC by default"
_UNHEARD = {
    "google-generativeai": f"{_GRPC}; use google-genai",
    "google-cloud-aiplatform": f"{_GRPC}; use google-genai",
    "xai-sdk": "its calls go over gRPC; use openai with xAI's base URL",
    "grpcio": "calls over gRPC",
}
# By extra: the distribution that it brings, and what that is for.
_EXTRAS = {
    "otel": ("opentelemetry-sdk", "OpenTelemetry and Prometheus"),
    "agui": ("ag-ui-protocol", "streaming to a browser"),
    "redis": ("redis", "quotas and workers on several machines"),
}
_NETWORK_EVENTS = frozenset({"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Some libraries download as they are imported, as LiteLLM does its prices."""
    is_offline = True

    def refuse(event: str, arguments: object) -> None:
        if is_offline and event in _NETWORK_EVENTS:
            raise OSError("eventbus doctor uses no network")

    sys.addaudithook(refuse)
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    try:
        yield
    finally:
        is_offline = False


@_offline()
def run(args: argparse.Namespace) -> int:
    print(f"eventbus {version_of('scoped-eventbus') or '(not installed)'} on Python {platform.python_version()}")
    print(f"{escape(sys.executable)}\n\nLibraries")
    name = None
    for name, version, verdict in _libraries():
        print(escape(f"  {name:<24} {version:<10} {verdict}"), flush=True)
    if name is None:
        print("  No model library is installed. Is this the Python that runs your program?")
    print("\nMissing extras")
    missing = {extra: needs for extra, needs in _EXTRAS.items() if not version_of(needs[0])}
    for extra, (distribution, purpose) in missing.items():
        print(f"  {extra:<7} for {purpose}: pip install {distribution}")
    if not missing:
        print("  None.")
    print(f"\nPrices\n  {_prices()}")
    return 0


def _libraries() -> Iterator[tuple[str, str, str]]:
    for entry in _all_entries().values():
        name, is_bundled = _DISTRIBUTIONS.get(entry.name, entry.name), entry.module.startswith("eventbus.")
        version = version_of(name) or ("?" if not is_bundled and entry.is_installed else None)
        if version and entry.library != "eventbus":  # "http" and "threads" are no distribution's
            yield name, version, _try_observing(entry.name, entry.library) or "observed"
    for name in _OVER_HTTP:
        if version := version_of(name):
            yield name, version, _try_observing("http") or 'observed at the wire, as the library "http"'
    for name in _WITHOUT_ADAPTERS:
        if version := version_of(name):
            yield name, version, "no adapter: its calls and tools are heard at the wire; see docs/other-frameworks.md"
    for name, reason in _UNHEARD.items():
        if version := version_of(name):
            yield name, version, f"not observed: {reason}"


def _try_observing(library: str, module: str | None = None) -> str | None:
    """Really turn the adapter on, and return why that fails."""
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if module:  # an adapter that has to wait for its library only logs a failure
                importlib.import_module(module)
            observe(libraries=[library]).undo()
    except Exception as error:
        is_ours = isinstance(error, RuntimeError | ImportError)
        return f"not observed: {error if is_ours else f'importing it raised {type(error).__name__}'}"
    finally:
        logging.disable(logging.NOTSET)
    return None


def _prices() -> str:
    version = version_of("genai-prices")
    data: Any = importlib.import_module("genai_prices.data")
    today = datetime.date.today()
    # The package has no date of its own, so its age is known only to lie between these two.
    installed = datetime.date.fromtimestamp(os.path.getmtime(data.__file__))
    histories = [model.prices for each in data.providers for model in each.models if isinstance(model.prices, list)]
    starts = [getattr(price.constraint, "start_date", None) for history in histories for price in history]
    newest = max((start for start in starts if start and start <= installed), default=None)
    age = f"; its newest dated price is from {newest}, {counted((today - newest).days, 'day')} ago" if newest else ""
    return (
        f"genai-prices {version}, installed {counted((today - installed).days, 'day')} ago{age}.\n"
        "  To refresh them: pip install --upgrade genai-prices"
    )
