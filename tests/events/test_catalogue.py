import copy
import json
import pickle
import random
import subprocess
import sys
import time
import uuid
from pathlib import Path

import attrs
import pytest

import eventbus as bus
from eventbus import MASK, MASKED, REDACTED, UNMASKED, from_tracing_info
from tests.events.samples import CATALOGUE, sample

SECRET = "planted-" + "zebra"
every_class = pytest.mark.parametrize("cls", CATALOGUE, ids=lambda cls: cls.__name__)


@every_class
def test_a_planted_secret_is_in_no_masked_dict_and_no_repr(cls):
    event = sample(cls, SECRET)
    assert SECRET in json.dumps(event.to_tracing_info(False))
    parts = [getattr(event, field.name) for field in attrs.fields(cls)]
    shown = [event, str(event), event.to_tracing_info(), *(part for part in parts if attrs.has(type(part)))]
    assert SECRET not in repr(shown)


@every_class
def test_a_planted_key_is_in_no_redacted_dict(cls):
    key = "sk-" + "Z" * 48
    assert "ZZZZ" not in json.dumps(sample(cls, f"use {key} now").to_tracing_info(masking=REDACTED))


@every_class
@pytest.mark.parametrize("policy", [MASKED, REDACTED, UNMASKED], ids=repr)
def test_serialize_rebuild_and_serialize_again_gives_the_same_dict(cls, policy):
    event = sample(cls, "mail ada@example.com, password=hunter2")
    info = json.loads(json.dumps(event.to_tracing_info(masking=policy)))
    rebuilt = from_tracing_info(info)
    assert type(rebuilt) is cls
    assert rebuilt.to_tracing_info(masking=policy) == info
    assert rebuilt.to_tracing_info() == event.to_tracing_info()
    assert (rebuilt.span.span_id, rebuilt.event_id) == (event.span.span_id, event.event_id)


@every_class
def test_the_reference_page_lists_the_class_with_its_keys(cls):
    page = (Path(__file__).parents[2] / "docs" / "reference" / "events.md").read_text("utf-8")
    (row,) = [line for line in page.splitlines() if line.startswith(f"| `{cls.__name__}` |")]
    own = [field.name for field in attrs.fields(cls) if not field.inherited]
    assert [name for name in own if f"`{name}`" not in row] == []


def test_the_tracing_keys_are_those_that_were_released():
    released = json.loads(Path(__file__).with_name("tracing_keys.json").read_text())
    for name, keys in released.items():
        info = sample(getattr(bus, name), SECRET).to_tracing_info()
        assert [key for key in keys["masked"].split() if info.get(key) != MASK] == []
        assert [key for key in keys["clear"].split() if info.get(key, MASK) == MASK] == []
    assert sorted(released) == sorted(cls.__name__ for cls in CATALOGUE)


def test_base_fields_have_defaults_and_can_be_passed():
    before = time.time_ns()
    event = bus.Event()
    assert before <= event.timestamp <= time.time_ns()
    assert str(uuid.UUID(event.event_id, version=4)) == event.event_id
    assert (event.name, event.span, event.to_tracing_info()["name"]) == (None, None, "Event")
    given = bus.Event(name="n", event_id="id", timestamp=5, span=None)
    assert (given.name, given.event_id, given.timestamp) == ("n", "id", 5)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        event.name = "x"
    with pytest.raises(TypeError, match="positional"):
        bus.TextEvent("x")


def test_ids_ignore_the_random_module_and_leave_it_alone():
    ids = set()
    for _ in range(2):
        random.seed(1)
        state = random.getstate()
        with bus.span("x") as block:
            ids |= {bus.Event().event_id, block.span.span_id}
        assert random.getstate() == state
    assert len(ids) == 4


def test_copies_keep_the_id_and_do_not_carry_listeners():
    with bus.register_event_listeners([lambda event: None]), bus.span("x", metadata={"a": 1}):
        event = bus.TextEvent(text="x")
        copies = [copy.copy(event), copy.deepcopy(event), pickle.loads(pickle.dumps(event)), attrs.evolve(event)]
    assert copies == [event] * 4
    assert len({event, *copies}) == 1


def test_a_bare_value_stands_for_a_payloads_first_field():
    start = bus.ToolExecutionStartEvent(tool="search", tool_request={"name": "an argument"})
    assert (start.tool, start.tool_request.name) == (bus.Tool("search"), "search")
    assert start.tool_request.args == {"name": "an argument"}
    assert start.tool_request.tool_request_id != bus.ToolRequest("search").tool_request_id
    request = bus.LlmGenerationRequestEvent(llm="gpt-4o", prompt="hi")
    assert (request.llm.model_id, str(request.prompt), request.prompt.is_chat) == ("gpt-4o", "hi", False)
    completion = bus.LlmGenerationResponseEvent(llm="m", completion="hello").completion
    assert (str(completion), completion.message.role, completion.token_usage) == ("hello", "assistant", None)
    assert bus.StepInvocationResultEvent(step="s", step_result={"a": 1}).step_result.outputs == {"a": 1}
    assert bus.FlowExecutionStartedEvent(conversational_component="f").conversational_component.type == "flow"


def test_role_content_dicts_stand_for_messages_and_lose_nothing():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    prompt = bus.Prompt(
        [
            {"role": "user", "content": [{"type": "text", "text": "hi"}, {"type": "image"}], "name": "ada"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "2", "tool_call_id": "c1"},
        ]
    )
    assert (prompt.is_chat, str(prompt), prompt.messages[0].extra) == (True, "hi\n\n2", {"name": "ada"})
    assert prompt.messages[1].tool_requests == (bus.ToolRequest("f", {"a": 1}, "c1"),)
    assert bus.Prompt([("system", "be brief")]).messages == (bus.Message("be brief", "system"),)
    assert prompt.messages[2].tool_result == bus.ToolResult("2", "c1")


def test_building_an_event_copies_one_level_and_consumes_no_iterator():
    nested, items = [], iter([1])
    history, mapping = ["hi"], {"nested": nested, "items": items}
    prompt = bus.Prompt(history)
    copies = [
        bus.ToolExecutionStartEvent(tool="t", tool_request=mapping).tool_request.args,
        bus.ToolExecutionResultEvent(tool="t", tool_result=mapping).tool_result.content,
        bus.StepInvocationStartEvent(step="s", inputs=mapping).inputs,
    ]
    history.append("later")
    mapping["later"] = 1
    assert len(prompt.messages) == 1
    assert all(list(each) == ["nested", "items"] and each["nested"] is nested for each in copies)
    with pytest.raises(TypeError, match=r"Prompt\.messages"):
        bus.Prompt(items)
    assert list(items) == [1]


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: bus.ToolExecutionStartEvent(tool="t"), "tool_request"),
        (lambda: bus.ToolExecutionStartEvent(tool=5, tool_request={}), r"\.tool: .*expected str, got int"),
        (lambda: bus.ToolExecutionStartEvent(tool=None, tool_request={}), r"\.tool"),
        (lambda: bus.ConversationMessageStreamChunkEvent(chunk=b"x"), r"\.chunk"),
        (lambda: bus.LlmGenerationRequestEvent(llm="m", prompt=[{"text": SECRET}]), "'role' or 'content'"),
        (lambda: bus.ExceptionRaisedEvent(exception=SECRET), r"\.exception"),
        (lambda: bus.EndSpanEvent(outcome=SECRET), r"\.outcome"),
        (lambda: bus.Event(timestamp=1.5), r"\.timestamp"),
        (lambda: bus.Event(span="x"), r"\.span"),
        (lambda: bus.TextEvent(text="", txet=SECRET), "no field 'txet'"),
        (lambda: bus.TokenUsage(True), "input_tokens"),
        (lambda: bus.TokenUsage(1, -1), "output_tokens"),
    ],
)
def test_a_bad_field_is_named_and_its_value_is_not(build, named):
    with pytest.raises((TypeError, ValueError), match=named) as error:
        build()
    assert SECRET not in str(error.value)


def test_unknown_usage_is_none_never_zero():
    assert bus.TokenUsage(3, 4, 1).total_tokens == 7
    assert bus.TokenUsage(3).total_tokens is None
    assert bus.TokenUsage(1, 2) + bus.TokenUsage(1, None, 0) == bus.TokenUsage(2, 2, 0)


def test_an_event_unpickles_in_a_process_that_has_not_used_its_class():
    pickled = pickle.dumps(bus.AgentExecutionFinishedEvent(conversational_component="a"))
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).messages)"
    assert subprocess.check_output([sys.executable, "-c", program], input=pickled).strip() == b"()"
