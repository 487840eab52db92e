"""Where each bar of a run's waterfall goes."""

from typing import NamedTuple

from eventbus.recording._tree import Node, Run


class Bar(NamedTuple):
    """In nanoseconds from the run's start. An event has no length."""

    at: int
    length: int | None

    @property
    def end(self) -> int:
        return self.at + (self.length or 0)


def bars_of(run: Run) -> dict[Node, Bar]:
    """A bar is as long as its label says. The timestamps, which are from another clock, only place it."""
    bars = {root: _bar(root, run) for root in run.roots}
    for parent in run.nodes:
        outer = bars.setdefault(parent, _bar(parent, run))
        for child in parent.children:
            bar = _bar(child, run)
            if parent.began <= child.began and child.ended <= parent.ended:
                bar = bar._replace(at=max(outer.at, min(bar.at, outer.end - (bar.length or 0))))
            bars[child] = bar
    return bars


def _bar(node: Node, run: Run) -> Bar:
    if node.end and node.end.duration_ns is not None:
        return Bar(node.began - run.began, max(node.end.duration_ns, 0))
    return Bar(node.began - run.began, node.ended - node.began if node.is_span or node.ended > node.began else None)
