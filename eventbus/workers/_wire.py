"""What passes between a job and its home. All of it is JSON, and none of it names code to import or run.

A job sends batches: {"ticket", "job", "first", "items"}. Items are numbered from 0, and each is [kind, data, flags].
Home answers with any of: "heard" (how many items), "refused" ([an item's number, a refusal]), "wants" and "asks"
(class names), "stop" ([a refusal, whether it stops chunks too]) and "lapsed". Unknown keys and kinds are passed over.
"""

import json
from datetime import datetime
from decimal import Decimal
from typing import Any

from eventbus import EndSpanEvent, Event, MaskingPolicy, RunCancelled, RunStopped, from_tracing_info
from eventbus._core.tracing.traceparent import SAMPLED
from eventbus._spend.estimates import was_rejected
from eventbus._spend.refusals import BudgetExceeded, QuotaExceeded
from eventbus._support.encoding import to_json

# An event to hear, and the questions: a start to admit, one to estimate afresh, and `check_guards`.
EVENT, START, READMIT, CHECK = "event", "start", "readmit", "check"
# The first item, a wish to hear how far home has come, the last item, and a name for the job's reported exception.
HELLO, SYNC, BYE, RAISED = "hello", "sync", "bye", "raised"

MAX_EVENT_BYTES = 16 << 20
MAX_MESSAGE_BYTES = MAX_EVENT_BYTES + (2 << 20)
#: How long a job waits for a home that shows no progress.
PATIENCE_SECONDS = 5.0

_MAX_SECRETS = 1000
_HAS_REMOTE_PARENT, _WAS_REJECTED = 0x100, 0x200
_REFUSALS = {cls.__name__: cls for cls in (QuotaExceeded, BudgetExceeded, RunCancelled, RunStopped)}


def secrets_in(path: str) -> list[str]:
    """A ticket's secrets for one home, innermost first. The first that is still known applies."""
    return path.split(".", _MAX_SECRETS)


def encode(value: object) -> str:
    return to_json(value).decode()


def decode(message: bytes) -> dict[str, Any]:
    """Raises `ValueError`, whose text does not quote the message."""
    if len(message) > MAX_MESSAGE_BYTES:
        raise ValueError(f"it was larger than {MAX_MESSAGE_BYTES >> 20} MiB")
    try:
        data = json.loads(message)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise ValueError("it was not a JSON object")
    return data


def pack_event(event: Event, masking: MaskingPolicy) -> tuple[dict[str, Any], int]:
    """Its tracing dict, and what that leaves out: the flags of its span, and what an exception's causes tell."""
    span = event.span
    flags = span._trace_flags | (_HAS_REMOTE_PARENT if span.has_remote_parent else 0) if span else SAMPLED
    if isinstance(event, EndSpanEvent) and was_rejected(event):
        flags |= _WAS_REJECTED
    return event.to_tracing_info(masking=masking), flags


def unpack_event(info: Any, flags: Any) -> Event:
    event = from_tracing_info(info)
    if flags != SAMPLED and event.span:
        span = event.span._with(sampled=bool(flags & SAMPLED), has_remote_parent=bool(flags & _HAS_REMOTE_PARENT))
        span.__dict__["_random_flag"] = flags & 0xFF & ~SAMPLED
        object.__setattr__(event, "span", span)
        if flags & _WAS_REJECTED and isinstance(event, EndSpanEvent) and event.exception:
            vars(event.exception)["_was_rejected"] = True
    return event


def pack_refusal(stop: RunStopped, masking: MaskingPolicy) -> dict[str, Any]:
    """As its nearest bundled class. The amounts of a limit are public, and the text of any other is content."""
    name = next(name for name, cls in _REFUSALS.items() if isinstance(stop, cls))
    arguments: list[Any] = [masking.apply(str(stop), "exception.message")]
    if isinstance(stop, BudgetExceeded):
        amounts = (stop.limit, stop.allowed, stop.spent, stop.temporary, stop.estimate)
        arguments = [{"decimal": str(each)} if isinstance(each, Decimal) else each for each in amounts]
    if isinstance(stop, QuotaExceeded):
        arguments += [stop.key, stop.resets_at and {"time": stop.resets_at.isoformat()}]
    return {"class": name, "arguments": arguments, "stopped_by": stop._stopped_by}


def unpack_refusal(packed: Any) -> RunStopped:
    def revive(value: Any) -> Any:
        if isinstance(value, dict):
            return Decimal(value["decimal"]) if "decimal" in value else datetime.fromisoformat(value["time"])
        return value

    try:
        stop = _REFUSALS[packed["class"]](*map(revive, packed["arguments"]))
        if stop._stopped_by != packed["stopped_by"]:
            stop._foreign_class = str(packed["stopped_by"])
    except (LookupError, TypeError, ValueError, ArithmeticError):  # from another release, say; it is still a refusal
        return RunStopped("a guard has stopped the run")
    return stop
