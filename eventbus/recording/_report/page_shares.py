"""Where a run's money and time went: its cost by model and tag, and the spans that took the most."""

from collections.abc import Iterator
from typing import NamedTuple

from eventbus import paid_call
from eventbus._spend.calls import value_under
from eventbus._text.terminal import format_cost, format_duration
from eventbus.recording._report.page_timeline import Bar
from eventbus.recording._summary import Outlay
from eventbus.recording._tree import Node, Run


class Owner(NamedTuple):
    #: None for a charge or a lost job.
    model: str | None
    #: At most one for each prefix.
    tags: tuple[str, ...]


def shares_of(run: Run, whole: Outlay, own: dict[Node, Outlay]) -> dict[Owner, Outlay]:
    """They add up to the run's cost. `own` has each node's spend without its children's."""
    prefixes = list(dict.fromkeys(tag[: tag.index(":") + 1] for tag in run.tags if ":" in tag))
    resolved: dict[tuple[str, ...], tuple[str, ...]] = {}
    shares: dict[Owner, Outlay] = {}
    for node, spend in own.items():
        if spend != Outlay():
            tags = node.span.tags if node.span else ()
            if tags not in resolved:
                values = ((prefix, value_under(prefix, tags, run.tags)) for prefix in prefixes)
                resolved[tags] = tuple(prefix + value for prefix, value in values if value is not None)
            call = node.subject and paid_call(node.subject)
            owner = Owner(call.model.model_id if call else None, resolved[tags])
            shares[owner] = shares.get(owner, Outlay()).plus(spend)
    # What the run lacks and no node accounts for may belong to any share.
    if run.is_cut or (whole.is_partial and not any(spend.is_partial for spend in shares.values())):
        return {owner: spend._replace(is_partial=True) for owner, spend in shares.items()}
    return shares


def leads_of(run: Run, own: dict[Node, Outlay], bars: dict[Node, Bar]) -> Iterator[tuple[str, Node, str]]:
    """The costliest and the slowest node, each by its own part, or the outermost span would always be both."""
    if costs := {node: spend.cost for node, spend in own.items() if spend.cost}:
        node = max(costs, key=costs.__getitem__)
        yield "costliest", node, "≥ " * own[node].is_partial + format_cost(costs[node])
    if times := {node: time for node in run.nodes if (time := _own_time(node, bars))}:
        node = max(times, key=times.__getitem__)
        yield "slowest", node, format_duration(times[node]) + " of its own" * (times[node] != bars[node].length)


def _own_time(node: Node, bars: dict[Node, Bar]) -> int:
    """The part of its bar that no child's covers."""
    bar = bars[node]
    own, reached = bar.length or 0, bar.at
    for inner in sorted((bars[child] for child in node.children), key=lambda inner: inner.at):
        end = min(inner.end, bar.end)
        own -= max(end - max(inner.at, reached), 0)
        reached = max(reached, end)
    return max(own, 0)
