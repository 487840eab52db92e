"""Events as structlog entries, and span ids on the application's own entries."""

import logging
from collections.abc import MutableMapping
from typing import Any

import eventbus
from eventbus import MASKED, EndSpanEvent, Event, EventListener, MaskingPolicy, get_current_span
from eventbus._support.fork import lazy_import
from eventbus._text import CHUNKS, TROUBLE, choose_masking

# Keys that stdlib logging refuses in `extra`, or that structlog and its processors read, overwrite or remove.
_RESERVED = frozenset(vars(logging.makeLogRecord({}))) | frozenset(
    "message asctime event timestamp level level_number log_level logger logger_name exception stack positional_args "
    "func_name thread_name process_name self method_name _record _from_structlog _logger _name".split()
)
_LEVELS = {"error": "error", "cancelled": "warning"}


class StructlogListener(EventListener):
    """Logs each event's tracing dict through the application's structlog set-up, which it leaves as it is."""

    def __init__(self, logger: Any = None, *, masking: MaskingPolicy = MASKED) -> None:
        if isinstance(logger, logging.Logger | logging.LoggerAdapter | str):
            raise TypeError("StructlogListener takes a structlog logger, such as structlog.get_logger('agents')")
        if logger is None:
            with lazy_import():
                import structlog

            logger = structlog.get_logger("eventbus.events")
        self._logger = logger
        self._masking = choose_masking(False, masking)

    def __call__(self, event: Event) -> None:
        entry = event.to_tracing_info(masking=self._masking)
        title = entry.get("event_type", type(event).__name__)
        for key in sorted(entry.keys() & _RESERVED):
            renamed = f"event_{key}"
            while renamed in entry:
                renamed += "_"
            entry[renamed] = entry.pop(key)
        getattr(self._logger, _level(event))(title, **entry)


def add_trace_ids(
    logger: object, method_name: str, event_dict: MutableMapping[str, Any], *, tags: bool = False
) -> MutableMapping[str, Any]:
    """A structlog processor that adds the current span's `trace_id` and `span_id`, where they are not set.

    `functools.partial(add_trace_ids, tags=True)` adds its `tags` too.
    """
    if span := get_current_span():
        event_dict.setdefault("trace_id", span.trace_id)
        event_dict.setdefault("span_id", span.span_id)
        if tags and span.tags:
            event_dict.setdefault("tags", list(span.tags))
    return event_dict


def _level(event: Event) -> str:
    if isinstance(event, EndSpanEvent):
        return _LEVELS.get(event.outcome, "info")
    if isinstance(event, TROUBLE):
        return "error" if isinstance(event, eventbus.ExceptionRaisedEvent) else "warning"
    return "debug" if isinstance(event, CHUNKS) else "info"
