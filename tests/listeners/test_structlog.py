import contextlib
import functools
import io
import json
import logging

import attrs
import pytest
import structlog

from eventbus import REDACTED, Event, ProgressEvent, Public, RetryEvent, RunCancelled, llm_span, record_event, span
from eventbus.listeners import StructlogListener, add_trace_ids
from tests.listeners.runs import KEY, call_model, hearing, record_by_hand


@pytest.fixture(autouse=True)
def restore_structlog():
    yield
    structlog.reset_defaults()


@attrs.frozen
class Awkward(Event):
    args: Public[int] = 1
    module: Public[int] = 2
    event: Public[int] = 3
    level: Public[int] = 4
    exc_info: Public[int] = 5
    event_args: Public[int] = 6


def test_one_entry_for_each_event_with_the_level_of_its_outcome():
    with structlog.testing.capture_logs() as entries, hearing(StructlogListener()):
        with llm_span("m", "hi") as call:
            call.add_chunk("x")
            record_event(RetryEvent(attempt=1))
        for error in (ValueError(), RunCancelled()):
            with contextlib.suppress(Exception), span("work"):
                raise error
    assert [(entry["event"], entry["log_level"]) for entry in entries] == [
        ("LlmGenerationRequestEvent", "info"),
        ("ConversationMessageStreamChunkEvent", "debug"),
        ("RetryEvent", "warning"),
        ("LlmGenerationResponseEvent", "info"),
        ("StartSpanEvent", "info"),
        ("ExceptionRaisedEvent", "error"),
        ("EndSpanEvent", "error"),
        ("StartSpanEvent", "info"),
        ("EndSpanEvent", "warning"),
    ]


def test_it_leaves_structlog_unconfigured_and_masks_by_default(capsys):
    with hearing(StructlogListener()):
        call_model(prompt="private words")
        record_by_hand()
    output = capsys.readouterr().out
    assert not structlog.is_configured()
    assert len(output.splitlines()) == 6 and "clock" in output and "private" not in output


def test_it_takes_a_bound_logger_and_a_policy():
    logger = structlog.wrap_logger(structlog.PrintLogger(text := io.StringIO()), [structlog.processors.JSONRenderer()])
    with hearing(StructlogListener(logger.bind(service="shop"), masking=REDACTED)):
        record_event(ProgressEvent(title="step", message=f"using {KEY}"))
    entry = json.loads(text.getvalue())
    assert entry["service"] == "shop" and entry["event_message"].startswith("using [REDACTED")


def test_no_key_is_lost_or_refused_through_stdlib_logging(caplog):
    structlog.configure(
        processors=[
            structlog.stdlib.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.stdlib.render_to_log_kwargs,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    with caplog.at_level(logging.INFO), hearing(StructlogListener()):
        record_event(ProgressEvent(title="step", name="named", timestamp=7))
        record_event(Awkward())
    progress, awkward = caplog.records
    assert (progress.name, progress.msg) == ("eventbus.events", "ProgressEvent")
    assert (progress.event_name, progress.event_timestamp, progress.event_message) == ("named", 7, "** MASKED **")
    renamed = ["event_args_", "event_module", "event_event", "event_level", "event_exc_info", "event_args"]
    assert [getattr(awkward, key) for key in renamed] == [1, 2, 3, 4, 5, 6]


def test_a_stdlib_logger_is_refused():
    with pytest.raises(TypeError, match="takes a structlog logger"):
        StructlogListener(logging.getLogger())


def test_the_processor_adds_the_current_ids():
    logger = structlog.wrap_logger(structlog.testing.ReturnLogger(), [add_trace_ids])
    with span("work") as work:
        assert logger.info("in")[1] == {"event": "in", "trace_id": work.span.trace_id, "span_id": work.span.span_id}
        assert logger.info("in", trace_id="theirs")[1]["trace_id"] == "theirs"
    assert logger.info("out")[1] == {"event": "out"}


def test_the_processor_adds_tags_only_when_asked():
    plain, tagging = (
        structlog.wrap_logger(structlog.testing.ReturnLogger(), [processor])
        for processor in (add_trace_ids, functools.partial(add_trace_ids, tags=True))
    )
    with span("request", tags=["tenant:acme"]), span("work", tags=["beta"]):
        assert tagging.info("in")[1] == plain.info("in")[1] | {"tags": ["tenant:acme", "beta"]}
        assert "tags" not in plain.info("in")[1]
        assert tagging.info("in", tags="theirs")[1]["tags"] == "theirs"
    with span("untagged"):
        assert "tags" not in tagging.info("in")[1]
