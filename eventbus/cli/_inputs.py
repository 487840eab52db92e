"""The files on a command line, as the events of the runs that its filters pick."""

import argparse
from collections.abc import Iterator
from typing import Protocol

import eventbus.integrations.asgi  # noqa: F401  (the fields of an event are public only if its class is imported)
from eventbus import Event
from eventbus._text.terminal import counted
from eventbus.cli._filters import Filters
from eventbus.cli._status import Progress, say
from eventbus.recording._inputs import Inputs
from eventbus.recording._report.tally import Tally


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a recording, plain or gzip; - is standard input")


def read_with_progress(inputs: Inputs, work: str = "reading") -> Iterator[Event]:
    with Progress(work, inputs.size) as progress:
        yield from inputs.events(progress.count)


def trace_of(event: Event) -> str | None:
    return event.span.trace_id if event.span else None


class Survey(Protocol):
    def survey(self, event: Event) -> None:
        """Hears the first pass."""

    def begin(self, runs: dict[str | None, Tally]) -> None:
        """Gets every run, before the second."""


class Selection:
    """Reads the files twice where a filter, or a survey, needs whole runs. It keeps no events."""

    def __init__(self, args: argparse.Namespace, survey: Survey | None = None) -> None:
        self._files = args.files
        self._filters = Filters(args)
        self._survey = survey

    def events(self) -> Iterator[Event]:
        twice = self._filters.needs_runs or self._survey is not None
        with Inputs(self._files, twice=twice) as inputs:
            inputs.warn_of_older_files()
            if not twice:
                yield from self._read(inputs, "reading") if self._filters.traces else read_with_progress(inputs)
            elif picked := self._pick_runs(inputs):
                yield from (event for event in self._read(inputs, "reading") if trace_of(event) in picked)

    def _pick_runs(self, inputs: Inputs) -> set[str | None]:
        runs: dict[str | None, Tally] = {}
        filters = self._filters
        for event in self._read(inputs, "finding runs"):
            trace_id = trace_of(event)
            (runs.get(trace_id) or runs.setdefault(trace_id, Tally(trace_id))).add(event)
            if self._survey:
                self._survey.survey(event)
        filters.learn_names(runs.values())
        if self._survey:
            self._survey.begin(runs)
        if not (picked := {trace_id for trace_id, run in runs.items() if filters.accepts(run)}):
            miss = "no failures in" if filters.is_only_failures else "the filters match none of"
            say(f"{miss} {counted(len(runs), 'run')}")
        return picked

    def _read(self, inputs: Inputs, work: str) -> Iterator[Event]:
        found = False
        for event in filter(self._filters.accepts_event, read_with_progress(inputs, work)):
            found = True
            yield event
        self._filters.check_traces(found)
