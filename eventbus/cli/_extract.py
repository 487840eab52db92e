"""Copy the runs that the filters pick to a recording of their own, for a test or a bug report."""

import argparse
import os
import tempfile

from eventbus._core.event import trace_of
from eventbus._text import counted
from eventbus.cli import _options as options
from eventbus.cli._filters import add_files_argument, add_filters, picked_events, write_output
from eventbus.recording._lines import Joiner, Tracer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument("-o", "--output", default="-", metavar="FILE", help="default: standard output")
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")
    parser.add_argument(
        "--standalone", action="store_true", help="write each prompt whole, for tools that read one line at a time"
    )
    options.add_masking_option(parser, "for the content that the files hold")
    add_filters(parser)


def run(args: argparse.Namespace) -> int:
    output = args.output
    if output.endswith(".gz"):
        raise argparse.ArgumentError(None, "extract writes plain text; compress the file later")
    # `eventbus extract -o *.jsonl` is an easy slip, and a recording cannot be made again.
    if output != "-" and not args.force and os.path.isfile(output) and os.path.getsize(output):
        raise ValueError(f"{output} exists, so it was left alone; give -o another name, or add --force")
    # The output is opened last, so that a failure leaves it as it was and it may be one of the inputs.
    with tempfile.TemporaryFile() as lines:
        tracer, joiner = Tracer(options.POLICIES[args.masking]), Joiner(standalone=args.standalone)
        runs, events, size = set(), 0, 0
        for event in picked_events(args):
            runs.add(trace_of(event))
            events += 1
            size += lines.write(joiner.join([tracer.line(event)], size))
        if not events:
            raise ValueError("no run was picked, so nothing was written")
        lines.seek(0)
        write_output(output, lines, f"{counted(len(runs), 'run')} ({counted(events, 'event')})")
    return 0
