"""Totals as users read them. Underneath is one flat table of counts."""

import copy
from decimal import Decimal
from typing import Any

import attrs

from eventbus import TokenUsage
from eventbus._spend.prices import to_decimal
from eventbus._support.fork import new_lock
from eventbus._text import USAGE_FIELDS, counted, format_cost, format_count, format_duration, format_tokens

_OUTCOMES = ("succeeded", "failed", "timed_out", "cancelled", "interrupted")
_UNMADE = ("refused", "replayed")
_PLAIN_TOTALS = (
    "is_whole calls_missing_usage calls_missing_price calls_partly_priced duration_ns time_to_first_token_ns "
    "messages_sent messages_added bytes_sent bytes_received tools_not_found retries jobs_lost"
).split()


@attrs.frozen(kw_only=True)
class CallCounts:
    """Calls of one kind. The five outcomes and `unfinished` add up to `total`.

    A call that was refused, or replayed from a recording, was never made, and is in no other count.
    """

    total: int = 0
    succeeded: int = 0
    failed: int = 0
    timed_out: int = 0
    cancelled: int = 0
    interrupted: int = 0
    unfinished: int = 0
    refused: int = 0
    replayed: int = 0
    #: The sum of the calls' own durations, so calls that overlap count twice.
    duration_ns: int = 0

    def __str__(self) -> str:
        counts = {name: getattr(self, name) for name in (*_OUTCOMES[1:], "unfinished")}
        details = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)
        unmade = "".join(f", and {count:,} {name}" for name in _UNMADE if (count := getattr(self, name)))
        return f"{self.total:,}{f' ({details})' if details else ''}{unmade}"


class _Counts(dict[Any, int]):
    def __missing__(self, key: object) -> int:
        return 0


class Sums:
    """Counts, and the time from the first event to the last."""

    # Later and earlier than any timestamp, until there is one.
    _began, _ended = 1 << 128, -(1 << 128)

    def __init__(self) -> None:
        self._counts = _Counts()

    def _add(self, amounts: dict[Any, Any], began: int, ended: int) -> None:
        counts = self._counts
        for key, amount in amounts.items():
            counts[key] = counts.get(key, 0) + amount
        if began < self._began:
            self._began = began
        if ended > self._ended:
            self._ended = ended


class Totals(Sums):
    """The totals of a run, or of one model, agent or tool in it. Unknown is None, never 0."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = new_lock()

    @property
    def usage(self) -> TokenUsage:
        """The sum of what was reported. See `calls_missing_usage`."""
        with self._lock:
            counts = self._counts
            details = {key[1]: count for key, count in counts.items() if type(key) is tuple and key[0] == "details"}
            return TokenUsage(**{name: counts.get(name) for name in USAGE_FIELDS}, details=details)

    @property
    def cost(self) -> Decimal | None:
        """US dollars for the calls that could be priced, or None if none could. See `calls_missing_price`."""
        units = self._counts.get("cost")
        return None if units is None else to_decimal(units)

    @property
    def is_whole(self) -> bool:
        """Whether `usage` and `cost` lack nothing: each paid call has ended, with its usage and its whole price."""
        with self._lock:
            gaps = self.calls_missing_usage, self.calls_missing_price, self.calls_partly_priced
            return not (any(gaps) or self.llm_calls.unfinished or self.model_calls.unfinished)

    @property
    def calls_missing_usage(self) -> int:
        """Model calls that ended without both an input and an output count. Never less than `jobs_lost`."""
        return max(self._counts["missing_usage"], self.jobs_lost)

    @property
    def calls_missing_price(self) -> int:
        """Model calls that ended and are not in `cost`, for want of a price or of usage. At least `jobs_lost`."""
        return max(self._counts["missing_price"], self.jobs_lost)

    @property
    def calls_partly_priced(self) -> int:
        """Model calls that are in `cost` with only a part of theirs, as a billed quantity or tier had no rate."""
        return self._counts["partly_priced"]

    @property
    def jobs_lost(self) -> int:
        """Jobs in other processes that were not heard to their end. Each may have made any number of calls."""
        return max(self._counts["jobs_lost"], 0)

    @property
    def charges(self) -> Decimal:
        """The part of `cost` that came from `ChargeEvent`s."""
        return to_decimal(self._counts["charges"])

    @property
    def agent_calls(self) -> CallCounts:
        return self._calls("agent")

    @property
    def llm_calls(self) -> CallCounts:
        return self._calls("llm")

    @property
    def model_calls(self) -> CallCounts:
        """Paid calls that generate no text, and spend that was learned of afterwards."""
        return self._calls("model")

    @property
    def tool_calls(self) -> CallCounts:
        return self._calls("tool")

    @property
    def tools_not_found(self) -> int:
        return self._counts["tools_not_found"]

    @property
    def retries(self) -> int:
        return self._counts["retries"]

    @property
    def duration_ns(self) -> int | None:
        """From the first event to the last."""
        return self._ended - self._began if self._began <= self._ended else None

    @property
    def time_to_first_token_ns(self) -> int | None:
        """The mean over the model calls that streamed."""
        with self._lock:
            streams = self._counts["streams"]
            return self._counts["first_token_ns"] // streams if streams else None

    @property
    def messages_added(self) -> int:
        """Messages that joined a conversation."""
        return self._counts["messages_added"]

    @property
    def messages_sent(self) -> int | None:
        """Messages in prompts, counted each time they are sent. None if a prompt was masked."""
        return self._unless_masked("messages_sent", "masked_prompts")

    @property
    def bytes_sent(self) -> int | None:
        """The text of prompts, in UTF-8. None if a prompt was masked."""
        return self._unless_masked("bytes_sent", "masked_prompts")

    @property
    def bytes_received(self) -> int | None:
        """The text of replies, in UTF-8. None if a reply was masked."""
        return self._unless_masked("bytes_received", "masked_replies")

    def to_dict(self) -> dict[str, Any]:
        """The totals at one instant, ready for JSON. The cost is a string, so that it stays exact."""
        with self._lock:
            usage, cost = self.usage, self.cost
            return {
                "usage": {name: getattr(usage, name) for name in (*USAGE_FIELDS, "total_tokens")},
                "usage_details": dict(usage.details),
                "cost": None if cost is None else f"{cost:f}",
                "charges": f"{self.charges:f}",
                **{f"{kind}_calls": attrs.asdict(self._calls(kind)) for kind in ("agent", "llm", "model", "tool")},
                **{name: getattr(self, name) for name in _PLAIN_TOTALS},
            }

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return copy.deepcopy({name: value for name, value in vars(self).items() if name != "_lock"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=new_lock())

    def __str__(self) -> str:
        with self._lock:
            return "\n".join(f"{title:<13}{text}" for title, text in self._summary() if text)

    def __repr__(self) -> str:
        calls = f"llm_calls={self.llm_calls.total} tool_calls={self.tool_calls.total}"
        return f"<{type(self).__name__} {calls} tokens={self.usage.total_tokens} cost={self.cost}>"

    def _summary(self) -> list[tuple[str, object]]:
        usage, agents, first_token = self.usage, self.agent_calls, self.time_to_first_token_ns
        tokens = format_tokens(usage)
        if usage.total_tokens is not None:
            tokens = f"{usage.total_tokens:,} = {tokens}"
        sent, received = format_count(self.bytes_sent), format_count(self.bytes_received)
        models = self.model_calls
        has_model = self.llm_calls.total + models.total + self.jobs_lost > 0
        cost = format_cost(self.cost) + _gap(self.calls_missing_price, "without a price")
        cost += _gap(self.calls_partly_priced, "partly priced")
        return [
            ("duration", self.duration_ns is not None and format_duration(self.duration_ns)),
            ("agent calls", (agents.total or agents.refused) and agents),
            ("LLM calls", self.llm_calls),
            ("model calls", (models.total or models.refused or models.replayed) and models),
            ("tool calls", self.tool_calls),
            ("not found", self.tools_not_found and counted(self.tools_not_found, "tool")),
            ("retries", self.retries),
            ("lost", self.jobs_lost and f"{counted(self.jobs_lost, 'job')}, whose calls may be missing here"),
            ("tokens", has_model and tokens + _gap(self.calls_missing_usage, "without usage")),
            ("cost", (has_model or self.cost is not None) and cost),
            ("charges", self.charges and f"{format_cost(self.charges)} of that"),
            ("first token", first_token is not None and f"{format_duration(first_token)} on average"),
            ("bytes", (self.bytes_sent or self.bytes_received) and f"{sent} sent, {received} received"),
        ]

    def _unless_masked(self, key: str, masked: str) -> int | None:
        with self._lock:
            return None if self._counts[masked] else self._counts[key]

    def _calls(self, kind: str) -> CallCounts:
        with self._lock:
            counts = self._counts
            outcomes = {name: counts[kind, name] for name in _OUTCOMES}
            others = {name: counts[kind, name] for name in (*_UNMADE, "duration_ns")}
            total = self._call_total(kind)
        return CallCounts(total=total, unfinished=total - sum(outcomes.values()), **outcomes, **others)

    def _call_total(self, kind: str) -> int:
        # A call recorded by hand may have only a start or only an end, and either is a call.
        counts = self._counts
        return sum(max(counts[kind, "started", owns], counts[kind, "ended", owns]) for owns in (True, False))

    def _copy(self) -> "Totals":
        totals = Totals()
        with self._lock:
            totals._add(self._counts, self._began, self._ended)
        return totals


def _gap(calls: int, what: str) -> str:
    return f" ({counted(calls, 'call')} {what})" if calls else ""
