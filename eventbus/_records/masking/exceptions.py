"""What a tracing dict says about an exception, and the stand-in that comes back from one."""

import contextlib
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from eventbus._records.masking.policy import exception_text

_MAX_FRAMES = 64
_MAX_RELATED = 64
_MAX_CAUSES = 8
# The HTTP clients' errors share no base class, so they are known by name.
_NEVER_SENT = frozenset(
    "ClientConnectorDNSError ClientConnectorError ConnectError ConnectTimeout ConnectTimeoutError "
    "ConnectionRefusedError ConnectionTimeoutError EndpointConnectionError NameResolutionError NewConnectionError "
    "PoolTimeout gaierror".split()
)
_LOST_ON_THE_WAY = frozenset(
    "ChunkedEncodingError ClientPayloadError ConnectionClosedError ConnectionResetError IncompleteReadError "
    "ProtocolError ReadError RemoteProtocolError ReplyCutOffError ServerDisconnectedError".split()
)


class RecordedError(Exception):
    """Stands in for an exception that was read from a tracing dict."""

    def __init__(
        self,
        type_name: str,
        message: str = "",
        traceback: str = "",
        frames: Sequence[dict[str, Any]] = (),
        status_code: int | None = None,
        is_timeout: bool = False,
    ) -> None:
        super().__init__(type_name, message)
        self.type_name = type_name
        self.message = message
        self.traceback = traceback
        self.frames = list(frames)
        self.status_code = status_code
        self.is_timeout = is_timeout

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"RecordedError({self.type_name!r})"


def type_name(error: BaseException) -> str:
    return error.type_name if isinstance(error, RecordedError) else type(error).__name__


def status_code(error: BaseException) -> int | None:
    """The HTTP status, wherever the common clients keep it."""
    with contextlib.suppress(Exception):  # a property of the application's own class may fail
        for holder in (error, getattr(error, "response", None)):
            for attribute in ("status_code", "status"):
                status = getattr(holder, attribute, None)
                if isinstance(status, int) and 100 <= status <= 599:
                    return int(status)
    return None


def is_timeout(error: BaseException) -> bool:
    if isinstance(error, RecordedError):
        return error.is_timeout
    # By name, because the HTTP clients' and SDKs' timeouts share no base class.
    return any("Timeout" in base.__name__ for base in type(error).__mro__)


def is_rejection(error: BaseException | None) -> bool:
    """Whether a request is known to be free: the provider turned it down, or never got it."""
    # An exception that has lost its causes, as a worker's has, is marked instead.
    return any(
        (status_code(each) or 0) >= 400 or type_name(each) in _NEVER_SENT or "_was_rejected" in vars(each)
        for each in _causes(error)
    )


def was_abandoned(error: BaseException | None) -> bool:
    """Whether a request timed out or lost its connection. Its provider may then go on with it, and bill it."""
    causes = list(_causes(error))
    is_lost = any(
        is_timeout(each) or type_name(each) in _LOST_ON_THE_WAY or "_was_abandoned" in vars(each) for each in causes
    )
    return is_lost and not is_rejection(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those behind it. requests passes the cause as an argument, and urllib3 as the `reason`."""
    for _ in range(_MAX_CAUSES):
        if not isinstance(error, BaseException):
            return
        yield error
        error = error.__cause__ or vars(error).get("reason") or next(iter(error.args), None)


def frames(error: BaseException) -> list[dict[str, Any]]:
    """The innermost frames, without source text or variables."""
    if isinstance(error, RecordedError) and error.__traceback__ is None:
        return error.frames
    return [
        {"file": frame.f_code.co_filename, "line": line, "function": frame.f_code.co_name}
        for frame, line in deque(traceback.walk_tb(error.__traceback__), maxlen=_MAX_FRAMES)
    ]


def traceback_text(error: BaseException) -> str:
    if isinstance(error, RecordedError) and error.__traceback__ is None:
        return error.traceback
    return "".join(_paragraphs(error, set()))


def _paragraphs(error: BaseException, seen: set[int]) -> Iterator[str]:
    """Like `traceback.format_exception`, which has no bound on the chain or on the text's cost."""
    if id(error) in seen:
        return
    seen.add(id(error))
    if len(seen) > _MAX_RELATED:
        yield "[TRUNCATED: more related exceptions]\n"
        return
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None and id(earlier) not in seen:
        yield from _paragraphs(earlier, seen)
        yield "\nThat caused:\n\n" if earlier is error.__cause__ else "\nWhile that was being handled:\n\n"
    if error.__traceback__:
        yield "Traceback (most recent call last):\n"
        yield from traceback.format_tb(error.__traceback__, limit=-_MAX_FRAMES)
    yield f"{type_name(error)}: {exception_text(error)}\n"
    yield from (f"{note}\n" for note in getattr(error, "__notes__", ()) if isinstance(note, str))
    if isinstance(error, BaseExceptionGroup):
        for number, member in enumerate(error.exceptions, 1):
            if len(seen) > _MAX_RELATED:
                break
            yield f"\nMember {number} of {len(error.exceptions)}:\n"
            yield from _paragraphs(member, seen)
