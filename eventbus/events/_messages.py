"""Messages, and the events of a message being added or streamed."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeAlias

import attrs

from eventbus._core.event import Event
from eventbus._records.annotations import FRAGMENT, SPARSE, Accepts, Convert, Public, wrong_type
from eventbus._records.bundled import bundled, trusted
from eventbus._records.masking.policy import MASK
from eventbus._records.record import Payload
from eventbus.events._tools import ToolRequest, ToolResult

_ROLES = ("system", "developer", "user", "human", "assistant", "ai", "tool")


def _as_content(value: object) -> str | list[Any]:
    if value is None or isinstance(value, str):
        return "" if value is None else value
    if isinstance(value, list | tuple):
        return list(value)
    raise wrong_type("text or a list of parts", value)


@bundled
class Message(Payload):
    """`content` is text or a provider's list of parts. `extra` holds a role/content dict's other keys."""

    content: Annotated[str | list[Any], Convert(_as_content)]
    role: Public[str] = "user"
    tool_requests: Accepts[tuple[ToolRequest, ...]] = attrs.field(default=())
    tool_result: Annotated[ToolResult | None, SPARSE] = None
    extra: Annotated[Mapping[str, Any] | None, SPARSE] = None

    _traced_whole: ClassVar[bool] = True

    @classmethod
    def _coerce(cls, value: Any) -> Self:
        """Also reads a (role, content) pair."""
        if type(value) is dict and len(value) == 2 and type(value.get("role")) is type(value.get("content")) is str:
            return trusted(cls, value.copy()) if cls is Message else cls(**value)  # by far the most common
        if type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] in _ROLES:
            return cls(value[1], value[0])
        return super()._coerce(value)

    @classmethod
    def _from_mapping(cls, fields: Mapping[str, Any]) -> Self:
        """Also reads OpenAI's `tool_calls` and `tool_call_id`."""
        if "role" not in fields and "content" not in fields:
            raise TypeError("a dict that stands for a message needs 'role' or 'content'")
        rest = dict(fields)
        content, role = rest.pop("content", ""), rest.pop("role", "user")
        requests = rest.pop("tool_requests", None) or rest.pop("tool_calls", None) or ()
        result = rest.pop("tool_result", None)
        if "tool_call_id" in rest:
            result = ToolResult(content, rest.pop("tool_call_id"))
        return cls(content, role, requests, result, rest or None)

    def __str__(self) -> str:
        if isinstance(self.content, str):
            return self.content
        texts = (part.get("text") if isinstance(part, Mapping) else part for part in self.content)
        return "".join(text for text in texts if isinstance(text, str))


def text_of(messages: Sequence[Message]) -> str:
    return MASK if isinstance(messages, str) else "\n".join(map(str, messages))


MessagesField: TypeAlias = Accepts[tuple[Message, ...]]


@bundled
class ConversationMessageAddedEvent(Event):
    """A message joined the conversation. `streamed` says that its chunks were already recorded."""

    message: Accepts[Message]
    streamed: Public[bool] = False


@bundled
class ConversationMessageStreamStartedEvent(Event):
    """A message is about to arrive in chunks."""

    message: Accepts[Message]


@bundled
class ConversationMessageStreamChunkEvent(Event):
    """The next piece of a message's text."""

    chunk: Annotated[str, FRAGMENT]

    _refusable: ClassVar[bool] = True


@bundled
class ConversationMessageStreamEndedEvent(Event):
    """A streamed message is complete."""

    message: Accepts[Message]
