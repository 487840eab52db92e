"""The protocol's ordering rules, written apart from the code that has to obey them."""

import json

from ag_ui.core import Event
from pydantic import TypeAdapter

_EVENT = TypeAdapter(Event)
_PAIRS = {"TEXT_MESSAGE": "messageId", "TOOL_CALL": "toolCallId", "STEP": "stepName", "SUBAGENT": "subagentRunId"}
_PAIRS |= {"REASONING": "messageId", "REASONING_MESSAGE": "messageId"}


def parse(text):
    """Return the events of a response body, having checked their form and their order."""
    assert text.endswith("\n\n")
    events = []
    for frame in text[:-2].split("\n\n"):
        assert frame.startswith("data: {") and "\n" not in frame
        _EVENT.validate_json(frame[6:])
        events.append(json.loads(frame[6:]))
    check_order(events)
    return events


def check_order(events):
    first, *middle, last = events
    assert first["type"] == "RUN_STARTED"
    assert last["type"] in ("RUN_FINISHED", "RUN_ERROR")
    opened, used, awaiting_result = {}, set(), set()
    for event in middle:
        lane = event.get("subagentRunId")
        family, _, action = event["type"].rpartition("_")
        assert family != "RUN"
        if event["type"] == "SUBAGENT_STARTED":
            outer = event.get("parentSubagentRunId")
            assert "parentToolCallId" not in event or ("TOOL_CALL", event["parentToolCallId"]) in used
        else:
            outer = lane
        assert outer is None or ("SUBAGENT", outer) in opened, f"{event} is in no open sub-agent"
        if event["type"] == "CUSTOM":
            continue
        key = (family, event[_PAIRS[family]], *([lane] if family == "STEP" else []))
        if action in ("START", "STARTED"):
            assert key not in (opened if family == "STEP" else used), f"{key} starts again"
            opened[key] = outer
            used.add(key)
        elif action == "RESULT":
            awaiting_result.remove(key)
        else:
            assert key in opened, f"{key} is not open"
            assert family == "SUBAGENT" or opened[key] == lane
            if action in ("END", "FINISHED", "ERROR"):
                del opened[key]
                awaiting_result.add(key)
                assert family != "SUBAGENT" or lane not in opened.values(), f"{key} ends with work open"
    assert last["type"] == "RUN_ERROR" or not opened, f"{opened} never ended"


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def texts(events):
    """Each message's whole text, in the order in which they began."""
    messages = {event["messageId"]: "" for event in of_type(events, "TEXT_MESSAGE_START")}
    for event in of_type(events, "TEXT_MESSAGE_CONTENT"):
        messages[event["messageId"]] += event["delta"]
    return list(messages.values())
