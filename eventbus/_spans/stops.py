"""Lets a run know that one of its guards stopped work inside it, though a framework may swallow the refusal."""

from eventbus._core.errors import RunStopped
from eventbus._core.scope import Scope
from eventbus._core.span import Span

# The public reason of each guard's first refusal, by the guard's id.
Stops = dict[int | None, str]
# This attribute of a span holds the stops of each run around it. The span's children inherit it.
_RUNS = "_stops_of_runs"


def watch_stops(span: Span) -> Stops:
    stops: Stops = {}
    span.__dict__[_RUNS] = (*span.__dict__.get(_RUNS, ()), stops)
    return stops


def note_stop(span: Span, stop: RunStopped) -> None:
    if stop._ends_the_run and not getattr(stop, "temporary", False):  # a temporary refusal may lift
        for stops in span.__dict__.get(_RUNS, ()):
            stops.setdefault(stop._guard_id, stop._stopped_by)


def own_stop(stops: Stops, scope: Scope) -> str | None:
    """Why one of the run's own guards stopped it. A guard that was registered inside the run does not count."""
    return next((stops[id(each.listener)] for each in scope.subscribers() if id(each.listener) in stops), None)
