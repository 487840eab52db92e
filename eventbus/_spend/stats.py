"""Adds up a run: overall, and by model, agent and tool."""

from typing import Any

from eventbus import EndSpanEvent, Event, EventListener, StartSpanEvent
from eventbus._spend.measures import PAID_KINDS, Amounts, is_pending, kind_of, measure
from eventbus._spend.prices import Prices, price_list
from eventbus._spend.totals import Sums, Totals
from eventbus._support.bounded import Bounded
from eventbus._text.terminal import USAGE_FIELDS

MAX_NAMES = 1000
OTHER = "(other)"

_GAPS = ("missing_usage", "missing_price")
_MAX_UNFILED = 64
_NOTHING: Amounts = {}
#: Whose rows an event belongs in: a model's, an agent's and a tool's.
_Rows = tuple[str | None, str | None, str | None]


class _Work:
    """What is remembered of an open span."""

    #: When a model call began, until its first chunk.
    waiting_since: int | None = None
    #: For late spend, the span that ended without it.
    reports_for: str | None = None
    #: Another span reports this one's usage, and perhaps counts as its call too.
    is_covered = is_replaced = False

    def __init__(self, rows: _Rows, added: Amounts) -> None:
        self.rows = rows
        #: What its start added, to take back if a guard refuses it.
        self.added = added


class RunStats(Totals, EventListener):
    """A listener whose totals can be read at any time, from any thread.

    `prices` maps model ids to a `Price`, and comes before genai-prices. `False` turns pricing off.
    """

    def __init__(self, *, prices: Prices = None) -> None:
        super().__init__()
        self._prices = price_list(prices)
        self._open: Bounded[_Work] = Bounded()
        # Made when first needed. Requests that were recorded by hand, by the span around them; and calls that
        # ended without usage which may yet come, with what their ends added.
        self._by_hand: Bounded[_Work] | None = None
        self._gaps: Bounded[tuple[_Rows, Amounts]] | None = None
        # Most rows are never read, so an event is added once here, and to its rows only later.
        self._unfiled: dict[_Rows, Sums] = {}
        self._models: dict[str, Totals] = {}
        self._agents: dict[str, Totals] = {}
        self._tools: dict[str, Totals] = {}

    @property
    def by_model(self) -> dict[str, Totals]:
        """A copy of the totals of each model that was asked for."""
        return self._copies(self._models)

    @property
    def by_agent(self) -> dict[str, Totals]:
        """A copy of each agent's totals. Work belongs to the innermost agent, so no row repeats another."""
        return self._copies(self._agents)

    @property
    def by_tool(self) -> dict[str, Totals]:
        """A copy of each tool's totals, with the model calls made inside it."""
        return self._copies(self._tools)

    def to_dict(self) -> dict[str, Any]:
        with self._lock:
            groups = {"by_model": self.by_model, "by_agent": self.by_agent, "by_tool": self.by_tool}
            totals = super().to_dict()
        return totals | {key: {name: row.to_dict() for name, row in rows.items()} for key, rows in groups.items()}

    def __call__(self, event: Event) -> None:
        kind = kind_of(type(event))
        if isinstance(event, StartSpanEvent):
            self._begin(event, kind)
        elif isinstance(event, EndSpanEvent):
            self._end(event, kind)
        else:
            self._during(event, kind)

    def _begin(self, event: Any, kind: str | None) -> None:
        amounts, now = measure(event, kind, self._prices) if kind else _NOTHING, event.timestamp
        with self._lock:
            work = _Work(self._locate(event, kind, event.owns_span), amounts)
            if kind in PAID_KINDS:
                work.waiting_since = now if kind == "llm" else None
                if event.replaces and event._refusable:
                    self._withdraw(event.replaces, now)
                elif event.replaces:
                    work.reports_for = event.replaces
            if event.owns_span:
                self._open.add(_span_id(event), work)
            elif kind == "llm":
                self._by_hand = self._by_hand or Bounded()
                self._by_hand.add(_span_id(event), work)
            self._count(work.rows, amounts, now, now)

    def _withdraw(self, span_id: str, now: int) -> None:
        """A request inside this model span has a span of its own, so this one is no call."""
        if (work := self._open.get(span_id)) and work.added and not work.is_replaced:
            self._count(work.rows, _negated(work.added), now, now)
            work.added, work.is_covered, work.is_replaced = _NOTHING, True, True

    def _end(self, event: EndSpanEvent, kind: str | None) -> tuple[Amounts, str | None]:
        """Returns what the event added, and the span whose usage it reports late."""
        # Outside the lock, because the first price loads a library.
        amounts, now = measure(event, kind, self._prices) if kind else _NOTHING, event.timestamp
        span_id = _span_id(event)
        with self._lock:
            if self._by_hand and (event.owns_span or kind == "llm"):
                # A request recorded by hand is over at its response, or else with the span around it.
                self._by_hand.pop(span_id, None)
            work = self._open.pop(span_id, None) if event.owns_span else None
            if work is None:
                self._count(self._locate(event, kind, event.owns_span), amounts, now - (event.duration_ns or 0), now)
                return amounts, None
            if event.refused:
                amounts = amounts | _negated(work.added)
            if work.is_covered:
                amounts = _left_to_the_other_span(amounts, kind if work.is_replaced else None)
            elif work.reports_for:  # if its own usage is partial, the gap is now this one's
                self._close_gap(work.reports_for, now)
            elif "missing_usage" in amounts and (event.outcome == "cancelled" or is_pending(event)):
                bill = {key: amount for key, amount in amounts.items() if key in _GAPS or key in USAGE_FIELDS}
                self._gaps = self._gaps or Bounded(limit=1000)
                self._gaps.add(span_id, (work.rows, bill))
            self._count(work.rows, amounts, now, now)
        return amounts, work.reports_for

    def _close_gap(self, span_id: str, now: int) -> None:
        if still_open := self._open.get(span_id):
            still_open.is_covered = True
        elif self._gaps and (gap := self._gaps.pop(span_id, None)):
            self._count(gap[0], _negated(gap[1]), now, now)

    def _during(self, event: Event, kind: str | None) -> None:
        span_id, now = event.span.span_id if event.span else "", event.timestamp
        work = (self._by_hand and self._by_hand.get(span_id)) or self._open.get(span_id)
        if kind == "chunk" and work and work.waiting_since is None and now >= self._ended:
            self._ended = now  # all that a chunk changes, after the first
            return
        amounts = _NOTHING if kind is None or kind == "chunk" else measure(event, kind, self._prices)
        with self._lock:
            if kind == "chunk" and work and work.waiting_since is not None:
                amounts, work.waiting_since = {"streams": 1, "first_token_ns": max(now - work.waiting_since, 0)}, None
            self._count(work.rows if work else self._locate(event, None, False), amounts, now, now)

    def _locate(self, event: Any, kind: str | None, owns_span: bool) -> _Rows:
        span = event.span
        outer = span and self._open.get(span.parent_span_id if owns_span else span.span_id)
        agent = span.agent_path[-1] if span and span.agent_path else None
        return (
            event.llm.model_id if kind == "llm" else event.model.model_id if kind == "model" else None,
            event.conversational_component.name if kind == "agent" else agent,
            event.tool.name if kind == "tool" else outer.rows[2] if outer else None,
        )

    def _count(self, rows: _Rows, amounts: Amounts, began: int, ended: int) -> None:
        self._add(amounts, began, ended)
        if amounts:
            if (sums := self._unfiled.get(rows)) is None:
                if len(self._unfiled) >= _MAX_UNFILED:
                    self._file()
                sums = self._unfiled[rows] = Sums()
            sums._add(amounts, began, ended)

    def _file(self) -> None:
        unfiled, self._unfiled = self._unfiled, {}
        for names, sums in unfiled.items():
            for rows, name in zip((self._models, self._agents, self._tools), names, strict=True):
                if name is not None:
                    (rows.get(name) or _new_row(rows, name))._add(sums._counts, sums._began, sums._ended)

    def _copies(self, rows: dict[str, Totals]) -> dict[str, Totals]:
        with self._lock:
            self._file()
            return {name: row._copy() for name, row in rows.copy().items()}


def _span_id(event: Event) -> str:
    return event.span.span_id if event.span else ""


def _negated(amounts: Amounts) -> Amounts:
    return {key: -amount for key, amount in amounts.items()}


def _left_to_the_other_span(amounts: Amounts, kind: str | None) -> Amounts:
    """Without a call's gaps, and with `kind` without its count as a call too. Usage that only it knows of stays."""
    has_usage = bool(amounts.get("input_tokens") or amounts.get("output_tokens"))
    return {
        key: amount
        for key, amount in amounts.items()
        if (has_usage or key not in _GAPS) and not (kind and (key == "bytes_received" or key[0] == kind))
    }


def _new_row(rows: dict[str, Totals], name: str) -> Totals:
    return rows.setdefault(name if len(rows) < MAX_NAMES else OTHER, Totals())
