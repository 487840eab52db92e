"""Runs as one HTML page that can load nothing and send nothing."""

import base64
import hashlib
import itertools
import re
from collections import Counter, defaultdict
from importlib import resources
from string import Template

from eventbus import Event, MaskingPolicy
from eventbus._core.event import trace_of
from eventbus._spend.prices import Prices, to_decimal, to_units
from eventbus._spend.stats import RunStats
from eventbus._text import CHUNKS, counted, format_cost, format_duration
from eventbus.recording._explain import CallParts, Explanation
from eventbus.recording._outcomes import RunFacts
from eventbus.recording._page_data import Place, RunWriter, ValueTable, to_json
from eventbus.recording._summary import Outlay, format_spend, format_time, is_notable, is_spending
from eventbus.recording._tree import Run, build_runs, in_order_heard

# As an attachment it grows by a third, and many mail servers take 25 MB.
DEFAULT_MAX_BYTES = 18_000_000
# So many of each kind come first, or a day of failures would crowd out the slowest and the costliest.
_LEADERS = 10
# An event's id and time alone take this much of a page, unless it is one of a stream's chunks.
_LEAST_BYTES_AN_EVENT = 45
# Room for the title and for the note on what was left out.
_SPARE_BYTES = 2000
_STYLES = "base runs spans parts details overview layout".split()
_SCRIPTS = (
    "theme dom money list recording describe search details filters runs spans parts chart overview address keys app"
)

_TraceId = str | None


class Page:
    """Hears the events twice: `survey` ranks the runs, and `add` writes each as its last event passes.

    So it holds the events of the open runs, and at most two pages' worth of the written ones.
    """

    def __init__(self, masking: MaskingPolicy, prices: Prices, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._masking, self._prices, self._max_bytes = masking, prices, max_bytes
        self._room = max_bytes - len(_fill("").encode()) - _SPARE_BYTES
        self._stats, self._explanation = RunStats(prices=prices), Explanation(prices)
        self._counts, self._chunks, self._costs, self._gaps = (Counter[_TraceId]() for _ in range(4))
        #: The runs that the filters pick, in the order in which they get room, and those that may still get some.
        self._ranked: dict[_TraceId, RunFacts] = {}
        self._wanted: set[_TraceId] = set()
        self._open: defaultdict[_TraceId, tuple[list[Event], dict[str, CallParts]]] = defaultdict(lambda: ([], {}))
        self._pool, self._size = ValueTable(), 0
        self.written: dict[_TraceId, tuple[str, Place]] = {}

    def survey(self, event: Event) -> None:
        self._counts[trace_id := trace_of(event)] += 1
        if isinstance(event, CHUNKS):
            self._chunks[trace_id] += 1
        elif is_spending(event):
            cost, gaps = self._spent()
            self._stats(event)
            cost_now, gaps_now = self._spent()
            self._costs[trace_id] += cost_now - cost
            self._gaps[trace_id] += gaps_now - gaps

    def _spent(self) -> tuple[int, int]:
        stats, cost = self._stats, self._stats.cost
        return to_units(cost) if cost else 0, stats.calls_missing_price + stats.calls_partly_priced

    def begin(self, runs: dict[_TraceId, RunFacts], picked: set[_TraceId]) -> None:
        self._ranked = {run.trace_id: run for run in self._by_interest([runs[key] for key in runs if key in picked])}
        room = self._room
        for trace_id in self._ranked:
            if (least := _LEAST_BYTES_AN_EVENT * (self._counts[trace_id] - self._chunks[trace_id])) <= room:
                self._wanted.add(trace_id)
                room -= least
        # A page that is too large is of more use than an empty one.
        self._wanted = self._wanted or set(itertools.islice(self._ranked, 1))

    def _by_interest(self, runs: list[RunFacts]) -> list[RunFacts]:
        costs = self._costs
        slowest = sorted(runs, key=lambda run: -run.duration_ns)
        costliest = sorted((run for run in runs if costs[run.trace_id]), key=lambda run: -costs[run.trace_id])
        # Those that did not finish well come before those that got over an error, and the newest first.
        failed = sorted((run for run in runs if run.went_wrong), key=lambda run: (run.state == "ok", -(run.began or 0)))
        leaders = _in_turn(failed[:_LEADERS], slowest[:_LEADERS], costliest[:_LEADERS])
        return [*leaders, *failed, *_in_turn(slowest, costliest)]

    def add(self, event: Event, *, is_picked: bool = True) -> None:
        """A call may continue one of a run that is not on the page, so this takes those events too."""
        trace_id = trace_of(event)
        is_wanted = is_picked and trace_id in self._wanted
        parts = self._explanation.add(event, counts=is_wanted)
        if is_wanted:
            events, calls = self._open[trace_id]
            events.append(event)
            if parts:
                calls[event.event_id] = parts
            if len(events) == self._counts[trace_id]:
                self._write(trace_id)
            if self._size + self._pool.size > 2 * self._room and len(self.written) > 1:
                self._keep_what_fits()

    def _write(self, trace_id: _TraceId) -> None:
        events, calls = self._open.pop(trace_id)
        (run,) = build_runs(events, is_notable)
        self.written[trace_id] = RunWriter(run, self._pool, self._masking, self._prices).write(calls)
        self._size += _size_of(self.written[trace_id])

    def _keep_what_fits(self) -> None:
        """Copy the written runs to a new pool by rank. Once that is full, no run of a lower rank is wanted."""
        keys, written, pool = list(self._pool.places), self.written, ValueTable()
        self._pool, self._size, self.written = pool, 0, {}
        copied: dict[int, Place] = {}
        misses = 0
        for trace_id in self._ranked:
            # One huge run must not end the page, but a page that is nearly full is not worth more tries.
            if misses >= 10 and self._size + pool.size > 0.9 * self._room:
                self._wanted.discard(trace_id)
                self._open.pop(trace_id, None)
            elif trace_id in written:
                entries, text, place = len(pool.entries), *written[trace_id]
                row = text, pool.copy(place, keys, copied)
                if self._size + _size_of(row) + pool.size < self._room:
                    self.written[trace_id], self._size = row, self._size + _size_of(row)
                else:
                    pool.truncate(entries)
                    copied, misses = {}, misses + 1
        if not self.written:
            first = next(trace_id for trace_id in self._ranked if trace_id in written)
            self.written[first] = written[first][0], pool.copy(written[first][1], keys, {})

    def html(self, title: str) -> str:
        for trace_id in list(self._open):
            self._write(trace_id)
        if self.written and self._size + self._pool.size > self._room:
            self._keep_what_fits()
        events = sum(self._counts[trace_id] for trace_id in self.written)
        about = {"title": title, "eventCount": events, "leftOut": self._describe_left_out()}
        rows = ",".join(f"[{text},{place}]" for text, place in self.written.values())
        return _fill(f'{{"about":{to_json(about)},"pool":[{",".join(self._pool.entries)}],"runs":[{rows}]}}')

    @property
    def left_out(self) -> list[RunFacts]:
        return [run for trace_id, run in self._ranked.items() if trace_id not in self.written]

    def describe_misfit(self) -> str:
        runs = counted(len(self._ranked), "run")
        return f"{len(self.left_out):,} of {runs} did not fit in {self._max_bytes / 1e6:g} MB"

    def suggest_filters(self) -> str:
        """Filters that pick about as many runs as did fit, and one that picks the first run without room."""
        times = sorted(run.began for run in self._ranked.values() if run.trace_id and run.began is not None)
        count, first = len(self.written), next((run.trace_id for run in self.left_out if run.trace_id), None)
        hints = [f"--since '{format_time(times[-count])}' for the newest"] if 1 < count < len(times) else []
        hints += [f"--trace {first[:12]} for the first that was left out"] if first else []
        return " or ".join(hints) or "--since"

    def _describe_left_out(self) -> str:
        if not (runs := self.left_out):
            return ""
        failed = sum(run.went_wrong for run in runs)
        facts = [
            f"{f'{failed:,}' if failed else 'none'} had a failure",
            f"the slowest took {format_duration(max(run.duration_ns for run in runs))}",
        ]
        if any(costs := [max(self._costs[run.trace_id], 0) for run in runs]):
            is_partial = any(self._gaps[run.trace_id] > 0 or run.is_open for run in runs)
            together = format_spend(Outlay(to_decimal(sum(costs)), is_partial=is_partial))
            facts.append(f"the costliest cost {format_cost(to_decimal(max(costs)))}, and all together {together}")
        kept = "Failed, slow and costly runs were kept first"
        return f"{self.describe_misfit()}. {kept}. Of those left out, {'; '.join(facts)}."


def render_run(run: Run, title: str, masking: MaskingPolicy, prices: Prices) -> str:
    page, events = Page(masking, prices), sorted(run.events, key=in_order_heard)
    for event in events:
        page.survey(event)
    page.begin({run.trace_id: run.facts}, {run.trace_id})
    for event in events:
        page.add(event)
    return page.html(title)


def _in_turn(*rankings: list[RunFacts]) -> list[RunFacts]:
    return [run for runs in itertools.zip_longest(*rankings) for run in runs if run]


def _size_of(row: tuple[str, Place]) -> int:
    return len(row[0]) + len(f"[,{row[1]}],")


def _fill(data: str) -> str:
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    allowed = f"script-src {_digest(script)}; style-src {_digest(style)}"
    policy = f"default-src 'none'; {allowed}; base-uri 'none'; form-action 'none'"
    return Template(_asset("page.html")).substitute(policy=policy, style=style, script=script, data=data)


def _asset(name: str) -> str:
    """Without its indents and its lines of comment, so that the smallest `--max-size` has room for a run."""
    text = resources.files("eventbus.recording").joinpath("viewer", name).read_text("utf-8")
    return re.sub(r"(?m)^ *//.*\n|^ +", "", text)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
