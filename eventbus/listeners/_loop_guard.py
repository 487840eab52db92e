"""Stops an agent that repeats itself and gets nowhere."""

import json
import re
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import eventbus as bus
from eventbus._core.errors import LoopDetected
from eventbus._records.masking.policy import MAY_BE_MASKED, Withheld
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock
from eventbus.listeners._guard import Guard, is_hidden, name_test

_LONGEST_CYCLE = 4
_MAX_CALLS_IN_A_TURN = 256
_RUNS = (bus.AgentExecutionStartedEvent, bus.FlowExecutionStartedEvent)
_SCALARS = frozenset({str, int, float, bool, type(None)})
# What JSON data has in place of a value that was cut short, or of an object that does not show its state.
_OPAQUE = re.compile(r'\[TRUNCATED: |\[UNREADABLE: |"<[^"<>]*+>"| at 0x[0-9a-fA-F]+>')
_MASKED = "LoopGuard cannot judge a tool call that came masked; let the transport reveal its inputs and output"

# The calls that started together: each one's digest, with its result's. What is unknown is an object like no other.
_Turn: TypeAlias = dict[object, object]


class _History:
    """The last turns of one agent's run."""

    def __init__(self, repeats: int) -> None:
        self._repeats = repeats
        self._turns: deque[_Turn] = deque(maxlen=_LONGEST_CYCLE * repeats)
        self.turn: _Turn = {}
        #: How many of this turn's calls are running, and how many more the model's last reply asked for.
        self.running = self.asked = 0
        #: The calls that would begin a cycle again, each with that cycle's length.
        self.looping: dict[object, int] = {}

    def forget(self) -> None:
        self._turns.clear()
        self.looping = {}

    def end_turn(self) -> None:
        turn, self.turn, self.running = self.turn, {}, 0
        if not turn:
            return
        is_repeat = turn in self._turns
        self._turns.append(turn)
        if is_repeat or self.looping:
            self.looping, turns = {}, list(self._turns)
            for length in range(_LONGEST_CYCLE, 0, -1):
                if len(turns) >= length and turns[-length * self._repeats :] == turns[-length:] * self._repeats:
                    self.looping |= dict.fromkeys(turns[-length], length)


class LoopGuard(Guard):
    """Raises `LoopDetected` when an agent begins a cycle of one to four tool calls yet again.

    The cycle has then come round `repeats` times, with the same arguments and the same results. No cycle counts that
    has a tool named in `ignore`, which takes `*`.
    """

    event_classes = (bus.StartSpanEvent, bus.EndSpanEvent)

    def __init__(self, repeats: int = 3, *, ignore: str | Iterable[str] = ()) -> None:
        if type(repeats) is not int or not 2 <= repeats <= 1000:
            raise ValueError(f"repeats must be a whole number from 2 to 1000, not {repeats!r}")
        self._repeats = repeats
        self._is_ignored = name_test("ignore", ignore)
        self._lock = new_lock()
        # By an open span's id: whose calls are made in it. An agent, a flow, a tool and a root each have their own.
        self._histories: Bounded[_History] = Bounded()
        self._conversations: WeakKeyDictionary[object, _History] = WeakKeyDictionary()
        self._running: Bounded[list[tuple[_History, _Turn, object]]] = Bounded()

    def __call__(self, event: Any) -> None:
        if isinstance(event, bus.ToolExecutionStartEvent):
            return self._start_call(event)
        if isinstance(event, bus.ToolExecutionResultEvent):
            return self._end_call(event)
        with self._lock:
            if isinstance(event, bus.LlmGenerationResponseEvent):
                reply = event.completion
                for history in self._histories_of(event):
                    history.end_turn()
                    history.asked = 0 if bus.is_masked(reply) else len(reply.message.tool_requests)
            if not (event.owns_span and (span := event.span)):
                return None
            if isinstance(event, bus.EndSpanEvent):
                self._histories.pop(span.span_id, None)
            elif span.parent_span_id and not span.has_remote_parent and not isinstance(event, _RUNS):
                self._histories.add(span.span_id, self._history_around(event))
        return None

    def _history_around(self, event: Any) -> _History:
        span = event.span
        around = span and (span.parent_span_id if event.owns_span else span.span_id)
        if (history := self._histories.get(around)) is None:
            self._histories.add(around, history := _History(self._repeats))
        return history

    def _histories_of(self, event: Any) -> list[_History]:
        """With no agent span, each conversation has its own. A first call may yet be one of a loop with no history."""
        span = event.span
        if not (conversation := event.owns_span and span and not span._agent and span._conversation):
            return [self._history_around(event)]
        known = self._conversations
        own = known.get(conversation) or known.setdefault(conversation, _History(self._repeats))
        if not conversation.is_continued:
            return [own, self._history_around(event)]
        self._history_around(event).forget()
        return [own]

    def _looping_in(self, span: Any) -> dict[object, int]:
        """The calls that would begin a cycle again, if this model call's reply asked for them."""
        with self._lock:
            own = None if span._agent else self._conversations.get(span._conversation or self)
            history = own or self._histories.get(span.parent_span_id)
            return history.looping if history else {}

    def _may_refuse_tools(self, span: object) -> bool:
        return bool(self._looping_in(span))

    def _judge_tool_call(self, start: Any, is_forced: bool) -> None:
        if (looping := self._looping_in(start.span)) and (length := looping.get(self._call_in(start))):
            raise LoopDetected(start.tool.name, self._repeats, length)

    def _call_in(self, start: Any) -> object:
        name = start.tool.name
        return object() if self._is_ignored(name) else self._digest(start, name, start.tool_request.args)

    def _start_call(self, event: Any) -> None:
        call, running = self._call_in(event), []
        with self._lock:
            histories = self._histories_of(event)
            for history in histories:
                if call in history.looping and not event.inferred:
                    raise LoopDetected(event.tool.name, self._repeats, history.looping[call])
            for history in histories:
                if len(history.turn) >= _MAX_CALLS_IN_A_TURN:
                    history.turn.clear()
                    history.turn[object()] = None
                history.turn[call] = object()
                history.running += 1
                history.asked -= 1
                running.append((history, history.turn, call))
            self._running.add(event.span.span_id if event.owns_span else event.tool_request.tool_request_id, running)

    def _end_call(self, event: Any) -> None:
        result, error, outcome = event.tool_result, event.exception, event.outcome
        key = event.span.span_id if event.owns_span else result.tool_request_id
        is_over = outcome == "ok" or outcome == "error" or event.refused  # a pause or a cancellation is no result
        digest = self._digest(event, outcome, result.content if error is None else error) if is_over else object()
        with self._lock:
            self._histories.pop(key, None)
            for history, turn, call in self._running.pop(key, ()):
                if call in turn:
                    turn[call] = digest
                history.running -= turn is history.turn
                if history.running <= 0 and history.asked <= 0:
                    history.end_turn()

    def _digest(self, event: bus.Event, label: str, value: Any) -> object:
        """A value that may differ from another which looks the same gets a digest like no other."""
        kind = type(value)
        if (kind is Withheld or MAY_BE_MASKED in event.__dict__) and is_hidden(event, value):
            bus.report_dropped(self, 1, _MASKED)
            return object()
        if kind is str:
            return hash((label, value))
        if kind is dict and _SCALARS.issuperset(map(type, value.values())):
            return hash((label, frozenset(map(repr, value.items()))))  # as text, since -1 and -2 have one hash
        text = repr(value) if kind is bool or value is None else json.dumps(bus.UNMASKED.apply(value), sort_keys=True)
        return object() if _OPAQUE.search(text) else hash((label, kind, text))
