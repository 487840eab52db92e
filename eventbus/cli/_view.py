"""Write recorded runs as one HTML page that needs no server and no network."""

import argparse
import contextlib
import os

from eventbus._text import counted
from eventbus.cli import _options as options
from eventbus.cli._filters import add_files_argument, add_filters, picked_events, write_output
from eventbus.cli._options import say
from eventbus.recording._page import DEFAULT_MAX_BYTES, Page
from eventbus.recording._reading import distinct_paths, name_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "-o", "--output", default="trace.html", metavar="PAGE", help="default: trace.html; - is standard output"
    )
    options.add_masking_option(parser, "for the content that the files hold")
    parser.add_argument(
        "--max-size",
        type=_parse_megabytes,
        default=DEFAULT_MAX_BYTES,
        metavar="MB",
        help=f"past this, keep the failed, slowest and costliest runs (default: {DEFAULT_MAX_BYTES / 1e6:g})",
    )
    options.add_price_option(parser)
    add_filters(parser)


def _parse_megabytes(text: str) -> int:
    with contextlib.suppress(ValueError, OverflowError):
        if (size := round(float(text) * 1e6)) >= 100_000:
            return size
    raise argparse.ArgumentTypeError(f"expected a number of megabytes, 0.1 or more, not {text!r}")


def run(args: argparse.Namespace) -> int:
    with contextlib.suppress(MemoryError):
        return _write_page(args)
    raise ValueError("the runs that are open at one time do not fit in memory; pick fewer with --trace or --since")


def _write_page(args: argparse.Namespace) -> int:
    paths = distinct_paths(args.files)
    _check_replaceable(args.output)
    page = Page(options.POLICIES[args.masking], dict(args.price), args.max_size)
    for event in picked_events(args, page, others=lambda event: page.add(event, is_picked=False)):
        page.add(event)
    title = os.path.basename(name_of(paths[0])) + (f" and {len(paths) - 1} more" if paths[1:] else "")
    html = page.html(title).encode()
    if page.left_out:
        say(f"warning: {page.describe_misfit()}; give a larger --max-size, or a filter: {page.suggest_filters()}")
    write_output(args.output, [html], counted(len(page.written), "run"))
    return 0


def _check_replaceable(path: str) -> None:
    """`eventbus view -o *.jsonl` is an easy slip, and a recording cannot be made again."""
    if path != "-" and os.path.isfile(path):
        with open(path, "rb") as file:
            head = file.read(1024).lstrip()
        if head and not head.startswith(b"<") and not path.lower().endswith((".html", ".htm")):
            raise ValueError(f"{path} exists and is not an HTML page, so it was left alone; give -o another name")
