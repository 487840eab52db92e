"""The files on a command line, as one stream of events."""

import argparse
import glob
import os
import sys
from collections.abc import Iterator

import eventbus.integrations.asgi  # noqa: F401  (the fields of an event are public only if its class is imported)
from eventbus import Event
from eventbus._files.format import NoEventsError
from eventbus._files.reading import name_of, parse_events, read_chunks
from eventbus.cli._status import Progress, say


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a recording, plain or gzip; - is standard input")


def distinct_paths(arguments: list[str]) -> list[str]:
    """Fails on a missing file before any is read. A file that is named twice would count twice."""
    paths: dict[str, str] = {}
    for argument in arguments:
        # Windows shells leave wildcards to the program.
        matches = [] if os.path.exists(argument) else sorted(glob.glob(argument))
        for path in matches or [argument]:
            if path != "-":
                os.stat(path)
            elif sys.stdin is None:
                raise ValueError("standard input is closed")
            paths.setdefault(os.path.realpath(path), path)
    return list(paths.values())


def read_all(arguments: list[str]) -> Iterator[Event]:
    """An empty file among others is only a warning: not every worker has something to record."""
    paths = distinct_paths(arguments)
    has_sizes = all(path != "-" and os.path.isfile(path) for path in paths)
    empty = 0
    with Progress("reading", sum(map(os.path.getsize, paths)) if has_sizes else None) as progress:
        for path in paths:
            try:
                yield from parse_events(progress.count(read_chunks(path)), name_of(path))
            except NoEventsError as error:
                if (empty := empty + 1) == len(paths):
                    raise
                say(f"warning: {error}")
