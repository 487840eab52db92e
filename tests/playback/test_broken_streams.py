"""A stream that broke off in production breaks off in playback, where it would otherwise pass for a whole reply."""

import pytest

from eventbus import LlmGenerationResponseEvent
from eventbus.testing import capture_events, playback
from tests.ledger import Reply
from tests.ledger_formats import FORMATS

MESSAGES = [{"role": "user", "content": "Hi"}]
ERROR = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def anthropic_words(url):
    client = pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="none")
    with client.messages.stream(model="claude", max_tokens=9, messages=MESSAGES) as stream:
        yield from stream.text_stream


def openai_words(url):
    client = pytest.importorskip("openai").OpenAI(base_url=f"{url}/v1", api_key="none")
    for chunk in client.chat.completions.create(model="gpt-4o", messages=MESSAGES, stream=True):
        yield chunk.choices[0].delta.content or ""


def bedrock_words(url):
    client = pytest.importorskip("boto3").client("bedrock-runtime", endpoint_url=url)
    reply = client.converse_stream(modelId="claude", messages=[{"role": "user", "content": [{"text": "Hi"}]}])
    for event in reply["stream"]:
        yield event.get("contentBlockDelta", {}).get("delta", {}).get("text", "")


def read(words):
    text = ""
    with pytest.raises(Exception, match=r"Overloaded|overloaded_error") as failure:
        for word in words:
            text += word
    return text, type(failure.value)


def breaking_off(request):
    _, events = FORMATS[request.api](request, Reply("Half of the answer"))
    return Reply(raw=[*events[: next(at for at, event in enumerate(events) if " the" in str(event))], ERROR])


@pytest.mark.parametrize("words", [anthropic_words, openai_words])
def test_it_gives_the_same_words_error_and_usage(ledger, recording, path, words):
    ledger.script = breaking_off
    with recording(), capture_events() as live_events:
        live = read(words(ledger.url))
    with playback(path), capture_events() as events:
        assert read(words(ledger.url)) == live
    usages = [each.one(LlmGenerationResponseEvent).completion.token_usage for each in (live_events, events)]
    assert (live[0], len(ledger.requests)) == ("Half of", 1)
    assert len({usage and (usage.input_tokens, usage.output_tokens) for usage in usages}) == 1


def test_bedrocks_client_raises_its_own_error(ledger, recording, path):
    ledger.script = breaking_off
    with recording():
        read(anthropic_words(ledger.url))
    with playback(path):
        text, error = read(bedrock_words(ledger.url))
    assert (text, error.__name__, len(ledger.requests)) == ("Half of", "EventStreamError", 1)
