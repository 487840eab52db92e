"""What passes between a job and its home. All of it is JSON, and none of it names code to import or run.

A `Ticket` leads a job to its home. The job sends a `Batch` of `Item`s, and home answers with `News`.
"""

import base64
import json
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias, TypedDict

from eventbus import MASK, EndSpanEvent, Event, MaskingPolicy, RunCancelled, RunStopped, Span, from_tracing_info
from eventbus._core.errors import LoopDetected, SecretFound, ToolDenied
from eventbus._core.span import SAMPLED
from eventbus._records.masking.exceptions import is_rejection
from eventbus._spend.limits import BudgetExceeded, QuotaExceeded
from eventbus._support.encoding import to_json, to_json_text

EVENT = "event"  # an event, which needs no answer
START = "start"  # a start, which home's guards admit or refuse
READMIT = "readmit"  # a start that a request has joined, for the guards to estimate afresh
JUDGE = "judge"  # a tool call in a reply, which home's guards admit or refuse
CHECK = "check"  # the job has called `check_guards`
HELLO = "hello"  # the job's first item, which home answers with the classes that it wants
SYNC = "sync"  # the job waits for home to catch up; its data says whether the job is in the middle of its work
EXPECT = "expect"  # the name of a job that this one has sent, and which home must hear too
FORGET = "forget"  # the name of an expected job that could not be sent after all
RAISED = "raised"  # the name under which a queue will raise the job's reported exception again
BYE = "bye"  # the job's last item; its data says whether the job waits for an answer

MAX_EVENT_BYTES = 16 << 20
MAX_MESSAGE_BYTES = MAX_EVENT_BYTES + (2 << 20)
#: How long a job waits for a home that shows no sign of life.
PATIENCE_SECONDS = 5.0
#: How often a home with guards tells a job that waits for it to keep waiting.
PULSE_SECONDS = 0.5

_MAX_SECRETS = 1000
_MAX_ITEM_NUMBER = 1 << 53
_HAS_REMOTE_PARENT, _WAS_REJECTED = 0x100, 0x200
_AMOUNTS = ("limit", "allowed", "spent", "temporary", "estimate")
# Subclasses before their bases, each with the attributes that are its arguments. With none, it takes its text.
_REFUSALS: dict[type[RunStopped], tuple[str, ...]] = {
    QuotaExceeded: (*_AMOUNTS, "key", "resets_at", "unknown", "_advice"),
    BudgetExceeded: (*_AMOUNTS, "unknown", "_advice"),
    ToolDenied: ("tool", "reason", "stops_run"),
    LoopDetected: ("tool", "repeats", "length"),
    SecretFound: ("kind", "place"),
    RunCancelled: (),
    RunStopped: (),
}
#: What `pack_refusal` gives.
Refusal: TypeAlias = dict[str, Any]


class BadMessageError(ValueError):
    """Its text never quotes the message."""


class Item(NamedTuple):
    kind: str
    data: Any = None
    #: For an event, what `pack_event` gives beside its tracing dict.
    flags: int = 0
    #: For a start, the id of the task or thread that makes it, if that can wait. For a tool call, whether it is forced.
    detail: Any = None

    def to_text(self) -> str:
        return to_json_text(self)


class Batch(NamedTuple):
    #: The path of secrets in the job's ticket.
    ticket: str
    #: The random id that the job has given itself.
    job: str
    #: The number of the first item. A job numbers its items from 0.
    first: int
    items: list[Any]
    #: The message's length in bytes, which is not sent.
    size: int
    #: The name in the job's ticket, if home expects the job.
    name: str | None

    @classmethod
    def from_bytes(cls, message: bytes) -> "Batch":
        """Raises `BadMessageError`."""
        match data := decode(message):
            case {"ticket": str(ticket), "job": str(job), "first": int(first), "items": list(items)}:
                if job.isascii() and 0 < len(job) <= 64 and 0 <= first < _MAX_ITEM_NUMBER:
                    return cls(ticket, job, first, items, len(message), _name_in(data))
        raise BadMessageError("it was not a job's batch of numbered items")


class News(TypedDict, total=False):
    #: How many of the job's items home has heard.
    heard: int
    #: The event classes that home's listeners want, and those that its guards must be asked about.
    wants: dict[str, str]
    asks: dict[str, str]
    #: No listener at home wants more than the first chunk of a model span.
    first_chunk_only: bool
    #: A guard at home wants to see the tool calls in a reply.
    judges_tools: bool
    #: These two are about the last item heard. With neither, it has been admitted.
    refused: Refusal
    is_undecided: bool
    #: The number of an item that was undecided, and its answer.
    decided: tuple[int, Refusal | None]
    #: The refusal of a guard that has tripped. It applies to every later start.
    stop: Refusal
    #: Home is slow but alive, and has guards that the job must not go on without.
    keep_waiting: bool
    #: The ticket's blocks have ended, so home hears no more.
    lapsed: bool


def secrets_in(path: str) -> list[str]:
    """A ticket's secrets for one home, innermost first. The first that is still known applies."""
    return path.split(".", _MAX_SECRETS)


def _name_in(data: dict[str, Any]) -> str | None:
    return name[:256] if isinstance(name := data.get("name"), str) else None


def decode(message: bytes) -> Any:
    """Raises `BadMessageError`."""
    if len(message) > MAX_MESSAGE_BYTES:
        raise BadMessageError(f"it was larger than {MAX_MESSAGE_BYTES >> 20} MiB")
    try:
        data = json.loads(message)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise BadMessageError("it was not a JSON object")
    return data


def pack_event(event: Event, masking: MaskingPolicy) -> tuple[dict[str, Any], int]:
    """The event's tracing dict, and flags for what that omits: its span's trace flags, and a provider's rejection."""
    span = event.span
    flags = span._trace_flags | (_HAS_REMOTE_PARENT if span.has_remote_parent else 0) if span else SAMPLED
    if isinstance(event, EndSpanEvent) and is_rejection(event.exception):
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


def pack_refusal(stop: RunStopped, masking: MaskingPolicy, *, stops_chunks: bool = False) -> Refusal:
    """A refusal travels as its nearest bundled class. Amounts, names and kinds are public; other text is masked."""

    def pack(name: str) -> object:
        value = getattr(stop, name)
        if name == "reason":
            reason = masking.apply(value, "exception.message")
            return ToolDenied._NOT_ALLOWED if reason == MASK else reason
        if isinstance(value, datetime):
            return {"time": value.isoformat()}
        return {"decimal": str(value)} if isinstance(value, Decimal) else value

    cls = next(cls for cls in _REFUSALS if isinstance(stop, cls))
    arguments = list(map(pack, _REFUSALS[cls])) or [masking.apply(str(stop), "exception.message")]
    return {"class": cls.__name__, "arguments": arguments, "stopped_by": stop._stopped_by, "stops_chunks": stops_chunks}


def unpack_refusal(packed: Refusal) -> RunStopped:
    def revive(value: Any) -> Any:
        if isinstance(value, dict):
            return Decimal(value["decimal"]) if "decimal" in value else datetime.fromisoformat(value["time"])
        return value

    stop = {cls.__name__: cls for cls in _REFUSALS}[packed["class"]](*map(revive, packed["arguments"]))
    if stop._stopped_by != packed["stopped_by"]:
        stop._foreign_class = packed["stopped_by"]
    return stop


_PREFIX = "eventbus1."
_MAX_CHARACTERS = 1 << 17
MAX_DESTINATIONS = 16


class Destination(NamedTuple):
    """A home that a job reports to."""

    #: "local" or "redis".
    transport: str
    #: The process that issued the invitation: its socket's path, or its name in Redis.
    home: str
    #: An invitation's path.
    secret: str


class Ticket(NamedTuple):
    """Where to report, and under which span. Its text is safe in a header, a command line or the environment."""

    destinations: list[Destination]
    span: Span | None
    #: The operation and the id of a model span at home that may stand for the job's first request.
    model_span: tuple[str, str] | None
    #: The name by which home expects the job, if it does.
    name: str | None

    def to_text(self, masking: MaskingPolicy) -> str:
        span = self.span and pack_event(Event(span=self.span, event_id="", timestamp=0), masking)
        data = {"to": self.destinations, "span": span, "model_span": self.model_span, "name": self.name}
        return _PREFIX + base64.urlsafe_b64encode(to_json(data)).decode()

    @classmethod
    def from_text(cls, text: Any) -> "Ticket":
        """Raises `ValueError`, whose text does not quote the ticket."""
        try:
            text = (text.decode() if isinstance(text, bytes) else text).strip()
            if len(text) <= _MAX_CHARACTERS and text.startswith(_PREFIX):
                data = decode(base64.urlsafe_b64decode(text.removeprefix(_PREFIX)))
                destinations = [Destination(*map(str, each[:3])) for each in data["to"][:MAX_DESTINATIONS]]
                if destinations:
                    span = unpack_event(*data["span"][:2]).span if data["span"] else None
                    seat = (str(offered[0]), str(offered[1])) if (offered := data.get("model_span")) else None
                    return cls(destinations, span, seat, _name_in(data))
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        raise ValueError("its ticket is malformed")
