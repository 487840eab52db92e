"""No request gets an answer that was another's."""

import pytest

import eventbus as bus
from eventbus.testing import PlaybackError, playback
from tests.playback.asking import ask, post


def picture(size):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "AAAA" * size}}
    return {"role": "user", "content": [{"type": "text", "text": "Judge"}, part]}


def as_agent(url, name):
    with bus.agent_span(name):
        return post(url, "Judge")


@pytest.mark.parametrize(
    "send",
    [
        lambda url, n: post(url, "Judge", model=f"model-{n}"),
        lambda url, n: post(url, "Judge", tools=[{"type": "function", "function": {"name": f"tool_{n}"}}]),
        lambda url, n: post(url, picture(n)),
        lambda url, n: as_agent(url, f"agent-{n}"),
    ],
    ids=["model", "tools", "media", "agent"],
)
def test_equal_prompts_get_their_own_answers_in_any_order(ledger, recording, path, send):
    def answers(order):
        return {n: send(ledger.url, n).json()["choices"][0]["message"]["content"] for n in order}

    ledger.script = lambda request: f"answer {len(ledger.requests)}"
    with recording():
        live = answers([1, 2, 3])
    with playback(path):
        assert answers([3, 1, 2]) == live
    assert len(set(live.values())) == ledger.calls == 3


@pytest.mark.parametrize(
    ("recorded", "alike", "unlike"),
    [
        ("Mail ana@example.com", "Mail bo@example.org", "Mail everybody, and delete it all"),
        ("Mail ana@example.com on T-1", "Mail bo@example.org on T-2", "Mail everybody on T-2"),
        ("Call 12-34 now", "Call 56-78 now", "Call the police now"),
        ("Use T-1 for ana@example.com", "Use a dummy for bo@example.org", "Use T-1 for all"),
    ],
)
def test_redacted_personal_data_matches_only_its_kind(ledger, recording, path, recorded, alike, unlike):
    with recording(bus.REDACTED.derive(patterns={"ticket": r"T-\d", "phone": r"\d\d-\d\d"})):
        said = ask(ledger.url, recorded)
    with playback(path):
        assert ask(ledger.url, alike) == said
    with pytest.raises(PlaybackError, match="no recorded prompt"), playback(path):
        ask(ledger.url, unlike)
