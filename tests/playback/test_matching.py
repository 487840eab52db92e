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


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("recorded", "now"),
    [
        ("2026-12-30T05:31:31.123456+00:00", "2027-01-02T17:00:00+01:00"),
        ("2026-12-30 05:31:31", "2027-01-02 09:00:01"),
        ("Wednesday, December 30, 2026 at 5:31 AM", "Saturday, May 1, 2027 at 11:02 PM"),
        ("Wed, 30 Dec 2026 05:31:31 GMT", "Sat, 02 Jan 2027 17:00:00 GMT"),
        ("Wed Dec 30 05:31:31 2026", "Sat Jan  2 17:00:00 2027"),
        ("the 30th of December", "the 1st of May"),
        ("12/30/2026", "1/2/2027"),
        ("30.12.2026", "02.01.2027"),
        ("Wednesday", "Saturday"),
        ("session 0a1b2c3d-aaaa-4bbb-8ccc-123456789abc", "session 12345678-1234-4234-8234-123456781234"),
    ],
)
@pytest.mark.parametrize("masking", [bus.REDACTED, bus.UNMASKED])
def test_a_date_a_time_or_a_uuid_in_a_system_prompt_matches_any_of_its_kind(
    ledger, recording, path, masking, recorded, now
):
    with recording(masking, ["http"]):
        said = ask(ledger.url, system(f"It is {recorded}. Be kind."), "Hi")
    with playback(path):
        assert ask(ledger.url, system(f"It is {now}. Be kind."), "Hi") == said


def test_the_same_date_comes_first_and_nothing_else_may_differ(ledger, recording, path):
    ledger.script = lambda request: f"answer {len(ledger.requests)}"
    with recording():
        live = [ask(ledger.url, system(f"Day 2026-01-0{day}, limit 10"), "On 2026-02-01") for day in (1, 2)]
    with playback(path):
        assert [ask(ledger.url, system(f"Day 2026-01-0{day}, limit 10"), "On 2026-02-01") for day in (2, 9)] == live[
            ::-1
        ]
    for rules, question in [
        ("Day 2026-01-01, limit 20", "On 2026-02-01"),
        ("Day 10:30, limit 10", "On 2026-02-01"),
        ("Day 2026-01-01, limit 10", "On 2026-02-02"),
    ]:
        with pytest.raises(PlaybackError, match="no recorded prompt"), playback(path):
            ask(ledger.url, system(rules), question)
