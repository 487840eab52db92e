import dataclasses

import pytest

import eventbus as bus
from eventbus import REDACTED, Message, Prompt, Tool, ToolRequest, ToolResult
from eventbus._records.masking.redactor import Redactor
from eventbus.listeners import SecretFound, SecretGuard

KEY = "sk-proj-" + "a1B2" * 10


@dataclasses.dataclass
class Row:
    note: str


def verdict(prompt, guard=None):
    try:
        with bus.register_event_listeners([guard or SecretGuard()]), bus.llm_span("m", prompt):
            return None
    except SecretFound as found:
        assert KEY not in f"{found} {found!r}"
        return found.kind, found.place


@pytest.mark.parametrize(
    "message",
    [
        Message(f"use {KEY}"),
        Message([{"type": "text", "text": KEY}]),
        Message([{KEY: 1}]),
        Message([KEY.encode()]),
        Message("hi", tool_requests=[ToolRequest("t", {"a": [KEY]})]),
        Message("hi", tool_result=ToolResult([Row(KEY)])),
        Message("hi", extra={"name": KEY}),
    ],
)
def test_a_key_is_found_in_any_part_of_a_message(message):
    assert verdict(["hi", message]) == ("openai_key", "message 2 (user)")


def test_a_key_is_found_in_a_tools_definition_and_past_a_policys_limits():
    assert verdict(Prompt("hi", [Tool("t", f"Uses {KEY}")])) == ("openai_key", "the tool 't'")
    assert verdict("word " * 100 + KEY, SecretGuard(REDACTED.derive(max_text=10)))[0] == "openai_key"


def test_an_embeddings_input_is_never_sent(ledger):
    openai = pytest.importorskip("openai")
    client = openai.OpenAI(base_url=f"{ledger.url}/v1", api_key=KEY)
    with client, bus.instrument(libraries=["openai"]), bus.register_event_listeners([SecretGuard()]):
        client.embeddings.create(model="e", input=["fine"])
        with pytest.raises(SecretFound, match="the input"):
            client.embeddings.create(model="e", input=["fine", KEY])
        with pytest.raises(SecretFound), bus.llm_span("m", "a summary of the prompt"):
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": KEY}])
    assert len(ledger.requests) == 1


@pytest.mark.parametrize(
    ("content", "options", "kind"),
    [
        ("mail ann@example.com or 536-22-1234", {}, None),
        ("mail ann@example.com", {"kinds": ["email"]}, "email"),
        ("it is 536-22-1234", {"kinds": "us_ssn"}, "us_ssn"),
        (KEY, {"kinds": ["email"]}, "openai_key"),
        (KEY, {"policy": REDACTED.derive(allow_kinds=["openai_key"])}, None),
        (KEY, {"policy": bus.MASKED}, "openai_key"),
        ("see T-123", {"policy": REDACTED.derive(patterns={"ticket": r"T-\d+"})}, "ticket"),
        ("open sesame", {"policy": REDACTED.derive(secrets=["sesame"])}, "secret"),
        ("DB_PASSWORD=hunter2hunter2", {}, "secret"),
        ([{"api_key": "0f3a9c77d1"}], {}, "secret"),
        ("The secret: be kind. token = words[0]", {}, None),
        ("password: swordfish", {"kinds": ["secret"]}, "secret"),
        (REDACTED.apply(f"use {KEY}"), {}, None),
        ("data:image/png;base64," + "AIza" * 99, {}, None),
        ([{"media_type": "image/png", "data": "AIza" * 99}, {"signature": "AIza" * 99}], {}, None),
    ],
)
def test_what_counts(content, options, kind):
    assert (verdict([Message(content)], SecretGuard(**options)) or [None])[0] == kind


def test_history_is_scanned_once_and_a_change_to_it_is_seen(monkeypatch):
    scanned, scan = [], Redactor.secrets
    monkeypatch.setattr(Redactor, "secrets", lambda self, text: scanned.append(text) or scan(self, text))
    guard, history = SecretGuard(), [Message([part := {"text": "be brief"}])]
    for turn in range(20):
        history.append(Message(f"turn {turn}"))
        assert verdict(history, guard) is None
    assert len(scanned) == len(set(scanned)) == 22

    part["text"] = KEY
    assert verdict(history, guard) == verdict(history, guard) == ("openai_key", "message 1 (user)")


def test_a_bad_argument_is_a_clear_error():
    with pytest.raises(ValueError, match=r"'emial' is not one of.*email"):
        SecretGuard(kinds=["emial"])
    with pytest.raises(TypeError, match="MaskingPolicy"):
        SecretGuard(["email"])


@pytest.mark.parametrize(
    ("text", "is_one"),
    [
        *((text, True) for text in ("123-45-6789", "SSN:536-22-1234.", "ssn-536-22-1234", "号码536-22-1234")),
        *((text, False) for text in ("000-12-3456", "666-12-3456", "123-00-4567", "123-45-0000", "2024-01-1234")),
        *((text, False) for text in ("555-123-4567", "978-123-45-6789", "123-45-67890", "A123-45-6789")),
    ],
)
def test_redacted_knows_a_social_security_number(text, is_one):
    assert ("[REDACTED:us_ssn]" in REDACTED.apply(text)) == is_one
