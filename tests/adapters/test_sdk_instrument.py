"""Turning the adapters on and off."""

import asyncio
import gc
import subprocess
import sys
import tomllib
from pathlib import Path

import openai
import pytest

from eventbus import LlmGenerationResponseEvent, detach, llm_span
from eventbus.integrations import anthropic as anthropic_adapter
from eventbus.integrations import instrument, uninstrument
from tests.adapters.sdk_samples import CHAT, MESSAGES, USAGE, Server, listening, result

each_sdk = pytest.mark.parametrize("api", [CHAT, MESSAGES], ids=["openai", "anthropic"])


@pytest.fixture(autouse=True)
def all_off():
    yield
    uninstrument()


def reports(api, client):
    with listening() as heard:
        api.create(client)
    return len(heard.of(LlmGenerationResponseEvent))


@each_sdk
def test_one_client_and_its_copies_are_observed_and_no_other(api):
    client = api.client(Server(api.body()))
    earlier_copy = client.copy()
    with instrument(client):
        copy = client.with_options(timeout=3).copy()
        assert [reports(api, each) for each in (client, copy, earlier_copy)] == [1, 1, 0]
        uninstrument(copy)
        assert [reports(api, each) for each in (client, copy)] == [1, 0]
        copy = client.copy()
    assert [reports(api, each) for each in (client, copy)] == [0, 0]


@each_sdk
def test_repeated_calls_report_once_and_last_until_each_is_undone(api):
    client = api.client(Server(api.body()))
    handles = [instrument(), instrument(client), instrument(), instrument(client)]
    for handle in handles:
        assert reports(api, client) == 1
        handle.undo()
        handle.undo()
    assert reports(api, client) == 0


@each_sdk
def test_uninstrument_voids_the_handles(api):
    client = api.client(Server(api.body()))
    old = [instrument(), instrument(client)]
    uninstrument()
    assert reports(api, client) == 0
    instrument()
    for handle in old:
        handle.undo()
    assert reports(api, client) == 1


def test_undoing_restores_the_sdks_methods():
    gc.collect()  # a stream that is still open keeps the hooks in place
    uninstrument()
    original = openai.OpenAI.request
    assert not hasattr(original, "__wrapped__")
    with instrument():
        assert openai.OpenAI.request is not original
    assert openai.OpenAI.request is original


@each_sdk
def test_a_stream_that_outlives_the_undo_is_reported_to_its_end(api):
    with listening() as heard:
        with instrument():
            stream = api.create(api.client(Server(api.stream())), stream=True)
        assert reports(api, api.client(Server(api.body()))) == 0
        list(stream)
    assert (heard.response.outcome, heard.response.completion.token_usage) == ("ok", USAGE)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_detached_call_inside_ones_own_llm_span_counts_once(is_async):
    create = detach(CHAT.client(Server(CHAT.body()), is_async).chat.completions.create)
    with instrument(), listening() as heard, llm_span("mine", "hi"):
        asyncio.run(result(create(**CHAT.request)))
    assert heard.response.llm.model_id == "mine"


def test_another_librarys_patch_on_top_survives(monkeypatch):
    client, seen, base = CHAT.client(Server(CHAT.body())), [], openai._base_client.SyncAPIClient
    with instrument():
        ours = base.request
        monkeypatch.setattr(base, "request", lambda *args, **kwargs: seen.append(1) or ours(*args, **kwargs))
    assert reports(CHAT, client) == 0
    with instrument():
        assert reports(CHAT, client) == 1
    assert seen == [1, 1]
    monkeypatch.undo()


@pytest.mark.parametrize("wrong", [openai, openai.OpenAI, "gpt-4o", CHAT.client(Server()).chat])
def test_what_is_not_a_client_is_refused(wrong):
    with pytest.raises(TypeError, match=r"expected .*client"):
        instrument(wrong)


@each_sdk
def test_a_release_below_the_declared_floor_is_refused(api, monkeypatch):
    name, project = api.sdk.__name__, tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    floor = project["project"]["optional-dependencies"][name][0].removeprefix(f"{name}>=")
    major, minor = map(int, floor.split("."))
    client = api.client(Server(api.body()))
    monkeypatch.setattr(api.sdk, "__version__", f"{major}.{minor - 1}.9")
    with pytest.raises(RuntimeError, match=f"{name} {api.sdk.__version__}: upgrade it to {floor} or later"):
        instrument(client)
    assert reports(api, client) == 0
    monkeypatch.setattr(api.sdk, "__version__", f"{floor}.0")
    instrument(client)
    assert reports(api, client) == 1


def test_an_adapter_refuses_the_other_sdks_client():
    with pytest.raises(TypeError, match="anthropic SDK, not OpenAI"):
        anthropic_adapter.instrument(CHAT.client(Server()))


def test_the_package_loads_no_sdk_and_names_a_missing_one():
    program = """
import sys, eventbus.integrations
assert not {"openai", "anthropic", "langchain_core"} & sys.modules.keys()
sys.modules.update(openai=None, anthropic=None, langchain_core=None)
for action in ("eventbus.integrations.instrument()", "import eventbus.integrations.langchain"):
    try:
        exec(action)
    except ModuleNotFoundError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.count("\n") == 1 and "needs the langchain-core library" in printed
