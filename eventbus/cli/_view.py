"""Write recorded runs as one HTML page that needs no server and no network."""

import argparse
import contextlib
import io
import os
import sys

from eventbus._text.terminal import counted
from eventbus.cli import _options as options
from eventbus.cli._filters import Selection, add_files_argument, add_filters
from eventbus.cli._status import Progress, say
from eventbus.recording._files import open_private
from eventbus.recording._page import DEFAULT_MAX_BYTES, render_page
from eventbus.recording._reading import distinct_paths, name_of
from eventbus.recording._summary import is_notable
from eventbus.recording._tree import build_runs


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
    paths = distinct_paths(args.files)
    _check_replaceable(args.output)
    runs = build_runs(Selection(args).events(), is_notable)
    title = os.path.basename(name_of(paths[0])) + (f" and {len(paths) - 1} more" if paths[1:] else "")
    masking, prices = options.POLICIES[args.masking], dict(args.price)
    left_out: list[int] = []
    with Progress("laying out", sum(1 + len(run.nodes) for run in runs)) as progress:
        page = render_page(runs, title, masking, prices, progress.advance, args.max_size, left_out.append).encode()
    if left_out:
        lost = f"{left_out[0]:,} of {counted(len(runs), 'run')}"
        say(f"warning: {lost} did not fit in {args.max_size / 1e6:g} MB; use a filter or a larger --max-size")
    if args.output == "-" and hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(page)
    elif args.output == "-":  # a notebook's takes only text
        sys.stdout.write(page.decode())
    else:
        with io.BufferedWriter(open_private(args.output, "wb")) as file:
            file.write(page)
        say(f"wrote {counted(len(runs) - sum(left_out), 'run')} to {args.output}")
    return 0


def _check_replaceable(path: str) -> None:
    """`eventbus view -o *.jsonl` is an easy slip, and a recording cannot be made again."""
    if path != "-" and os.path.isfile(path):
        with open(path, "rb") as file:
            head = file.read(1024).lstrip()
        if head and not head.startswith(b"<") and not path.lower().endswith((".html", ".htm")):
            raise ValueError(f"{path} exists and is not an HTML page, so it was left alone; give -o another name")
