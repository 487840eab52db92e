"""version-1.jsonl was written by release 0.1.0, and every later release must read it. Never write it again."""

import io
import json

from eventbus import Event, TokenUsage, is_masked, register_event_listeners
from eventbus.listeners import RunStats
from eventbus.recording import read_events, replay
from tests.recording.runs import VERSION_1

RECORDS = [json.loads(line) for line in VERSION_1.read_text().splitlines()]


def of_class(name):
    return [event for event in read_events(VERSION_1) if type(event).__name__ == name]


def test_every_line_comes_back_as_its_class_with_its_values(caplog):
    for event, record in zip(read_events(VERSION_1), RECORDS, strict=True):
        assert type(event).__name__ == record.get("catalogue_class", record["event_type"])
        again = {"format_version": 1, **event.to_tracing_info(False)}
        written = {key: value for key, value in record.items() if value != "** MASKED **"}
        assert {key: again[key] for key in written} == written
    assert caplog.messages == []


def test_content_that_was_kept_is_there_and_masked_content_is_a_marker():
    kept, masked = of_class("LlmGenerationResponseEvent")
    assert str(kept.completion) == "Un momento"
    assert kept.completion.message.tool_requests[0].args == {"order": "A-1"}
    assert (kept.span.conversation_id, kept.span.agent_path, kept.span.tags) == ("c-1", ("support",), ("web",))
    assert is_masked(masked.completion.message.content) and is_masked(masked.span.metadata["plan"])


def test_an_exception_keeps_its_type_status_and_place():
    (raised,) = of_class("ExceptionRaisedEvent")
    error = raised.exception
    assert (error.type_name, error.status_code, error.is_timeout) == ("GatewayTimeout", 504, True)
    assert error.frames[-1]["function"] == "charge"


def test_an_event_whose_class_is_not_imported_keeps_its_keys():
    (hit,) = [event for event in read_events(VERSION_1) if type(event) is Event]
    assert (hit.name, hit.to_tracing_info(False)["store"]) == ("CacheHit", "redis")


def test_a_copy_with_every_number_as_a_double_keeps_its_counts(caplog):
    doubles = [json.dumps(json.loads(line, parse_int=float)) for line in VERSION_1.read_text().splitlines()]
    for copy, event in zip(read_events(io.StringIO("\n".join(doubles))), read_events(VERSION_1), strict=True):
        assert copy.to_tracing_info(False) | {"timestamp": 0} == event.to_tracing_info(False) | {"timestamp": 0}
    assert caplog.messages == []


def test_totals():
    stats = RunStats()
    with register_event_listeners([stats], raise_errors=True):
        assert replay(VERSION_1) == len(RECORDS)
    assert stats.usage == TokenUsage(1300, 35, 1024)
    assert (stats.tool_calls.succeeded, stats.tool_calls.timed_out, stats.tool_calls.unfinished) == (1, 1, 1)
