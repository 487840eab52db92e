"""An attempt that may have been billed, and a count that the provider did not give, each show as a gap."""

import contextlib

import pytest

import eventbus as bus
from tests.adapters.figures import stacks
from tests.adapters.figures.stacks import through
from tests.support import Heard

pytestmark = stacks.MARKS


@pytest.fixture
def no_waits(monkeypatch):
    for sdk in ("openai", "anthropic"):
        monkeypatch.setattr(pytest.importorskip(sdk)._base_client, "INITIAL_RETRY_DELAY", 0.001)


def assert_one_attempt_was_abandoned(providers, call, accident):
    providers.accidents = [accident]
    with providers.observing(call, heard := Heard()) as stats:
        call("a-model")
    assert len(providers.requests) == 2
    assert [end.operation for end in heard.of(bus.ModelCallEndEvent)] == ["abandoned_attempt"]
    assert (stats.llm_calls.total, stats.usage.total_tokens, stats.calls_missing_usage) == (1, 110_000, 1)


@through(*stacks.CHAT, *stacks.CLOUD_MESSAGES, *stacks.VERTEX)
def test_a_timeout_that_is_retried_is_a_gap(providers, no_waits, call):
    assert_one_attempt_was_abandoned(providers, call, "timeout")


@through(*stacks.CHAT, *stacks.CLOUD_MESSAGES)
def test_a_body_that_is_cut_and_retried_is_a_gap(providers, no_waits, call):
    assert_one_attempt_was_abandoned(providers, call, "cut")


@through(*stacks.CLOUD_MESSAGES, stacks.litellm_messages, *stacks.GEMINI)
def test_a_stream_that_ends_cleanly_before_its_reply_has_no_output_count(providers, call):
    def end_early(events):
        del events[3:]
        events[-1].get("usageMetadata", {}).update(candidatesTokenCount=1)

    providers.edit = end_early
    with providers.observing(call) as stats, contextlib.suppress(Exception):  # some libraries notice, and raise
        call("a-model", stream=True)
    assert (stats.llm_calls.total, stats.llm_calls.failed, stats.calls_missing_usage) == (1, 1, 1)
    assert (stats.usage.input_tokens, stats.usage.output_tokens) == (100_000, None)


@through(*stacks.CHAT)
@pytest.mark.parametrize("usage", [{"prompt_tokens": 10}, None], ids=["no-output", "no-usage"])
def test_a_missing_count_is_not_0_or_a_guess(providers, call, usage):
    providers.edit = lambda body: body.update(usage=usage)
    with providers.observing(call) as stats, contextlib.suppress(Exception):  # some libraries reject such a reply
        call("gpt-4o")
    assert (stats.llm_calls.total, stats.usage.output_tokens, stats.calls_missing_usage) == (1, None, 1)


@through(*stacks.GEMINI_EMBEDDINGS)
def test_a_librarys_estimate_of_an_embedding_is_no_count(providers, call):
    providers.edit = lambda body: body.pop("usageMetadata")
    stats = providers.bill(call, "gemini-embedding-001")
    assert (stats.model_calls.total, stats.usage.input_tokens, stats.calls_missing_usage) == (1, None, 1)
