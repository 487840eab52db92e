"""What a span inherits: its trace, its blocks, and word of the guards that stopped work inside its runs."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from eventbus._core import signals, sources
from eventbus._core.errors import RunStopped
from eventbus._core.scope import Scope
from eventbus._core.span import Span, as_metadata, remote_parent
from eventbus._records.bundled import trusted
from eventbus._records.converters import wrong_type
from eventbus._records.layout import EMPTY, FrozenDict
from eventbus.events import StartSpanEvent


class SpanOptions(TypedDict, total=False):
    """What every span block takes."""

    tags: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    #: The parent, if it is not the current span.
    parent: Span | None
    #: A W3C header value to continue. A malformed one is ignored, as the standard says.
    traceparent: str | None


def check_options(options: SpanOptions) -> SpanOptions:
    """Return checked copies, so that later changes by the caller do not reach the span."""
    if unknown := options.keys() - SpanOptions.__optional_keys__:
        raise TypeError(f"a span takes tags, metadata, parent and traceparent, but not {min(unknown)!r}")
    checked = options.copy()
    if (tags := options.get("tags")) is not None:
        checked["tags"] = copied = (tags,) if isinstance(tags, str) else tuple(tags)
        for tag in copied:
            if not isinstance(tag, str):
                raise wrong_type("strings for tags", tag)
    if (metadata := options.get("metadata")) is not None:
        checked["metadata"] = as_metadata(metadata)
    if not isinstance(options.get("parent"), Span | None):
        raise wrong_type("a Span for parent, such as block.span", options["parent"])
    return checked


def make_span(name: str, parent: Span | None, options: SpanOptions, scope: Scope) -> Span:
    values: dict[str, Any]
    if parent is None:
        values = {"trace_id": sources.new_trace_id(), "metadata": EMPTY}
        for bridge in scope.defining("outer_traceparent"):
            values.update(_outer_trace(bridge.listener, name))
    else:
        values = parent.__dict__.copy()
        values["parent_span_id"] = parent.span_id
        values["has_remote_parent"], values["_keys"], values["_conversation"] = False, None, None
    values["name"] = name
    values["span_id"] = sources.new_span_id()
    values["_scope"] = scope
    span = trusted(Span, values)
    if options:
        if tags := options.get("tags"):
            values["tags"] = tuple(dict.fromkeys((*span.tags, *tags)))
        if metadata := options.get("metadata"):
            values["metadata"] = FrozenDict({**span.metadata, **metadata})
        values.update(remote_parent(options.get("traceparent")))
    return span


def _outer_trace(listener: Any, name: str) -> dict[str, object]:
    try:
        return remote_parent(listener.outer_traceparent())
    except Exception as error:
        signals.report_failure(listener, StartSpanEvent(name=name), error)
        return {}


def scope_under(parent: Span, here: Scope) -> Scope:
    """The blocks that hear a span with an explicit parent: the parent's and the current ones, so all guards hold."""
    theirs: Scope | None = parent.__dict__.get("_scope")
    if theirs is None or theirs is here:
        return here
    ours = here.live_blocks()
    if not ours:
        return theirs
    inherited, known = theirs.live_blocks(), {block.origin for block in ours}
    # A tripped guard outlives the parent's block, but does not stop work that has a block of its own.
    missing = [block for block in inherited if block.is_open and block.origin not in known]
    if not missing:
        return here
    in_order = {block.origin: block for block in (*inherited, *ours)}
    return Scope(tuple(block for block in in_order.values() if block in missing or block in ours))


# The public reason of each guard's first refusal, by the guard's id.
Stops = dict[int | None, str]
# This attribute of a span holds the stops of each run around it. The span's children inherit it.
_RUNS = "_stops_of_runs"


def watch_stops(span: Span) -> Stops:
    stops: Stops = {}
    span.__dict__[_RUNS] = (*span.__dict__.get(_RUNS, ()), stops)
    return stops


class Actor:
    """Whom a guard can stop for good: an agent's run, or with no agent span a conversation."""

    stop: RunStopped | None = None
    #: For a conversation: whether it has had a second call.
    is_continued = False
    #: For a conversation: the digest of its first prompt.
    opening: int | None = None


def lasting_stop(span: Span, scope: Scope) -> RunStopped | None:
    """The refusal that holds this span's agent or conversation, for as long as the guard that gave it listens."""
    actor: Actor | None = span._agent or span._conversation
    if actor and (stop := actor.stop) and any(id(each.listener) == stop._guard_id for each in scope.subscribers()):
        return copy.copy(stop)
    return None


def note_stop(span: Span, stop: RunStopped, scope: Scope, *, was_refused: bool) -> None:
    if was_refused and stop._stays and (actor := span._agent or span._conversation):
        actor.stop = copy.copy(stop)  # without its traceback, which holds content
        for block in scope.blocks if actor.opening is not None else ():
            if table := block.conversations or block.origin.conversations:
                table.stopped.add(actor.opening, actor)
    if stop._ends_the_run and not getattr(stop, "temporary", False):  # a temporary refusal may lift
        for stops in span.__dict__.get(_RUNS, ()):
            stops.setdefault(stop._guard_id, stop._stopped_by)


def own_stop(stops: Stops, scope: Scope) -> str | None:
    """Why one of the run's own guards stopped it. A guard that was registered inside the run does not count."""
    return next((stops[id(each.listener)] for each in scope.subscribers() if id(each.listener) in stops), None)
