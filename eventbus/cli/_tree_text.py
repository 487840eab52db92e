"""A run as lines for a terminal."""

from collections.abc import Callable, Iterable, Iterator

from eventbus import MASK, MASKED, Event, MaskingPolicy, StartSpanEvent, is_masked
from eventbus._spend.prices import Prices
from eventbus._text.describe import Description
from eventbus._text.terminal import clip, escape, paint
from eventbus.recording._report import summary
from eventbus.recording._report.tree import NEVER_ENDED, UNKNOWN, Node, Run

_MAX_CONTENT = 200
_MAX_MESSAGE = 2000
_MAX_FRAMES = 5
_MAX_INDENT = 20
_MARKS = {"ok": ("✓", "green"), "error": ("✗", "red"), NEVER_ENDED: ("?", "yellow"), UNKNOWN: ("·", "dim")}


class TreeText:
    def __init__(self, masking: MaskingPolicy, prices: Prices, color: bool) -> None:
        self._masking = masking
        self._prices = prices
        self._color = color

    def lines(self, run: Run, wanted: Callable[[Event], bool] | None) -> Iterator[str]:
        """With `wanted`, only the nodes that have such an event, and those above them."""
        title = f"trace {escape(clip(run.trace_id, 100))}" if run.trace_id else "outside any span"
        heading = [self._paint(title, "bold"), self._paint(summary.format_time(run.began), "dim")]
        yield "  ".join([*heading, *(self._paint(tag, "cyan") for tag in summary.tags_of(run))])
        shown: set[Node] = set()
        for node in reversed(run.nodes):
            if wanted is None or any(map(wanted, node.events)) or not shown.isdisjoint(node.children):
                shown.add(node)
        pending = [(root, "", "") for root in reversed(run.roots) if root in shown]
        while pending:
            node, branch, indent = pending.pop()
            children = [child for child in node.children if child in shown]
            yield self._paint(branch, "dim") + self._row(node, run)
            yield from (
                self._paint(indent + ("│ " if children else "  "), "dim") + text for text in self._content(node)
            )
            indent = indent[: 3 * _MAX_INDENT]
            for child in reversed(children):
                fork, rail = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
                pending.append((child, indent + fork, indent + rail))
        totals = [summary.length_of(run), *summary.usage_of(run, self._prices)]
        yield " · ".join(filter(None, [self._paint(summary.verdict_of(run), _mark(run.state)[1]), *totals]))
        if run.cause:
            yield from self._cause(run.cause)

    def _row(self, node: Node, run: Run) -> str:
        symbol, style = _mark(node.state)
        if node.state == "ok" and not node.end:
            symbol, style = "▸" if isinstance(node.start, StartSpanEvent) else "·", "dim"
        facts = list(Description(node.subject, MASKED).facts()) if node.subject else []
        if node.state == NEVER_ENDED:
            facts += [NEVER_ENDED, summary.duration_of(node)]
        facts += [summary.cost_of(node, self._prices), summary.remark_on(node, run)]
        parts = [
            f"{self._paint(symbol, style)} {self._paint(summary.label_of(node), 'bold')}",
            self._paint(" · ".join(filter(None, facts)), "dim" if style == "green" else style),
            self._paint(f"<- {summary.cause_of(node)[0]}", "bold") if node is run.cause else "",
        ]
        return "  ".join(filter(None, parts))

    def _content(self, node: Node) -> Iterable[str]:
        if self._masking is MASKED:
            return ()
        events = [event for event in node.events if event is node.start or hasattr(event, "exception")]
        # A start and its end may say the same.
        return dict.fromkeys(text for one in events for text in Description(one, self._masking).content(_MAX_CONTENT))

    def _cause(self, node: Node) -> Iterator[str]:
        heading, what = summary.cause_of(node)
        yield f"{self._paint(heading + ':', _mark(node.state)[1])} {what}"
        if not (error := node.exception):
            return
        if error.message and not is_masked(error.message):
            message = self._masking.apply(error.message, "exception.message")
            yield "  (-v shows its message)" if message == MASK else f"  {escape(clip(message, _MAX_MESSAGE))}"
        for frame in reversed(error.frames[-_MAX_FRAMES:] if node.state == "error" else []):
            place = f"at {frame.get('file')}:{frame.get('line')} in {frame.get('function')}"
            yield f"  {self._paint(escape(clip(place, _MAX_MESSAGE)), 'dim')}"

    def _paint(self, text: str, style: str) -> str:
        return paint(text, style, self._color)


def _mark(state: str) -> tuple[str, str]:
    return _MARKS.get(state, ("-", "yellow"))
