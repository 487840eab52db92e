"""Links a request to the earlier call whose reply it carries.

An agent sends its whole history with every call. So the link tells which messages are new, and which of the tools that
the earlier reply asked for have run. A *turn* is one call of a conversation, and each block has a table of its turns.
"""

import json
import operator
import re
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import compress, count, takewhile
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from eventbus._core import sources
from eventbus._core.binding import longest_lived
from eventbus._core.scope import NO_SCOPE, Scope
from eventbus._core.span import Span
from eventbus._records.bundled import trusted
from eventbus._spans import sizes
from eventbus._spans.block import Actor
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock
from eventbus._support.log import warn_unreadable
from eventbus.events import LlmCompletion, Message, Prompt, Tool, ToolExecutionStartEvent, ToolRequest

# How many turns a block remembers: those that no request has continued yet, and those kept for a retry or a branch.
_OPEN_TURNS, _CONTINUED_TURNS = 2000, 200
# Turns are linked by digests. Messages are kept only to spare work on them, and up to this many bytes.
_KEPT_BYTES, _BYTES_OF_AN_IMAGE = 32 * 2**20, 2**20
# A request may end with replies that no model gave, such as the opening words of the next one.
_REPLIES_TRIED = 4
# A text of this length tells its reply from all others, as an id would.
_DISTINCT_TEXT = 80
_PARTS = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_PARTS |= {"assistant": "assistant", "ai": "assistant", "tool": "tool", "function": "tool"}
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_UNKNOWN_TOOL = Tool("unknown")
_PART, _DIGEST, _ESTIMATE, _MEDIA = map(operator.attrgetter, ("part", "digest", "estimate", "media"))
_lock = new_lock()
# The conversation of this context's last call, which tells apart agents that ask for the same tool at once.
_latest: ContextVar[Actor | None] = ContextVar("eventbus.conversation", default=None)

#: A message that the wire has parsed cannot change, so it has a set under this name, of the searches that it passed.
PASSED_SEARCHES = "_passed_searches"
#: The names of tools that open a span of their own when they run, each with the function or client that will.
spanned_tools: "WeakValueDictionary[str, Any]" = WeakValueDictionary()


class _Facts(NamedTuple):
    """Worked out once for each message."""

    part: str
    #: Equal for messages that a provider would read alike, whatever their ids and cache markers.
    digest: int
    text: int
    media: int
    estimate: int
    asks_for_cache: bool


def _facts(message: Message) -> _Facts:
    if (facts := message.__dict__.get("_facts")) is None:
        part = "tool" if message.tool_result else _PARTS.get(message.role, "other")
        content, requests = message.content, message.tool_requests
        if type(content) is str and content.isascii() and not (requests or message.tool_result):  # as most are
            values = part, hash((part, content)), len(content), 0, len(content), False
        else:
            size = sizes.message_size(message)
            text = content if type(content) is str else "".join(map(_text_of_part, content))
            digest = hash((part, text, *map(_digest_of_call, requests)))
            values = part, digest, size.text, size.media, size.estimate, size.asks_for_cache
        facts = message.__dict__["_facts"] = tuple.__new__(_Facts, values)
    return facts


def _text_of_part(part: object) -> str:
    if not isinstance(part, Mapping):
        return part if isinstance(part, str) else type(part).__name__
    if isinstance(text := part.get("text"), str):
        return text
    rest = {key: value for key, value in part.items() if key not in sizes.CACHE_KEYS}
    return _as_text(rest) if rest else ""


_encode = json.JSONEncoder(sort_keys=True, default=lambda value: type(value).__name__).encode


def _as_text(value: Mapping[str, Any]) -> str:
    try:
        return _encode(dict(value))
    except (TypeError, ValueError, RecursionError):  # keys of several kinds, or a circle
        return ""


def _digest_of_call(request: ToolRequest) -> int:
    return hash((request.name, _as_text(request.args)))


def _keys_of_reply(messages: Sequence[Message], before: int | None) -> list[tuple[object, ...]]:
    """A request carries a reply if two of three things match: its id, what it says, and the message before it.

    One alone would not do. Servers reuse ids, and a prompt's example may say "yes" as an earlier reply did.
    """
    keys: list[tuple[object, ...]] = []
    text = ""
    for message in messages:
        text += str(message)
        for request in message.tool_requests:
            its_id, digest = (request.tool_request_id, request.name), _digest_of_call(request)
            keys += ("after", before, digest), ("with id", its_id, digest), ("after", before, its_id)
    if text := text.strip():
        keys.append(("after", before, hash(text)))
        if len(text) >= _DISTINCT_TEXT:
            keys.append(("distinct", hash(text)))
    return keys


def _last_replies(messages: Sequence[Message]) -> Iterator[tuple[int, int]]:
    """The bounds of a prompt's last replies, latest first. Some formats make several messages of one reply."""
    end = len(messages)
    for _ in range(_REPLIES_TRIED):
        while end and _facts(messages[end - 1]).part != "assistant":
            end -= 1
        start = end
        while start and _facts(messages[start - 1]).part == "assistant":
            start -= 1
        if start == end:
            return
        yield start, end
        end = start


def _answers(messages: Sequence[Message], start: int, asked: list[ToolRequest]) -> dict[int, ToolRequest]:
    """By its place, the call that each tool's result from `start` on answers: by id, or else in their order."""
    answers, is_in_reply = {}, False
    for at in range(start, len(messages)):
        message = messages[at]
        part = _facts(message).part
        if part == "assistant":
            asked = [*(asked if is_in_reply else ()), *message.tool_requests]
        elif part == "tool" and asked:
            its_id = message.tool_result and message.tool_result.tool_request_id
            answers[at] = asked.pop(next((n for n, each in enumerate(asked) if each.tool_request_id == its_id), 0))
        is_in_reply = part == "assistant"
    return answers


def _is_same(one: Message, other: Message) -> bool:
    return (
        one.content == other.content
        and (type(one), one.role, one.extra) == (type(other), other.role, other.extra)
        and (one.tool_requests, one.tool_result) == (other.tool_requests, other.tool_result)
    )


def common_length(one: Iterable[object], other: Iterable[object]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def offered_tool(name: str, tools: Sequence[Tool]) -> Tool:
    """The tool that a reply names. A tool's name is public, so one that the model made up must not become it."""
    if not tools:  # the provider may keep the definitions
        return Tool(name) if _PLAIN_NAME.fullmatch(name) else _UNKNOWN_TOOL
    return next((tool for tool in tools if tool.name == name), _UNKNOWN_TOOL)


class EveryTool:
    def __contains__(self, name: object) -> bool:
        return True


class AskedTool:
    """A tool call in a reply."""

    #: Whether a span has stood for it, or is sure to.
    has_span = False
    is_judged = False

    def __init__(self, request: ToolRequest, tool: Tool, conversation: Actor) -> None:
        self.request, self.tool, self.conversation = request, tool, conversation
        self.digest = _digest_of_call(request)
        #: The ids of the guards that have had it confirmed, so that they do not ask again at its span.
        self.confirmed_by: set[int] = set()


def _likest(calls: Iterable[AskedTool], request: ToolRequest) -> AskedTool | None:
    """A function under `@traced` has no id for its call, and an MCP client may know the tool by another name."""
    digest, latest = _digest_of_call(request), _latest.get()
    best, best_likeness = None, (False, False, False, True)
    for asked in calls:
        ours = asked.request
        has_the_name = ours.name == request.name
        has_the_arguments = asked.digest == digest if has_the_name else bool(ours.args) and ours.args == request.args
        has_the_id = ours.tool_request_id == request.tool_request_id
        likeness = has_the_id and has_the_name, has_the_name, has_the_arguments, asked.conversation is latest
        if likeness > best_likeness:
            best, best_likeness = asked, likeness
            if all(likeness):
                break
    return best


class Turn:
    """One model call: what its start says of its place in a conversation, and what later requests need of it."""

    is_continued = False
    _facts: list[_Facts]
    #: The tools that the framework which made this call will open spans for.
    spanned: Container[str] = ()

    def __init__(self, span: Span, model_id: str, prompt: Prompt, scope: Scope | None, previous_id: object) -> None:
        """With no `scope` it is linked to nothing.

        `previous_id` is that of an earlier response, or True, if the provider keeps a part of the history.
        """
        self.span, self.model_id, self.prompt = span, model_id, prompt
        self.conversation = Actor()
        self.asked: list[AskedTool] = []
        self.keys: list[object] = []
        #: The tools that this request has answered for the first time, each with its result's message.
        self.answered: list[tuple[AskedTool, Message]] = []
        #: When the conversation's last reply came, by the wall clock and by the monotonic one.
        self.replied_at = 0, 0
        self.tools, self.messages = prompt.tools, prompt.messages
        self._scope = scope or NO_SCOPE
        holders = longest_lived(self._scope.live_blocks()[::-1])
        self._tables: list[Conversations] = [block.conversations for block in holders if block.conversations]
        try:
            with _lock:  # or two agents that are alike could both continue one call
                self.fields = self._link(previous_id)
        except Exception as error:  # the content is the application's, and may not even be comparable
            warn_unreadable("a prompt's history", error)
            self.fields, self._facts, self._size, self.tools_size = {"prompt": prompt}, [], 0, 0
        if scope:
            _latest.set(self.conversation)

    def _link(self, previous_id: object) -> dict[str, Any]:
        """Find the earlier turn, and return the fields of the start event."""
        earlier, reply_at = self._find_earlier(previous_id) if self._tables else (None, None)
        facts = self._facts = self._share(earlier) if earlier else list(map(_facts, self.messages))
        alike = earlier if earlier and earlier.tools is self.tools else None
        self.tools_size = alike.tools_size if alike else sizes.tools_size(self.tools)
        fields: dict[str, Any] = {"tools_size": self.tools_size or None}
        kept = start = 0
        asked: list[ToolRequest] = []
        if earlier:
            kept = self._kept_from(earlier)
            fields.update(continues=earlier.span.span_id, differs_in=self._difference(earlier, kept, reply_at))
            if reply_at is None:  # the provider keeps the history, so only the instructions come again
                kept = common_length(map(_PART, facts), ["system"] * kept)
                asked = [each.request for each in earlier.asked]
            else:
                fields["kept_messages"] = kept
                start = kept if kept == len(earlier._facts) else 0
        answers = _answers(self.messages, start, asked) if "tool" in map(_PART, facts[start:]) else {}
        # A size that is None stands for history which the provider keeps, and which this block has not heard.
        parts: list[tuple[str, int | None, int]] = [("other", None, 0)] if previous_id and not earlier else []
        for at in range(kept, len(facts)):
            part, _, text, media, _, asks_for_cache = facts[at]
            if part == "tool":
                tool = offered_tool(answers[at].name, self.tools) if at in answers else _UNKNOWN_TOOL
                part = "other" if tool is _UNKNOWN_TOOL else f"tool:{tool.name}"
            parts.append((part, text, media))
            if asks_for_cache:
                fields["asks_for_cache"] = True
        if earlier:
            self._continue(earlier, {at: answers[at] for at in answers if start or at > (reply_at or -1)})
        else:
            # A client that tries again, and a framework that begins its task again, send the same first prompt.
            opening = self.conversation.opening = hash(tuple(map(_DIGEST, facts)))
            for table in self._tables:
                self.conversation = table.stopped.get(opening, self.conversation)
        self._size = sum(map(_ESTIMATE, facts))
        fields["input_size"] = self._size + self.tools_size + sizes.size_beside_parts(self.prompt)
        fields["prompt"], fields["new_parts"] = self.prompt, tuple(parts)
        return fields

    def _find_earlier(self, previous_id: object) -> "tuple[Turn | None, int | None]":
        """Also gives the place of the reply that this request carries, which is None if the provider keeps it."""
        if isinstance(previous_id, str) and (earlier := self._best([("response", previous_id)])):
            return earlier, None
        start = None
        for start, end in _last_replies(self.messages):
            before = _facts(self.messages[start - 1]).digest if start else None
            if earlier := self._best(_keys_of_reply(self.messages[start:end], before), end - 1):
                return earlier, start
        if start is not None:
            return None, None
        results = filter(None, map(operator.attrgetter("tool_result"), self.messages))
        return self._best([("answered", result.tool_request_id) for result in results]), None

    def _best(self, keys: Sequence[object], reply_at: int = 0) -> "Turn | None":
        """Of several, the one that shares most of the history before the reply, and that is not yet another agent's."""
        found: dict[Turn, None] = {}
        for table in self._tables:
            for key in keys:
                found.update(table.by_key.get(key, ()))
        if len(found) < 2:
            return next(iter(found), None)
        self._facts, parent = list(map(_facts, self.messages[:reply_at])), self.span.parent_span_id

        def fit(turn: Turn) -> tuple[int, ...]:
            is_beside = turn.span.parent_span_id == parent
            is_ours = turn.conversation is _latest.get()
            return self._kept_from(turn), len(turn._facts) <= reply_at, is_beside, is_ours, not turn.is_continued

        return max(found, key=fit)

    def _share(self, earlier: "Turn") -> list[_Facts]:
        """Use the earlier turn's objects where ours are equal, so that listeners can know them again."""
        theirs, messages = earlier.messages, list(self.messages)
        # The wire's own messages stay, since it will give the same ones with the next request.
        differing = list(compress(count(), map(operator.is_not, messages, theirs)))
        facts = earlier._facts[: min(len(messages), len(theirs))]
        for at in differing:
            if PASSED_SEARCHES not in vars(messages[at]) and _is_same(messages[at], theirs[at]):
                messages[at] = theirs[at]
            facts[at] = _facts(messages[at])
        self.messages, self.tools = tuple(messages), earlier.tools if self.tools == earlier.tools else self.tools
        if type(self.prompt) is Prompt:
            self.prompt = trusted(Prompt, self.prompt.__dict__ | {"messages": self.messages, "tools": self.tools})
        return facts + list(map(_facts, messages[len(facts) :]))

    def _kept_from(self, earlier: "Turn") -> int:
        return common_length(map(_DIGEST, self._facts), map(_DIGEST, earlier._facts))

    def _difference(self, earlier: "Turn", kept: int, reply_at: int | None) -> str | None:
        """Where this prompt first differs from the earlier one, in the order in which a provider's cache reads it."""
        if self.model_id != earlier.model_id:
            return "model"
        if self.tools is not earlier.tools:
            return "tools"
        if reply_at is not None and kept == len(earlier._facts):
            return None
        if any(each.part == "system" for turn in (self, earlier) for each in turn._facts[kept : kept + 1]):
            return "system"
        return None if reply_at is None else "history"

    def _continue(self, earlier: "Turn", answers: dict[int, ToolRequest]) -> None:
        self.conversation, self.replied_at = earlier.conversation, earlier.replied_at
        if self.span.parent_span_id is None:
            self.span.__dict__.update(trace_id=earlier.span.trace_id, sampled=earlier.span.sampled)
        unpaired = list(earlier.asked)
        for at, request in answers.items():
            if asked := _likest(unpaired, request):
                unpaired.remove(asked)
                if not (asked.has_span or asked.request.name in earlier.spanned):
                    self.answered.append((asked, self.messages[at]))
                asked.has_span = True
        self.conversation.is_continued = True
        earlier._table.note_continued(earlier)

    def note_reply(self, reply: LlmCompletion) -> None:
        """The wire and a framework may each give their reading of it."""
        before = self._facts[-1].digest if self._facts else None
        keys: list[object] = [("response", reply.response_id)] if reply.response_id else []
        requests: list[ToolRequest] = []
        for message in (reply.message, *reply.alternatives):
            keys += _keys_of_reply((message,), before)
            requests += message.tool_requests
        self.replied_at = sources.wall_ns(), sources.monotonic_ns()
        with _lock:
            if requests:
                keys += [("answered", request.tool_request_id) for request in requests]
                self.asked = self.asked or [
                    AskedTool(each, offered_tool(each.name, self.tools), self.conversation) for each in requests
                ]
            if keys and (table := table_of(self._scope)):
                self._table = table
                table.add(self, keys, self._size + _BYTES_OF_AN_IMAGE * sum(map(_MEDIA, self._facts)))

    def forget_request(self) -> None:
        """Call this once the start is recorded, so that the table does not keep the prompt."""
        self.answered, self._tables, self.fields = [], [], {}
        del self.prompt


class Conversations:
    """One block's turns. Callers hold the lock."""

    #: What the wire remembers of the requests' bytes.
    parsed: Any = None

    def __init__(self) -> None:
        self.by_key: dict[object, dict[Turn, None]] = {}
        self._open: Bounded[Turn] = Bounded(limit=_OPEN_TURNS)
        self._continued: Bounded[Turn] = Bounded(limit=_CONTINUED_TURNS)
        #: The turns that still have their messages, with the bytes of those.
        self._weights: OrderedDict[Turn, int] = OrderedDict()
        self._weight = 0
        #: The tool calls that no span has stood for yet.
        self._waiting: dict[AskedTool, None] = {}
        #: The stopped conversations, by the digest of their first prompt.
        self.stopped: Bounded[Actor] = Bounded(limit=_CONTINUED_TURNS)

    def add(self, turn: Turn, keys: list[object], weight: int) -> None:
        turn.keys += keys
        for key in keys:
            self.by_key.setdefault(key, {})[turn] = None
        if turn.is_continued:
            return
        self._waiting |= {asked: None for asked in turn.asked if not asked.has_span}
        self._forget(self._open.add(turn, turn))
        self._weight += weight - self._weights.get(turn, 0)
        self._weights[turn] = weight
        while self._weight > _KEPT_BYTES and len(self._weights) > 1:
            self._drop_messages(next(iter(self._weights)))

    def note_continued(self, turn: Turn) -> None:
        turn.is_continued = True
        self._stop_waiting(turn)
        if self._open.pop(turn, None):
            self._forget(self._continued.add(turn, turn))

    def _stop_waiting(self, turn: Turn) -> None:
        self._drop_messages(turn)
        for asked in turn.asked:
            self._waiting.pop(asked, None)

    def _drop_messages(self, turn: Turn) -> None:
        self._weight -= self._weights.pop(turn, 0)
        turn.messages = ()

    def _forget(self, turn: Turn | None) -> None:
        if turn:
            self._stop_waiting(turn)
            for key in set(turn.keys):
                self.by_key.get(key, {}).pop(turn, None)
                if not self.by_key.get(key):
                    self.by_key.pop(key, None)

    def claim(self, start: ToolExecutionStartEvent) -> bool:
        """A tool is starting. Find the call in a reply that it stands for, which then needs no inferred span."""
        if not self._waiting:
            return False
        with _lock:
            if (asked := _likest(list(self._waiting), start.tool_request)) is None:
                return False
            asked.has_span = True
            self._waiting.pop(asked, None)
        if asked.confirmed_by and asked.digest == _digest_of_call(start.tool_request):
            start.__dict__["_confirmed_by"] = asked.confirmed_by
        if start.owns_span and start.span:
            start.span.__dict__["_conversation"] = asked.conversation
        return True


def table_of(scope: Scope) -> Conversations | None:
    """The table of the innermost open block. Its calls are hidden from other blocks inside the same outer one."""
    for block in longest_lived(scope.live_blocks()[::-1]):  # bound work shares its block's table
        if block.is_open:
            with _lock:
                block.conversations = table = block.conversations or Conversations()
            return table
    return None
