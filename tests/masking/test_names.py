"""Names are clear, but for those that a model made up, and the credentials in any."""

import io
import json

import pytest

import eventbus as bus
from eventbus import MASK, MASKED, REDACTED, UNMASKED, from_tracing_info, is_masked
from eventbus.listeners import Printer
from eventbus.recording import Recorder, read_events

MADE_UP = bus.ToolRequest("mail jane@example.com")
REAL = bus.ToolRequest("search")
STATE = bus.AgentExecutionState(1, None, None, [REAL, MADE_UP], MADE_UP, [bus.Tool("search")])
WITH_A_MADE_UP_NAME = [
    bus.ToolNotFoundEvent(tool_request=MADE_UP),
    bus.ToolExecutionStartEvent(tool="unknown", tool_request=MADE_UP),
    bus.ToolConfirmationRequestEndEvent(tool="unknown", tool_request=MADE_UP),
    bus.AgentDecidedNextActionEvent(should_yield=False, execution_state=STATE),
    bus.ConversationMessageAddedEvent(message=bus.Message("", "assistant", [MADE_UP])),
]
KEY = "sk-proj-" + "a1B2" * 8


@pytest.mark.parametrize("event", WITH_A_MADE_UP_NAME, ids=lambda event: type(event).__name__)
def test_a_name_that_no_tool_has_is_content(event):
    whole = event.to_tracing_info(masking=UNMASKED)
    assert MADE_UP.name in str(whole)
    for each in (event, from_tracing_info(whole)):
        assert "mail" not in str(each.to_tracing_info()) + repr(each)
        assert "mail" not in str(each.to_tracing_info(masking=MASKED.derive(reveal="message.tool_requests.id")))
        assert "'mail [REDACTED:email]'" in str(each.to_tracing_info(masking=REDACTED))


def test_a_masked_name_is_read_back_as_masked_and_can_be_revealed():
    event = WITH_A_MADE_UP_NAME[0]
    assert is_masked(from_tracing_info(event.to_tracing_info()).tool_request.name)
    assert event.to_tracing_info(masking=MASKED.derive(reveal="tool_request.name"))["tool_request.name"] == MADE_UP.name


def test_the_name_of_a_tool_that_the_event_holds_stays_clear():
    start = bus.ToolExecutionStartEvent(tool="search", tool_request=REAL)
    assert start.to_tracing_info()["tool_request.name"] == "search"
    assert "ToolRequest(name='search'" in repr(start)
    queue = WITH_A_MADE_UP_NAME[3].to_tracing_info()["execution_state.tool_call_queue"]
    assert [request["name"] for request in queue] == ["search", MASK]


def run_with(name):
    with bus.conversation_span(name, tags=[name]), bus.agent_span(name):
        with bus.llm_span(name, "hi") as call:
            call.set_result(bus.LlmCompletion("", bus.TokenUsage(1, 1), model_id=name))
        with bus.model_span("embeddings", name):
            bus.record_event(bus.Event(name=name))


@pytest.mark.parametrize(
    "policy", [MASKED, REDACTED, MASKED.derive(hide="tags")], ids=["masked", "redacted", "derived"]
)
@pytest.mark.parametrize(
    ("name", "secret"),
    [
        (KEY, KEY),
        (f"tenant-é/{KEY}", KEY),
        ("https://ada:hunter2@llm.example.com/v1", "hunter2"),
        ("gemini-2.5-flash?api_key=9f8e7d6c5b4a", "9f8e7d6c5b4a"),
    ],
)
def test_a_credential_in_a_models_name_or_a_threads_id_is_redacted(tmp_path, policy, name, secret):
    path, printed, events = tmp_path / "run.jsonl", io.StringIO(), []
    others = Printer(printed, masking=policy), events.append
    with Recorder(path, masking=policy) as recorder, bus.register_event_listeners([recorder, *others]):
        run_with(name)

    assert secret not in path.read_text() + printed.getvalue() + repr(events)
    assert len({event.span.conversation_id for event in read_events(path)}) == 1
    assert events[0].to_tracing_info(masking=UNMASKED)["span.conversation_id"] == name


@pytest.mark.parametrize(
    "name",
    [
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "ft:gpt-4o-mini-2024-07-18:acme::A1b2C3d4",
        "arn:aws:bedrock:us-east-1:123456789012:inference-profile/x",
        "ada@example.com:thread-4111111111111111",
        "refresh token: step two",
    ],
)
def test_any_other_name_is_written_as_it_is(name):
    info = bus.LlmGenerationRequestEvent(
        llm=name, prompt="", span=bus.Span(name, conversation_id=name)
    ).to_tracing_info()
    assert [info[key] for key in ("llm.model_id", "span.name", "span.conversation_id")] == [name] * 3


def test_a_policys_own_secrets_and_exemptions_cover_names():
    def written(policy, name):
        return json.dumps(
            bus.LlmGenerationRequestEvent(llm=name, prompt="", span=bus.Span(name)).to_tracing_info(policy)
        )

    assert "hunter2" not in written(MASKED.derive(secrets="hunter2"), "m-hunter2")
    assert written(MASKED.derive(allow_kinds="openai_key"), KEY).count(KEY) == 2
