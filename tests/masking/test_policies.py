import pytest

import eventbus as bus
from eventbus import MASK, MASKED, REDACTED, UNMASKED, from_tracing_info, is_masked
from tests.events.samples import raised

SPAN = bus.Span("s", metadata={"tenant": "acme", "user": "ada@example.com", "api_key": "abc"})
EVENT = bus.ToolExecutionStartEvent(tool="mail", tool_request={"to": "ada@example.com"}, span=SPAN)


def read(policy, *keys, event=EVENT):
    info = event.to_tracing_info(masking=policy)
    return [info[key] for key in keys]


def test_the_three_policies():
    keys = "tool.name", "tool_request.inputs", "metadata.tenant", "metadata.api_key"
    assert read(MASKED, *keys) == ["mail", MASK, MASK, MASK]
    assert read(REDACTED, *keys) == ["mail", {"to": "[REDACTED:email]"}, "acme", "[REDACTED:secret]"]
    assert read(UNMASKED, *keys) == ["mail", {"to": "ada@example.com"}, "acme", "abc"]


def test_chunks_stay_masked_under_redaction():
    chunk = bus.ConversationMessageStreamChunkEvent(chunk="sk-")
    policies = (
        REDACTED,
        MASKED.derive(redact="chunk"),
        UNMASKED.derive(secrets="sk-1"),
        UNMASKED,
        REDACTED.derive(reveal="chunk"),
    )
    assert [read(policy, "chunk", event=chunk)[0] for policy in policies] == [MASK, MASK, MASK, "sk-", "sk-"]


def test_the_most_specific_key_wins_and_the_parent_policy_is_unchanged():
    policy = MASKED.derive(reveal=["metadata.tenant"], redact=["metadata"], hide=["tool.name"])
    assert read(policy, "metadata.tenant", "metadata.user", "tool.name") == ["acme", "[REDACTED:email]", MASK]
    assert read(MASKED, "metadata.tenant", "tool.name") == [MASK, "mail"]


def test_an_exemption_beats_a_default_rule_but_not_ones_own_secret():
    assert read(REDACTED.derive(reveal="metadata.api_key"), "metadata.api_key") == ["abc"]
    assert read(REDACTED.derive(allow_keys="apiKey"), "metadata.api_key") == ["abc"]
    assert read(REDACTED.derive(allow_kinds="email"), "metadata.user") == ["ada@example.com"]
    assert read(MASKED.derive(reveal="metadata.tenant", secrets="acme"), "metadata.tenant") == ["[REDACTED:secret]"]


def test_own_patterns_key_names_and_literal_secrets():
    policy = REDACTED.derive(patterns={"ticket": r"T-\d+"}, secret_keys=["patient name"], secrets=["p@ss word"])
    value = {"patientName": "Ada", "note": "T-12 p@ss word p%40ss%20word patient_name=Ada"}
    hidden = "[REDACTED:secret]"
    assert policy.apply(value) == {
        "patientName": hidden,
        "note": f"[REDACTED:ticket] {hidden} {hidden} patient_name={hidden}",
    }
    assert "p@ss" not in repr(policy)


def test_hiding_content_leaves_its_counts():
    event = bus.LlmGenerationResponseEvent(llm="m", completion=bus.LlmCompletion("hi", bus.TokenUsage(3, 4)))
    keys = "completion", "completion.token_usage.input_tokens"
    assert read(UNMASKED.derive(hide="completion"), *keys, event=event) == [MASK, 3]


def test_a_rule_reaches_inside_a_value_that_is_traced_whole():
    event = bus.LlmGenerationRequestEvent(llm="m", prompt=bus.Prompt("hi", generation_config={"user": "ada"}))
    (prompt,) = read(UNMASKED.derive(hide="prompt.messages"), "prompt", event=event)
    assert (prompt["messages"], prompt["generation_config"]) == (MASK, {"user": "ada"})
    assert read(UNMASKED.derive(hide="tool_request.inputs.to"), "tool_request.inputs") == [{"to": MASK}]


def test_revealing_a_path_lets_out_nothing_beside_it():
    event = bus.CustomEvent(data=[{"city": "Lima", "ada@example.com": 1, "token": "t"}, "loose"])
    assert read(MASKED.derive(reveal="data.city"), "data", event=event) == [[{"city": "Lima", MASK: MASK}, MASK]]
    assert read(REDACTED.derive(reveal="data.token"), "data", event=event)[0][0]["token"] == "t"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: REDACTED.derive(secrets=[""]), "non-empty"),
        (lambda: REDACTED.derive(secrets=[None]), "non-empty"),
        (lambda: REDACTED.derive(patterns={"x": "("}), "'x' is not a regular expression"),
        (lambda: REDACTED.derive(allow_kinds="mail"), "is not one of"),
        (lambda: REDACTED.derive(max_depth=0), "max_depth"),
        (lambda: EVENT.to_tracing_info(masking="redacted"), "must be a MaskingPolicy"),
        (lambda: from_tracing_info({"event_type": "TextEvent"}), "'event_id' is missing"),
        (lambda: from_tracing_info(EVENT.to_tracing_info() | {"tool.name": 5}), r"Tool\.name"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


def test_a_masked_field_comes_back_as_a_marker_and_usage_as_itself():
    completion = bus.LlmCompletion("hello", bus.TokenUsage(3, 4))
    response = from_tracing_info(bus.LlmGenerationResponseEvent(llm="m", completion=completion).to_tracing_info())
    request = from_tracing_info(bus.LlmGenerationRequestEvent(llm="m", prompt="hi").to_tracing_info())
    assert (response.completion.token_usage, str(response.completion), str(request.prompt)) == (
        completion.token_usage,
        MASK,
        MASK,
    )
    assert all(
        map(
            is_masked,
            [response.completion, request.prompt, from_tracing_info(EVENT.to_tracing_info()).tool_request.args],
        )
    )
    assert not is_masked(completion)
    assert list(request.prompt.messages) == []
    assert request.to_tracing_info(False)["prompt"] == MASK


def test_an_exception_comes_back_as_a_stand_in():
    class GatewayTimeoutError(Exception):
        status_code = 504

    event = bus.ExceptionRaisedEvent(exception=raised(GatewayTimeoutError("too slow")))
    error = from_tracing_info(event.to_tracing_info(False)).exception
    assert (error.type_name, str(error), error.status_code, error.is_timeout) == (
        "GatewayTimeoutError",
        "too slow",
        504,
        True,
    )
    assert [frame["function"] for frame in error.frames] == ["raised"]
    assert is_masked(from_tracing_info(event.to_tracing_info()).exception.message)


@pytest.mark.parametrize(
    "policy",
    [
        MASKED.derive(redact=["data.password", "metadata.password"]),
        MASKED.derive(reveal=["data.password", "metadata"], secret_keys="password"),
        UNMASKED.derive(reveal=["data", "metadata.password"], secret_keys="password"),
        UNMASKED.derive(secrets="123456"),
    ],
)
def test_a_rule_for_a_key_does_not_skip_the_redaction_that_it_asks_for(policy):
    event = bus.CustomEvent(data={"password": 123456}, span=bus.Span("s", metadata={"password": 123456}))
    assert read(policy, "data", "metadata.password", event=event) == [
        {"password": "[REDACTED:secret]"},
        "[REDACTED:secret]",
    ]


def test_a_rule_finds_a_metadata_key_whose_name_is_itself_redacted():
    event = bus.Event(span=bus.Span("s", metadata={"ada@example.com": "x"}))
    assert read(REDACTED.derive(hide="metadata.ada@example.com"), "metadata.[REDACTED:email]", event=event) == [MASK]


def test_what_was_withheld_is_not_made_up():
    end = from_tracing_info(bus.EndSpanEvent(outcome="error").to_tracing_info(masking=MASKED.derive(hide="outcome")))
    reply = from_tracing_info(bus.LlmGenerationResponseEvent(llm="m", completion="hi").to_tracing_info()).completion
    assert all(map(is_masked, [end.outcome, reply.alternatives, reply.message.tool_requests]))
